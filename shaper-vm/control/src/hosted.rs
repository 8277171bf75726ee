//! The hosted shaper as a child process, so that it shares regions with its guests and nothing else.
//!
//! The child is this same program, run with [`SUBCOMMAND`], which must call [`child`]. Its standard
//! input is a socket to the parent, over which go numbered requests and their replies. It exits when
//! that socket closes, which happens however the parent ends.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{ExitStatus, Stdio};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use pacer_admin::{TenantStatus, mirror};
use pacer_hosted::carrier::{self, Carrier, Monitor};
use pacer_hosted::{
    Attachment, Options, Settings, Shaper, Status, TenantConfig, TenantId, bind_tcp, bind_udp,
};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::process::{Child, Command};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::Failure;

/// The argument that makes this program the child.
pub const SUBCOMMAND: &str = "hosted-shaper";

/// A shaper that was just killed holds its ports for a moment longer.
const BIND_TIMEOUT: Duration = Duration::from_secs(1);
/// For requests that make threads or regions.
const TIMEOUT: Duration = Duration::from_secs(20);
/// How often a shaper with AF_XDP looks for changes to its interface.
const INTERFACE_PERIOD: Duration = Duration::from_millis(500);
const STOP_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
enum Request {
    Start(Settings, Options),
    Add {
        number: usize,
        addresses: Vec<SocketAddr>,
        #[serde(with = "mirror::TenantConfig")]
        limits: TenantConfig,
    },
    Remove(usize),
    Status,
    Drain,
    ListenTcp {
        addresses: Vec<SocketAddr>,
        tunnels: u32,
    },
    TcpStatus,
}

#[derive(Serialize, Deserialize)]
enum Reply {
    Done,
    /// The attachment follows.
    Added,
    Status(Status, Vec<TenantStatus>),
    Draining(usize),
    Listening(Vec<SocketAddr>),
    TcpStatus(carrier::Status),
    Refused(String),
}

/// A running child. It closes its tunnels and stops when this is dropped.
pub struct ShaperProcess {
    child: Child,
    socket: Arc<UnixStream>,
    /// The number of the last request, which tells its reply from late replies to earlier ones.
    requests: Arc<Mutex<u64>>,
}

impl ShaperProcess {
    /// Starts a shaper with no tenants.
    pub async fn spawn(settings: &Settings) -> Result<Self, Failure> {
        Self::spawn_with(settings, &Options::default()).await
    }

    /// Like [`spawn`](Self::spawn), with more than the settings can say.
    pub async fn spawn_with(settings: &Settings, options: &Options) -> Result<Self, Failure> {
        let (socket, theirs) = UnixStream::pair()?;
        // This path still names the running program after an upgrade has replaced its file.
        let child = Command::new("/proc/self/exe")
            .arg0("pacer")
            .arg(SUBCOMMAND)
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            // Ctrl-C should reach only the parent, so that the child lives to close its tunnels.
            .process_group(0)
            .spawn()
            .context("cannot start the shaper's process")?;
        let process = Self { child, socket: socket.into(), requests: Arc::default() };
        process.ask(Request::Start(settings.clone(), options.clone()), TIMEOUT).await?;
        Ok(process)
    }

    /// Binds `address` for a tenant, which `number` names from then on.
    pub async fn add(
        &self,
        number: usize,
        address: SocketAddr,
        limits: TenantConfig,
    ) -> Result<Attachment, Failure> {
        self.add_at(number, vec![address], limits).await
    }

    /// Like [`add`](Self::add), with all of these addresses, as [`bind_udp`] takes them. The attachment has the first.
    pub async fn add_at(
        &self,
        number: usize,
        addresses: Vec<SocketAddr>,
        limits: TenantConfig,
    ) -> Result<Attachment, Failure> {
        let (_, attachment) = self.ask(Request::Add { number, addresses, limits }, TIMEOUT).await?;
        Ok(attachment.context("the shaper sent no attachment")?)
    }

    /// Has its one tenant, which may have so many tunnels, accept them over TCP too. The addresses are as [`bind_tcp`] takes
    /// them, and come back with their ports.
    pub async fn listen_tcp(
        &self,
        addresses: Vec<SocketAddr>,
        tunnels: u32,
    ) -> Result<Vec<SocketAddr>, Failure> {
        match self.ask(Request::ListenTcp { addresses, tunnels }, TIMEOUT).await? {
            (Reply::Listening(addresses), _) => Ok(addresses),
            _ => Err(anyhow!("the shaper does not listen").into()),
        }
    }

    /// Asks for the state of its TCP carrier.
    pub fn tcp_status(
        &self,
        time_limit: Duration,
    ) -> impl Future<Output = Result<carrier::Status, Failure>> + use<> {
        let answer = self.ask(Request::TcpStatus, time_limit);
        async {
            match answer.await? {
                (Reply::TcpStatus(status), _) => Ok(status),
                _ => Err(anyhow!("the shaper sent no status").into()),
            }
        }
    }

    /// Closes a tenant's tunnels and its socket.
    pub async fn remove(&self, number: usize) -> Result<(), Failure> {
        self.ask(Request::Remove(number), TIMEOUT).await.map(drop)
    }

    /// Asks for the shaper's state and each tenant's.
    pub fn status(
        &self,
        time_limit: Duration,
    ) -> impl Future<Output = Result<(Status, Vec<TenantStatus>), Failure>> + use<> {
        let answer = self.ask(Request::Status, time_limit);
        async {
            match answer.await? {
                (Reply::Status(status, tenants), _) => Ok((status, tenants)),
                _ => Err(anyhow!("the shaper sent no status").into()),
            }
        }
    }

    /// Stops it taking tunnels and exchanges, and returns how many tunnels have yet to finish.
    pub async fn drain(&self) -> Result<usize, Failure> {
        match self.ask(Request::Drain, TIMEOUT).await? {
            (Reply::Draining(tunnels), _) => Ok(tunnels),
            _ => Err(anyhow!("the shaper does not drain").into()),
        }
    }

    /// The child's process id, until it has been seen to exit.
    pub fn pid(&self) -> Option<u32> {
        self.child.id()
    }

    /// Waits for the child to exit. This is safe to cancel.
    pub async fn exited(&mut self) -> io::Result<ExitStatus> {
        self.child.wait().await
    }

    /// Gives the child a moment to close its tunnels, and then kills it.
    pub async fn stop(mut self) -> io::Result<()> {
        self.socket.shutdown(Shutdown::Both)?;
        match timeout(STOP_TIMEOUT, self.child.wait()).await {
            Ok(exit) => exit.map(drop),
            Err(_) => self.child.kill().await,
        }
    }

    fn ask(
        &self,
        request: Request,
        time_limit: Duration,
    ) -> impl Future<Output = Result<(Reply, Option<Attachment>), Failure>> + use<> {
        let (socket, requests) = (Arc::clone(&self.socket), Arc::clone(&self.requests));
        let answer = spawn_blocking(move || -> Result<_> {
            let mut number = requests.lock().unwrap_or_else(PoisonError::into_inner);
            *number += 1;
            socket.set_read_timeout(Some(time_limit))?;
            send(&socket, &(*number, request))?;
            loop {
                let (answered, reply): (u64, Reply) = receive(&socket)?;
                let attachment = matches!(reply, Reply::Added).then(|| Attachment::receive(&socket));
                if answered == *number {
                    return Ok((reply, attachment.transpose()?));
                }
            }
        });
        async {
            match answer.await.map_err(io::Error::from)?.context("the shaper stopped answering")? {
                (Reply::Refused(reason), _) => Err(Failure::Refused(reason)),
                answer => Ok(answer),
            }
        }
    }
}

/// The child's main function.
pub fn child() -> Result<()> {
    rustix::thread::set_name(c"pacer-shaper")?;
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let Ok((id, Request::Start(settings, options))) = receive::<(u64, _)>(&socket) else {
        bail!("only `pacer serve` and `pacer shaper run` run this command");
    };
    let has_xdp = options.xdp.is_some();
    let shaper = match Shaper::start_with(settings, options) {
        Ok(shaper) => shaper,
        Err(error) => {
            return send(&socket, &(id, Reply::Refused(format!("cannot start the shaper: {error}"))));
        }
    };
    send(&socket, &(id, Reply::Done))?;
    let (mut tenants, mut tcp) = (BTreeMap::new(), Monitor::default());
    let mut next_look = Instant::now();
    loop {
        if has_xdp {
            wait_for_request(&socket, &shaper, &mut next_look)?;
        }
        let Ok((id, request)) = receive::<(u64, _)>(&socket) else { break };
        let (reply, attachment) = serve(&shaper, &mut tenants, &mut tcp, request)
            .unwrap_or_else(|error| (Reply::Refused(format!("{error:#}")), None));
        if send(&socket, &(id, reply)).is_err() || attachment.is_some_and(|it| it.send(&socket).is_err()) {
            break;
        }
    }
    Ok(())
}

/// Follows the shaper's interface meanwhile. An error ends the child, so that its parent starts another.
fn wait_for_request(socket: &UnixStream, shaper: &Shaper, next_look: &mut Instant) -> Result<()> {
    loop {
        if Instant::now() >= *next_look {
            shaper.follow_interface()?;
            *next_look = Instant::now() + INTERFACE_PERIOD;
        }
        let mut request = [PollFd::new(socket, PollFlags::IN)];
        let timeout = INTERFACE_PERIOD.try_into()?;
        if retry_on_intr(|| poll(&mut request, Some(&timeout)))? > 0 {
            return Ok(());
        }
    }
}

fn serve(
    shaper: &Shaper,
    tenants: &mut BTreeMap<usize, TenantId>,
    tcp: &mut Monitor,
    request: Request,
) -> Result<(Reply, Option<Attachment>)> {
    match request {
        Request::Start(..) => bail!("the shaper has started already"),
        Request::Add { number, addresses, limits } => {
            let (id, attachment, _) = shaper.add_local_tenant(once_free(|| bind_udp(&addresses))?, limits)?;
            tenants.insert(number, id);
            Ok((Reply::Added, Some(attachment)))
        }
        Request::Remove(number) => {
            shaper.remove_tenant(tenants.remove(&number).context("there is no such tenant")?);
            Ok((Reply::Done, None))
        }
        Request::ListenTcp { addresses, tunnels } => {
            let sockets = once_free(|| bind_tcp(&addresses)).map_err(explain_tcp)?;
            let addresses = sockets.iter().map(TcpListener::local_addr).collect::<io::Result<_>>()?;
            let carrier = Carrier::listen(sockets, tunnels as usize)?;
            *tcp = carrier.monitor();
            shaper.add_carrier(carrier)?;
            Ok((Reply::Listening(addresses), None))
        }
        Request::TcpStatus => Ok((Reply::TcpStatus(tcp.status()), None)),
        Request::Drain => Ok((Reply::Draining(shaper.drain()?), None)),
        Request::Status => {
            let tenant_states = shaper.census();
            let status = |(&region, &id)| {
                let state = tenant_states.iter().find(|state| state.tenant == id)?;
                let fault = state.fault.map(|fault| fault.to_string());
                Some(TenantStatus { region, traffic: state.traffic, fault })
            };
            let tenants = tenants.iter().filter_map(status).collect();
            Ok((Reply::Status(shaper.status(), tenants), None))
        }
    }
}

fn explain_tcp(error: io::Error) -> anyhow::Error {
    match error.kind() {
        ErrorKind::PermissionDenied => anyhow!("{error}; a port below 1024 needs CAP_NET_BIND_SERVICE"),
        ErrorKind::AddrInUse => {
            anyhow!("{error}; it cannot share a port with a web server, so give it another address")
        }
        _ => error.into(),
    }
}

fn once_free<S>(bind: impl Fn() -> io::Result<S>) -> io::Result<S> {
    let deadline = Instant::now() + BIND_TIMEOUT;
    loop {
        match bind() {
            Err(error) if error.kind() == ErrorKind::AddrInUse && Instant::now() < deadline => {
                sleep(BIND_TIMEOUT / 50);
            }
            result => return result,
        }
    }
}

/// A message is a length and JSON, so that no read runs on into the descriptors that follow it.
fn send(mut socket: &UnixStream, message: &impl Serialize) -> Result<()> {
    let body = serde_json::to_vec(message)?;
    let length = u16::try_from(body.len())?.to_le_bytes();
    Ok(socket.write_all(&[&length[..], &body].concat())?)
}

fn receive<T: DeserializeOwned>(mut socket: &UnixStream) -> Result<T> {
    let mut length = [0; 2];
    socket.read_exact(&mut length).map_err(|error| match error.kind() {
        ErrorKind::WouldBlock => ErrorKind::TimedOut.into(),
        _ => error,
    })?;
    let mut body = vec![0; u16::from_le_bytes(length).into()];
    socket.read_exact(&mut body)?;
    Ok(serde_json::from_slice(&body)?)
}
