//! The client's end.

use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::task::{Poll, ready};
use std::time::Duration;

use pacer_abi::{ClientKey, Denial, Name, Nanos};
use pacer_core::{Error, Limits, MAX_LEASE_GRID};
#[cfg(all(feature = "hosted", target_os = "linux"))]
use pacer_hosted::Attachment;
use tokio::time::interval;
#[cfg(target_os = "linux")]
use {
    crate::device::{self, Opened},
    std::path::PathBuf,
};
#[cfg(feature = "hosted")]
use {
    crate::driver::Upgrade,
    pacer_abi::{Congestion, Policy},
    pacer_config::ShaperConfig,
    pacer_hosted::carrier::Fallback,
};

use crate::dial::{Core, Dial};
use crate::dial_log::DialLog;
use crate::driver::{Driver, Topic};
use crate::status::{Status, TunnelState};
use crate::stream::Stream;
use crate::uplink::Uplink;

/// Keeps one tunnel to a server, dialling again whenever it ends, and opens flows through it.
///
/// A shaper of its own runs on threads of this process, until the client and its streams are all gone.
///
/// A client that is given port 0 for its server dials nothing until [`race`](Self::race) or [`redirect`](Self::redirect).
pub struct Client {
    core: Core,
    /// Tells it from the other clients of its core.
    number: u64,
    /// With a kernel driver, also the log of its changes. A core in this process keeps that itself.
    current: Mutex<(Dial, DialLog)>,
    key: ClientKey,
    class: Name,
    lease_grid: Nanos,
}

impl Drop for Client {
    fn drop(&mut self) {
        self.key.wipe();
        if let Core::Local(driver) = &self.core {
            // A driver that has stopped logs nothing more.
            let _ = driver.call(|state| Ok(state.notices.dials.remove(&self.number)));
        }
    }
}

/// How often a tunnel that sends no wake-up is polled while a caller waits for it to change.
pub(crate) const POLL_PERIOD: Duration = Duration::from_millis(50);

/// The largest cell that a client has buffers for at first: what Ethernet carries. Most servers' are no larger.
#[cfg(feature = "hosted")]
const USUAL_CELL_SIZE: usize = 1472;

impl Client {
    /// Starts to dial `server`, asking for its class `class`, and returns at once. `key` is a shared key or a credential.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime with I/O enabled.
    #[cfg(feature = "hosted")]
    pub fn dial(
        server: SocketAddr,
        key: impl Into<ClientKey>,
        class: Name,
        config: &ShaperConfig,
    ) -> io::Result<Self> {
        Self::dial_with(server, key, class, config, None)
    }

    /// Like [`dial`](Self::dial). With a `fallback`, its datagrams travel over TCP while UDP gets no answer.
    #[cfg(feature = "hosted")]
    pub fn dial_with(
        server: SocketAddr,
        key: impl Into<ClientKey>,
        class: Name,
        config: &ShaperConfig,
        fallback: Option<Fallback>,
    ) -> io::Result<Self> {
        let (mut usual, largest) = (config.clone(), config.clone());
        usual.settings.engine.cell_size = usual.settings.engine.cell_size.min(USUAL_CELL_SIZE);
        let driver = Driver::spawn(Uplink::client(&usual, fallback.clone())?, Limits::default())?;
        let upgrade =
            (usual != largest).then(|| Box::new(move || Uplink::client(&largest, fallback)) as Upgrade);
        driver.call(|state| {
            state.guest.expect_larger_cells(upgrade.is_some());
            state.upgrade = upgrade;
            Ok(())
        })?;
        Self::start(Core::Local(driver), server, key, class)
    }

    /// Like [`dial`](Self::dial), through a shaper that is already running and allows outward tunnels.
    #[cfg(all(feature = "hosted", target_os = "linux"))]
    pub fn attach(
        attachment: Attachment,
        server: SocketAddr,
        key: impl Into<ClientKey>,
        class: Name,
    ) -> io::Result<Self> {
        Self::start(
            Core::Local(Driver::spawn(Uplink::attach(attachment)?, Limits::default())?),
            server,
            key,
            class,
        )
    }

    /// Starts to dial from a guest VM, whose provider must allow outward tunnels. `path` is as for
    /// [`Listener::device`](crate::Listener::device).
    #[cfg(target_os = "linux")]
    pub fn device(
        path: impl Into<PathBuf>,
        server: SocketAddr,
        key: impl Into<ClientKey>,
        class: Name,
    ) -> io::Result<Self> {
        let core = match device::open(&path.into())? {
            Opened::Node(node) => Core::Kernel(node.into()),
            Opened::Bar(bar) => Core::Local(Driver::spawn(Uplink::pci(bar), Limits::default())?),
        };
        Self::start(core, server, key, class)
    }

    /// Starts another client, which keeps a tunnel of its own to the same server through the same shaper.
    ///
    /// The two share their [`status`](Self::status) and their congestion control, and one [`reattach`](Self::reattach)
    /// moves both. A shaper of this process needs room for each: see `ShaperConfig::for_tunnels`.
    pub fn another(&self, key: impl Into<ClientKey>, class: Name) -> io::Result<Self> {
        Self::start(self.core.clone(), self.server(), key, class)
    }

    fn start(core: Core, server: SocketAddr, key: impl Into<ClientKey>, class: Name) -> io::Result<Self> {
        static STARTED: AtomicU64 = AtomicU64::new(0);
        let key = key.into();
        let none = Dial::start(&core, (server.ip(), 0).into(), key, class)?;
        let (number, log) = (STARTED.fetch_add(1, Ordering::Relaxed), DialLog::new(server, class, None));
        let client = Self { core, number, current: Mutex::new((none, log)), key, class, lease_grid: 0 };
        client.switch_to(client.start_dial(server)?)?;
        Ok(client)
    }

    /// Chooses the congestion control of what this end sends, in the tunnels that start from now on. A kernel driver has
    /// one choice for the whole device, which its listener makes.
    #[cfg(feature = "hosted")]
    pub fn with_congestion(self, congestion: Congestion) -> io::Result<Self> {
        let Core::Local(driver) = &self.core else { return Err(io::ErrorKind::Unsupported.into()) };
        let mut policy = Policy::DEFAULT;
        policy.congestion = congestion;
        driver.call(|state| state.guest.set_policy(policy).and_then(|()| state.guest.configure(&[], &[])))?;
        Ok(self)
    }

    /// Has leases start only at multiples of `period` on the monotonic clock. That is at most an hour.
    ///
    /// A program that acts a fixed time after an answer shows when the answer came. On a grid it shows only in which
    /// period, and waits up to one period for each lease. A class without a lease is not affected.
    pub fn with_lease_grid(mut self, period: Duration) -> io::Result<Self> {
        let period = Nanos::try_from(period.as_nanos()).ok().filter(|&period| period <= MAX_LEASE_GRID);
        self.lease_grid = period
            .ok_or_else(|| io::Error::new(io::ErrorKind::InvalidInput, "a lease grid is at most an hour"))?;
        self.current().0.set_lease_grid(self.lease_grid)?;
        Ok(self)
    }

    /// Moves to a new shaper after the old one has died, and dials again. Open flows are reset.
    #[cfg(all(feature = "hosted", target_os = "linux"))]
    pub fn reattach(&self, attachment: Attachment) -> io::Result<()> {
        match &self.core {
            Core::Local(driver) => driver.reattach(attachment),
            Core::Kernel(_) => Err(crate::kernel::attaches_by_itself()),
        }
    }

    /// Dials another address, and keeps the counters. The old tunnel ends, resetting its flows; a kernel
    /// driver lets them finish first.
    pub fn redirect(&self, server: SocketAddr) -> io::Result<()> {
        let next = self.start_dial(server)?;
        if let (Core::Local(driver), Some(old)) = (&self.core, self.current().0.id()) {
            driver.call(|state| {
                state.guest.hang_up(old);
                Ok(())
            })?;
        }
        self.switch_to(next)
    }

    /// The address that it dials.
    pub fn server(&self) -> SocketAddr {
        self.current().0.server
    }

    pub(crate) fn start_dial(&self, server: SocketAddr) -> io::Result<Dial> {
        let dial = Dial::start(&self.core, server, self.key, self.class)?;
        dial.set_lease_grid(self.lease_grid).and(Ok(dial))
    }

    /// Opens new flows through `next`, and lets the old tunnel close after its last flow.
    pub(crate) fn switch_to(&self, next: Dial) -> io::Result<()> {
        let (current, own_log) = &mut *self.current();
        let log = DialLog::new(next.server, self.class, next.id());
        match &self.core {
            Core::Local(driver) => driver.call(|state| {
                state.notices.dials.insert(self.number, log);
                // A dial that has been hung up has no flows to hand over.
                let _ = current.id().zip(next.id()).map(|(from, to)| state.guest.hand_over(from, to));
                Ok(())
            })?,
            Core::Kernel(_) => *own_log = log,
        }
        *current = next;
        Ok(())
    }

    /// Opens a flow. It takes writes at once; if the tunnel then fails to come up, so does the flow.
    pub fn connect(&self) -> io::Result<Stream> {
        self.current().0.connect().map(Stream::new)
    }

    /// The state of the tunnel. One that is kept through an outage counts as failed, with
    /// [`Silence`](crate::DialError::Silence).
    pub fn tunnel(&self) -> TunnelState {
        self.current().0.state()
    }

    /// Why its credential is refused, while the tunnel has failed with [`Forbidden`](crate::DialError::Forbidden).
    pub fn denial(&self) -> Option<Denial> {
        self.current().0.denial()
    }

    /// The options of the tunnel's class, while it is up.
    pub fn class_options(&self) -> pacer_abi::ClassOptions {
        self.current().0.class_options().unwrap_or_default()
    }

    /// Waits for a change that no earlier call has returned: the tunnel came up, or ended, or an attempt
    /// failed. Only the latest change is kept, and only one caller gets it.
    pub async fn next_change(&self) -> io::Result<TunnelState> {
        let mut ticker = None;
        poll_fn(|cx| match &self.core {
            Core::Local(driver) => driver.poll(cx, Topic::Endpoint, |state| {
                let log = state.notices.dials.get_mut(&self.number);
                log.and_then(|log| log.unread_change.take()).ok_or(Error::WouldBlock)
            }),
            Core::Kernel(_) => loop {
                // The device's notices are left to its listener, since each can be read only once.
                let (dial, log) = &mut *self.current();
                log.denial = dial.denial();
                log.observe(dial.state());
                if let Some(state) = log.unread_change.take() {
                    break Poll::Ready(Ok(state));
                }
                ready!(ticker.get_or_insert_with(|| interval(POLL_PERIOD)).poll_tick(cx));
            },
        })
        .await
    }

    /// The traffic, the counters and the leak ledger so far.
    pub fn status(&self) -> io::Result<Status> {
        self.current().0.status()
    }

    fn current(&self) -> MutexGuard<'_, (Dial, DialLog)> {
        self.current.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
