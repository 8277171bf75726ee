//! The client's end.

use std::future::poll_fn;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use pacer_abi::{DialError, Key, Name};
use pacer_config::ShaperConfig;
use pacer_core::{DialId, Error, TunnelInfo};
use pacer_hosted::Attachment;
use rustix::net::{AddressFamily, SocketFlags, SocketType, bind, socket_with, sockopt};

use crate::driver::{Driver, Status, Topic};
use crate::journal::Journal;
use crate::stream::Stream;
use crate::{clock, kernel};

/// Keeps one tunnel to a server, dialling again whenever it ends, and opens flows through it.
///
/// A shaper of its own runs on threads of this process, until the client and its streams are all gone.
pub struct Client {
    core: Mutex<Core>,
    key: Key,
    class: Name,
}

/// How often a kernel driver's tunnel is looked at while somebody waits for news of it.
const GLANCE: Duration = Duration::from_millis(50);

/// Where a client's guest core runs.
enum Core {
    Local(Arc<Driver>, DialId),
    Kernel { tunnel: kernel::Tunnel, device: PathBuf, journal: Box<Journal> },
}

/// How a client's tunnel stands.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TunnelState {
    /// An attempt to bring it up is under way.
    #[default]
    Dialing,
    /// It is up, in the class that the server gave.
    Up(TunnelInfo),
    /// The last attempt failed, and another is under way.
    Failed(DialError),
}

impl Client {
    /// Starts to dial `server`, asking for its class `class`, and returns at once.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime with I/O enabled.
    pub fn dial(server: SocketAddr, key: Key, class: Name, config: &ShaperConfig) -> io::Result<Self> {
        let (shaper, attachment) = config.start(any_socket()?)?;
        Self::start(Driver::spawn(attachment, Some(shaper))?, server, key, class)
    }

    /// Like [`dial`](Self::dial), through a shaper that is already running and allows outward tunnels.
    pub fn attach(attachment: Attachment, server: SocketAddr, key: Key, class: Name) -> io::Result<Self> {
        Self::start(Driver::spawn(attachment, None)?, server, key, class)
    }

    fn start(driver: Arc<Driver>, server: SocketAddr, key: Key, class: Name) -> io::Result<Self> {
        let dial = driver.call(|state| {
            state.journal.dialing(server, class);
            state.guest.dial(server, key, class)
        })?;
        Ok(Self { core: Mutex::new(Core::Local(driver, dial)), key, class })
    }

    /// Like [`dial`](Self::dial), through the kernel driver and its shaper. That takes `CAP_NET_ADMIN`, and a
    /// provider who allows outward tunnels.
    pub fn device(path: impl Into<PathBuf>, server: SocketAddr, key: Key, class: Name) -> io::Result<Self> {
        let device = path.into();
        let tunnel = kernel::Tunnel::dial(&device, server, key, class)?;
        let mut journal = Box::<Journal>::default();
        journal.dialing(server, class);
        Ok(Self { core: Mutex::new(Core::Kernel { tunnel, device, journal }), key, class })
    }

    /// Moves to a new shaper after the old one has died, and dials again. Open flows are reset.
    pub fn reattach(&self, attachment: Attachment) -> io::Result<()> {
        match &*self.core() {
            Core::Local(driver, _) => driver.reattach(attachment),
            Core::Kernel { .. } => Err(kernel::attaches_by_itself()),
        }
    }

    /// Dials another address, and the counters carry on. The old tunnel ends, resetting its flows; a kernel
    /// driver lets them finish first.
    pub fn redirect(&self, server: SocketAddr) -> io::Result<()> {
        match &mut *self.core() {
            Core::Local(driver, dial) => {
                *dial = driver.call(|state| {
                    let next = state.guest.dial(server, self.key, self.class)?;
                    state.guest.hang_up(*dial);
                    state.journal.dialing(server, self.class);
                    Ok(next)
                })?;
            }
            Core::Kernel { tunnel, device, journal } => {
                *tunnel = kernel::Tunnel::dial(device, server, self.key, self.class)?;
                journal.dialing(server, self.class);
            }
        }
        Ok(())
    }

    /// Opens a flow. It takes writes at once; if the tunnel then fails to come up, so does the flow.
    pub fn connect(&self) -> io::Result<Stream> {
        Ok(match &*self.core() {
            Core::Local(driver, dial) => Stream::new(
                Arc::clone(driver),
                driver.call(|state| state.guest.connect(*dial, clock::now()))?,
            ),
            Core::Kernel { tunnel, .. } => Stream::in_kernel(tunnel.connect()?),
        })
    }

    /// How the tunnel stands now.
    pub fn tunnel(&self) -> TunnelState {
        match &*self.core() {
            Core::Local(driver, _) => driver.inspect(|state| state.journal.tunnel),
            Core::Kernel { tunnel, .. } => tunnel.state(),
        }
    }

    /// Waits for news that no earlier call has returned: the tunnel came up, or ended, or an attempt
    /// failed. Only the latest news is kept, and only one caller gets it.
    pub async fn next_change(&self) -> io::Result<TunnelState> {
        let driver = loop {
            match &mut *self.core() {
                Core::Local(driver, _) => break Arc::clone(driver),
                Core::Kernel { tunnel, journal, .. } => {
                    journal.observe(tunnel.state());
                    if let Some(state) = journal.news.take() {
                        return Ok(state);
                    }
                }
            }
            tokio::time::sleep(GLANCE).await;
        };
        poll_fn(|cx| {
            driver.poll(cx, Topic::Endpoint, |state| state.journal.news.take().ok_or(Error::WouldBlock))
        })
        .await
    }

    /// The traffic, the counters and the leak ledger so far.
    pub fn status(&self) -> io::Result<Status> {
        match &*self.core() {
            Core::Local(driver, _) => driver.status(),
            Core::Kernel { tunnel, .. } => tunnel.status(),
        }
    }

    fn core(&self) -> MutexGuard<'_, Core> {
        self.core.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A socket that reaches both IPv4 and IPv6, or IPv4 alone on a host without IPv6.
fn any_socket() -> io::Result<UdpSocket> {
    let dual = || {
        let socket = socket_with(AddressFamily::INET6, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
        sockopt::set_ipv6_v6only(&socket, false)?;
        bind(&socket, &SocketAddr::from((Ipv6Addr::UNSPECIFIED, 0)))?;
        io::Result::Ok(UdpSocket::from(socket))
    };
    dual().or_else(|_| UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)))
}
