//! The client's end.

use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::task::{Poll, ready};
use std::time::Duration;

use pacer_abi::{Key, Name, Nanos};
use pacer_core::MAX_LEASE_GRID;
use tokio::time::interval;
#[cfg(feature = "hosted")]
use {
    crate::clock,
    crate::driver::{self, Driver, Topic, Upgrade, Uplink},
    pacer_config::ShaperConfig,
    pacer_core::{DialId, Error, Limits},
    pacer_hosted::Attachment,
    std::sync::Arc,
};

use crate::kernel;
use crate::notices::NoticeLog;
use crate::status::{Status, TunnelState};
use crate::stream::{Flow, Stream};

/// Keeps one tunnel to a server, dialling again whenever it ends, and opens flows through it.
///
/// A shaper of its own runs on threads of this process, until the client and its streams are all gone.
pub struct Client {
    core: Mutex<Core>,
    key: Key,
    class: Name,
    lease_grid: Nanos,
}

impl Drop for Client {
    fn drop(&mut self) {
        self.key.wipe();
    }
}

/// How often a kernel driver's tunnel is polled while a caller waits for it to change.
const POLL_PERIOD: Duration = Duration::from_millis(50);

/// The largest cell that a client has buffers for at first: what Ethernet carries. Most servers' are no larger.
#[cfg(feature = "hosted")]
const USUAL_CELL_SIZE: usize = 1472;

/// Where a client's guest core runs.
enum Core {
    #[cfg(feature = "hosted")]
    Local(Arc<Driver>, DialId),
    Kernel {
        tunnel: kernel::Tunnel,
        device: PathBuf,
        notices: Box<NoticeLog>,
    },
}

impl Client {
    /// Starts to dial `server`, asking for its class `class`, and returns at once.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime with I/O enabled.
    #[cfg(feature = "hosted")]
    pub fn dial(server: SocketAddr, key: Key, class: Name, config: &ShaperConfig) -> io::Result<Self> {
        let (mut usual, largest) = (config.clone(), config.clone());
        usual.settings.engine.cell_size = usual.settings.engine.cell_size.min(USUAL_CELL_SIZE);
        let driver = Driver::spawn(Uplink::start(&usual, dual_stack_socket()?)?, Limits::default())?;
        let upgrade = (usual != largest)
            .then(|| Box::new(move || Uplink::start(&largest, dual_stack_socket()?)) as Upgrade);
        driver.call(|state| {
            state.guest.expect_larger_cells(upgrade.is_some());
            state.upgrade = upgrade;
            Ok(())
        })?;
        Self::start(driver, server, key, class)
    }

    /// Like [`dial`](Self::dial), through a shaper that is already running and allows outward tunnels.
    #[cfg(feature = "hosted")]
    pub fn attach(attachment: Attachment, server: SocketAddr, key: Key, class: Name) -> io::Result<Self> {
        Self::start(Driver::spawn(Uplink::attach(attachment)?, Limits::default())?, server, key, class)
    }

    #[cfg(feature = "hosted")]
    fn start(driver: Arc<Driver>, server: SocketAddr, key: Key, class: Name) -> io::Result<Self> {
        let dial = driver.call(|state| {
            state.notices.dialing(server, class);
            state.guest.dial(server, key, class)
        })?;
        Ok(Self { core: Mutex::new(Core::Local(driver, dial)), key, class, lease_grid: 0 })
    }

    /// Starts to dial through the kernel driver and its shaper. That takes `CAP_NET_ADMIN`, and a
    /// provider who allows outward tunnels.
    pub fn device(path: impl Into<PathBuf>, server: SocketAddr, key: Key, class: Name) -> io::Result<Self> {
        let device = path.into();
        let tunnel = kernel::Tunnel::dial(&device, server, key, class)?;
        let mut notices = Box::<NoticeLog>::default();
        notices.dialing(server, class);
        Ok(Self { core: Mutex::new(Core::Kernel { tunnel, device, notices }), key, class, lease_grid: 0 })
    }

    /// Has leases start only at multiples of `period` on the monotonic clock. That is at most an hour.
    ///
    /// A program that acts a fixed time after an answer shows when the answer came. On a grid it shows only in which
    /// period, and waits up to one period for each lease. A class without a lease is not affected.
    pub fn with_lease_grid(mut self, period: Duration) -> io::Result<Self> {
        let period = Nanos::try_from(period.as_nanos()).ok().filter(|&period| period <= MAX_LEASE_GRID);
        self.lease_grid = period
            .ok_or_else(|| io::Error::new(io::ErrorKind::InvalidInput, "a lease grid is at most an hour"))?;
        self.apply_lease_grid(&self.core())?;
        Ok(self)
    }

    fn apply_lease_grid(&self, core: &Core) -> io::Result<()> {
        match core {
            _ if self.lease_grid == 0 => Ok(()),
            #[cfg(feature = "hosted")]
            Core::Local(driver, dial) => {
                driver.call(|state| state.guest.set_lease_grid(*dial, self.lease_grid))
            }
            Core::Kernel { tunnel, .. } => tunnel.set_lease_grid(self.lease_grid),
        }
    }

    /// Moves to a new shaper after the old one has died, and dials again. Open flows are reset.
    #[cfg(feature = "hosted")]
    pub fn reattach(&self, attachment: Attachment) -> io::Result<()> {
        match &*self.core() {
            Core::Local(driver, _) => driver.reattach(attachment),
            Core::Kernel { .. } => Err(kernel::attaches_by_itself()),
        }
    }

    /// Dials another address, and keeps the counters. The old tunnel ends, resetting its flows; a kernel
    /// driver lets them finish first.
    pub fn redirect(&self, server: SocketAddr) -> io::Result<()> {
        let mut core = self.core();
        match &mut *core {
            #[cfg(feature = "hosted")]
            Core::Local(driver, dial) => {
                *dial = driver.call(|state| {
                    let next = state.guest.dial(server, self.key, self.class)?;
                    state.guest.hang_up(*dial);
                    state.notices.dialing(server, self.class);
                    Ok(next)
                })?;
            }
            Core::Kernel { tunnel, device, notices } => {
                *tunnel = kernel::Tunnel::dial(device, server, self.key, self.class)?;
                notices.dialing(server, self.class);
            }
        }
        self.apply_lease_grid(&core)
    }

    /// Opens a flow. It takes writes at once; if the tunnel then fails to come up, so does the flow.
    pub fn connect(&self) -> io::Result<Stream> {
        Ok(Stream::new(match &*self.core() {
            #[cfg(feature = "hosted")]
            Core::Local(driver, dial) => {
                let id = driver.call(|state| state.guest.connect(*dial, clock::now()))?;
                Flow::Local(driver::Flow { driver: Arc::clone(driver), id })
            }
            Core::Kernel { tunnel, .. } => Flow::Kernel(tunnel.connect()?),
        }))
    }

    /// The state of the tunnel.
    pub fn tunnel(&self) -> TunnelState {
        match &*self.core() {
            #[cfg(feature = "hosted")]
            Core::Local(driver, _) => driver.inspect(|state| state.notices.tunnel),
            Core::Kernel { tunnel, .. } => tunnel.state(),
        }
    }

    /// Waits for a change that no earlier call has returned: the tunnel came up, or ended, or an attempt
    /// failed. Only the latest change is kept, and only one caller gets it.
    pub async fn next_change(&self) -> io::Result<TunnelState> {
        let mut ticker = None;
        poll_fn(|cx| match &mut *self.core() {
            #[cfg(feature = "hosted")]
            Core::Local(driver, _) => driver.poll(cx, Topic::Endpoint, |state| {
                state.notices.unread_change.take().ok_or(Error::WouldBlock)
            }),
            Core::Kernel { tunnel, notices, .. } => loop {
                notices.observe(tunnel.state());
                if let Some(state) = notices.unread_change.take() {
                    break Poll::Ready(Ok(state));
                }
                ready!(ticker.get_or_insert_with(|| interval(POLL_PERIOD)).poll_tick(cx));
            },
        })
        .await
    }

    /// The traffic, the counters and the leak ledger so far.
    pub fn status(&self) -> io::Result<Status> {
        match &*self.core() {
            #[cfg(feature = "hosted")]
            Core::Local(driver, _) => driver.status(),
            Core::Kernel { tunnel, .. } => tunnel.status(),
        }
    }

    fn core(&self) -> MutexGuard<'_, Core> {
        self.core.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A socket that reaches both IPv4 and IPv6, or IPv4 alone on a host without IPv6.
#[cfg(feature = "hosted")]
fn dual_stack_socket() -> io::Result<std::net::UdpSocket> {
    use std::net::{Ipv4Addr, Ipv6Addr, UdpSocket};

    use rustix::net::{AddressFamily, SocketFlags, SocketType, bind, socket_with, sockopt};

    let dual = || {
        let socket = socket_with(AddressFamily::INET6, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
        sockopt::set_ipv6_v6only(&socket, false)?;
        bind(&socket, &SocketAddr::from((Ipv6Addr::UNSPECIFIED, 0)))?;
        io::Result::Ok(UdpSocket::from(socket))
    };
    dual().or_else(|_| UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)))
}
