//! The shaper that a guest sends through, when it is another process: a child of its own, or a provider's.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::pin::Pin;
use std::time::Duration;

use anyhow::Result;
use pacer_control::hosted::ShaperProcess;
use pacer_control::{Backoff, Tenancy, join};
use pacer_hosted::{Attachment, Status};
use pacer_user::ShaperConfig;
use tokio::time::sleep;
use tracing::{error, info};

use crate::carrier::CarrierReport;

const STATUS_TIMEOUT: Duration = Duration::from_secs(1);

/// Where to get a shaper.
#[derive(Clone)]
pub(crate) enum Source {
    /// It listens on UDP addresses, and perhaps on some of TCP.
    Child {
        listen: Vec<SocketAddr>,
        tcp: Vec<SocketAddr>,
        config: Box<ShaperConfig>,
    },
    Provider(PathBuf),
}

/// The attachment to a shaper, which is made again whenever the shaper is lost.
pub(crate) struct Uplink {
    source: Source,
    address: SocketAddr,
    state: State,
}

enum State {
    Child(ShaperProcess),
    Provider(Tenancy),
    Reattaching(Pin<Box<dyn Future<Output = (State, Attachment)>>>),
}

impl Uplink {
    pub(crate) async fn open(mut source: Source) -> Result<(Self, Attachment)> {
        let attached = source.attach().await?;
        Ok(Self::new(source, attached))
    }

    /// Like [`open`](Self::open), but waits for a shaper that is not there yet.
    pub(crate) async fn open_patiently(source: Source) -> (Self, Attachment) {
        let attached = source.clone().reattach().await;
        Self::new(source, attached)
    }

    fn new(mut source: Source, (state, attachment): (State, Attachment)) -> (Self, Attachment) {
        // Later children take the port that the first was given.
        if let Source::Child { listen, .. } = &mut source {
            for address in listen.iter_mut().filter(|address| address.port() == 0) {
                address.set_port(attachment.address.port());
            }
        }
        (Self { source, address: attachment.address, state }, attachment)
    }

    /// Waits until the guest must change regions: to a vacant one when its shaper is lost, and then to the next
    /// shaper's, however long that takes. This is safe to cancel.
    pub(crate) async fn changed(&mut self) -> Result<Attachment> {
        match &mut self.state {
            State::Child(child) => {
                let exit = child.exited().await?;
                error!("the shaper ended ({exit}); open flows are reset, and a new shaper is starting");
            }
            State::Provider(tenancy) => {
                tenancy.ended().await;
                error!("the provider's shaper has gone; open flows are reset until it is back");
            }
            State::Reattaching(attempts) => {
                let (state, attachment) = attempts.await;
                (self.state, self.address) = (state, attachment.address);
                info!("joined a new shaper on UDP {}", self.address);
                return Ok(attachment);
            }
        }
        self.state = State::Reattaching(Box::pin(self.source.clone().reattach()));
        Ok(Attachment::vacant(self.address)?)
    }

    /// Waits until a child has told its clients that their tunnels are over. A container's processes all die with its first.
    pub(crate) async fn close(self) -> io::Result<()> {
        if let State::Child(child) = self.state { child.stop().await } else { Ok(()) }
    }

    /// The UDP addresses that clients can dial.
    pub(crate) fn addresses(&self) -> &[SocketAddr] {
        match &self.source {
            Source::Child { listen, .. } => listen,
            Source::Provider(_) => std::slice::from_ref(&self.address),
        }
    }

    /// The TCP addresses that they can fall back to.
    pub(crate) fn tcp_addresses(&self) -> &[SocketAddr] {
        match &self.source {
            Source::Child { tcp, .. } => tcp,
            Source::Provider(_) => &[],
        }
    }

    /// The state of the child's TCP carrier, if it has one.
    pub(crate) fn tcp_status(&self) -> impl Future<Output = Option<CarrierReport>> + use<> {
        let listen = self.tcp_addresses().to_vec();
        let status = match &self.state {
            State::Child(child) if !listen.is_empty() => Some(child.tcp_status(STATUS_TIMEOUT)),
            _ => None,
        };
        async { Some(CarrierReport::of_server(listen, status?.await.ok()?)) }
    }

    /// The child's process id and status. A provider's shaper tells its tenants neither.
    pub(crate) fn child_status(&self) -> (Option<u32>, impl Future<Output = Option<Status>> + use<>) {
        let child = if let State::Child(child) = &self.state { Some(child) } else { None };
        let status = child.map(|child| child.status(STATUS_TIMEOUT));
        (child.and_then(ShaperProcess::pid), async { Some(status?.await.ok()?.0) })
    }
}

impl Source {
    /// Later children take the TCP ports that this one is given.
    async fn attach(&mut self) -> Result<(State, Attachment)> {
        match self {
            Self::Child { listen, tcp, config } => {
                let child = ShaperProcess::spawn_with(&config.settings, &config.options).await?;
                let attachment = child.add_at(0, listen.clone(), config.tenant()).await?;
                if !tcp.is_empty() {
                    *tcp = child.listen_tcp(tcp.clone(), config.tenant().geometry.tunnels).await?;
                }
                Ok((State::Child(child), attachment))
            }
            Self::Provider(socket) => {
                let (tenancy, attachment) = join(socket).await?;
                Ok((State::Provider(tenancy), attachment))
            }
        }
    }

    async fn reattach(mut self) -> (State, Attachment) {
        let (mut backoff, mut last_error) = (Backoff::default(), String::new());
        loop {
            sleep(backoff.pause()).await;
            match self.attach().await.map_err(|error| format!("{error:#}")) {
                Ok(found) => return found,
                Err(error) if error == last_error => {}
                Err(error) => {
                    error!("{error}; trying again");
                    last_error = error;
                }
            }
        }
    }
}
