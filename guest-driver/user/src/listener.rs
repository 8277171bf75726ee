//! The server's end.

use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use pacer_abi::{Class, ClassOptions, Denial, Key, uapi};
use pacer_config::{ClassSet, Keyring};
use pacer_core::{Configuration, Error, Limits, Record, TunnelInfo};
use tokio::sync::Mutex;
#[cfg(feature = "hosted")]
use {pacer_config::Config, pacer_hosted::Attachment};

use crate::class_table::ClassTable;
use crate::device::{self, Opened};
use crate::driver::{self, Driver, SERVER_FLOWS, State, Topic};
use crate::error::io_error;
use crate::kernel;
use crate::names::{Caller, Names};
use crate::poll_interval::PollInterval;
use crate::status::Status;
use crate::stream::{Flow, Stream};
use crate::uplink::Uplink;

/// Accepts flows from every client that holds one of its keys, or a credential from one of its server keys.
///
/// After a drop, new flows are reset and accepted ones carry on.
pub struct Listener {
    core: Core,
    /// What is installed, locked throughout a reconfiguration.
    installed: Mutex<(ClassTable, ClassSet, Keyring)>,
}

/// How often to check whether the shaper has installed a new configuration.
const POLL_PERIOD: Duration = Duration::from_millis(10);

/// Where a listener's guest core runs.
enum Core {
    Local(Arc<Driver>),
    Kernel(kernel::Listener),
}

impl Core {
    /// Returns once the shaper has the classes and keys, or there is no shaper to wait for.
    async fn install(&self, set: &ClassSet, keys: &Keyring) -> io::Result<()> {
        self.take_refusal()?;
        match self {
            Self::Local(driver) => driver.call(|state| {
                // Tunnels keep the classes that they started with.
                state.poll_interval = state.poll_interval.min(PollInterval::new(set));
                configure_guest(state, set, keys)
            })?,
            Self::Kernel(listener) => listener.configure(set, keys)?,
        }
        while self.is_installing()? {
            tokio::time::sleep(POLL_PERIOD).await;
        }
        // A refusal is an event, which the guest reads at its next poll.
        tokio::time::sleep(POLL_PERIOD).await;
        self.take_refusal()?
            .map_or(Ok(()), |refusal| Err(io::Error::new(io::ErrorKind::InvalidInput, refusal)))
    }

    /// Says what a shaper of version 1 cannot do.
    fn check_shaper(&self, set: &ClassSet, keys: &Keyring) -> io::Result<()> {
        let is_old = match self {
            Self::Local(driver) => driver.inspect(|state| state.guest.has_old_shaper()),
            Self::Kernel(listener) => listener.has_old_shaper(),
        };
        if is_old && !keys.server_keys.is_empty() {
            let text = format!("{}; until it is upgraded, use shared keys", Denial::OldShaper);
            return Err(io::Error::new(io::ErrorKind::Unsupported, text));
        }
        if is_old && !set.options.is_empty() {
            tracing::warn!("the provider's shaper {}", kernel::LACKS_OPTIONS);
        }
        Ok(())
    }

    fn is_installing(&self) -> io::Result<bool> {
        match self {
            Self::Local(driver) => {
                driver.call(|state| Ok(state.guest.is_attached() && !state.guest.is_configured()))
            }
            Self::Kernel(listener) => listener.is_installing(),
        }
    }

    fn take_refusal(&self) -> io::Result<Option<String>> {
        match self {
            Self::Local(driver) => {
                driver.flush()?;
                driver.call(|state| Ok(state.notices.refusal.take()))
            }
            Self::Kernel(listener) => Ok(listener.take_refusal()),
        }
    }
}

/// Lends these to `act` in the form that a guest core takes.
pub(crate) fn with_configuration<T>(
    set: &ClassSet,
    keys: &Keyring,
    act: impl FnOnce(&Configuration<'_>) -> T,
) -> T {
    let options: Vec<ClassOptions> =
        set.iter().map(|(_, options)| options).filter(|_| !set.options.is_empty()).collect();
    let revocations: Vec<_> = keys.revoked.entries().collect();
    let Keyring { keys, server_keys, .. } = keys;
    act(&Configuration {
        classes: &set.classes,
        options: &options,
        keys,
        server_keys,
        revocations: &revocations,
    })
}

fn configure_guest(state: &mut State, set: &ClassSet, keys: &Keyring) -> Result<(), Error> {
    state.guest.set_policy(set.policy)?;
    with_configuration(set, keys, |new| state.guest.configure_with(new))?;
    state.notices.names = Names(keys.names.clone());
    Ok(())
}

impl Listener {
    /// Listens on a UDP address, with a hosted shaper on threads of this process.
    ///
    /// The shaper then shares the application's address space and allocator, and stops when it
    /// stops. To keep the two apart, run the shaper elsewhere and use [`Listener::attach`].
    #[cfg(feature = "hosted")]
    pub async fn bind(address: SocketAddr, config: &Config, keys: &[Key]) -> io::Result<Self> {
        Self::bind_with(address, config, &Keyring::shared(keys)).await
    }

    /// Like [`bind`](Self::bind), for keys of both kinds.
    #[cfg(feature = "hosted")]
    pub async fn bind_with(address: SocketAddr, config: &Config, keys: &Keyring) -> io::Result<Self> {
        Self::configure(Uplink::listen(&config.shaper, address)?, &ClassSet::new(&config.classes), keys).await
    }

    /// Listens through a shaper that is already running. Returns once it has the classes and keys.
    #[cfg(feature = "hosted")]
    pub async fn attach(attachment: Attachment, classes: &[Class], keys: &[Key]) -> io::Result<Self> {
        Self::attach_with(attachment, &ClassSet::new(classes), &Keyring::shared(keys)).await
    }

    /// Like [`attach`](Self::attach), with keys of both kinds, the classes' options, the pace of its queue and the shares of its clients.
    #[cfg(feature = "hosted")]
    pub async fn attach_with(attachment: Attachment, set: &ClassSet, keys: &Keyring) -> io::Result<Self> {
        Self::configure(Uplink::attach(attachment)?, set, keys).await
    }

    /// Listens in a guest VM, and returns once its shaper has the classes and keys.
    ///
    /// `path` is a node of the kernel driver, such as `/dev/pacer0`, or the PCI address of the region's device, such as
    /// `0000:01:00.0`. The kernel driver takes `CAP_NET_ADMIN`, and keeps flows moving while this process is stopped.
    /// Without it this process maps the region, and no other can use it meanwhile.
    pub async fn device(path: impl AsRef<Path>, classes: &[Class], keys: &[Key]) -> io::Result<Self> {
        Self::device_with(path, &ClassSet::new(classes), &Keyring::shared(keys)).await
    }

    /// Like [`device`](Self::device), with keys of both kinds, the classes' options, the pace of its queue and the shares of its clients.
    pub async fn device_with(path: impl AsRef<Path>, set: &ClassSet, keys: &Keyring) -> io::Result<Self> {
        match device::open(path.as_ref())? {
            Opened::Node(node) => {
                let listener = kernel::Listener::open(&node, set, keys).await?;
                let listener = Self::new(Core::Kernel(listener), set, keys);
                listener.core.check_shaper(set, keys).and(Ok(listener))
            }
            Opened::Bar(bar) => Self::configure(Uplink::pci(bar), set, keys).await,
        }
    }

    fn new(core: Core, set: &ClassSet, keys: &Keyring) -> Self {
        Self { core, installed: Mutex::new((ClassTable::new(&set.classes), set.clone(), keys.clone())) }
    }

    async fn configure(uplink: Uplink, set: &ClassSet, keys: &Keyring) -> io::Result<Self> {
        let driver = Driver::spawn(uplink, Limits { flows: SERVER_FLOWS, ..Limits::default() })?;
        driver.call(|state| {
            state.accepting = true;
            state.poll_interval = PollInterval::new(set);
            configure_guest(state, set, keys)
        })?;
        let listener = Self::new(Core::Local(Arc::clone(&driver)), set, keys);
        poll_fn(|cx| {
            driver.poll(cx, Topic::Endpoint, |state| match state.notices.refusal.take() {
                Some(refusal) => Ok(Err(io::Error::new(io::ErrorKind::InvalidInput, refusal))),
                None if state.guest.is_configured() => Ok(Ok(())),
                None => Err(Error::WouldBlock),
            })
        })
        .await??;
        listener.core.check_shaper(set, keys).and(Ok(listener))
    }

    /// Replaces the classes and the shared keys. A tunnel keeps the class that it started with, and ends if its key is
    /// gone; all other flows go on. Returns once the shaper has them, or at once while there is no shaper.
    ///
    /// If a class is invalid or the provider refuses it, the old classes and keys stay. This is not safe to cancel.
    pub async fn reconfigure(&self, classes: &[Class], keys: &[Key]) -> io::Result<()> {
        let (mut set, mut keyring) = (ClassSet::new(classes), Keyring::shared(keys));
        {
            let (_, old_set, old) = &*self.installed.lock().await;
            (set.policy, keyring.server_keys, keyring.revoked) =
                (old_set.policy, old.server_keys.clone(), old.revoked.clone());
        }
        self.reconfigure_with(&set, &keyring).await
    }

    /// Like [`reconfigure`](Self::reconfigure), with keys of both kinds, the classes' options and a new policy. A tunnel
    /// also ends if its credential is revoked.
    pub async fn reconfigure_with(&self, set: &ClassSet, keys: &Keyring) -> io::Result<()> {
        if !set.policy.is_valid() {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "the policy is outside its limits"));
        }
        with_configuration(set, keys, |new| new.validate()).map_err(io_error)?;
        self.core.check_shaper(set, keys)?;
        let (old_table, old_set, old_keys) = &mut *self.installed.lock().await;
        let table = old_table.next(&set.classes, Instant::now())?;
        let mut set = table.arrange(set);
        set.policy.draining |= old_set.policy.draining;
        // The shaper installs all that it does not refuse, and a revocation cannot be undone. So classes go first.
        let mut trial = set.clone();
        trial.policy = old_set.policy;
        if trial != *old_set
            && let Err(error) = self.core.install(&trial, old_keys).await
        {
            self.core.install(old_set, old_keys).await?;
            return Err(error);
        }
        (*old_table, *old_set, *old_keys) = (table, set, keys.clone());
        self.core.install(old_set, keys).await
    }

    /// Takes no new tunnel or exchange, and returns once the running exchanges have ended and every client has been told. A
    /// steady tunnel counts as running while it has a lease, and always if its class has none, so give this a time limit.
    ///
    /// It drains from then on, whatever is reconfigured. With a shaper or a driver of version 0.1.0, it only waits.
    pub async fn drain(&self) -> io::Result<()> {
        {
            let (_, set, keys) = &mut *self.installed.lock().await;
            set.policy.draining = true;
            self.core.install(set, keys).await?;
        }
        while self.tunnels() != Some(0) {
            tokio::time::sleep(POLL_PERIOD).await;
        }
        Ok(())
    }

    /// Whether a shaper that it has joined since its last configuration has refused a class or a key of that.
    pub fn is_refused(&self) -> bool {
        match &self.core {
            Core::Local(driver) => driver.inspect(|state| state.notices.refusal.is_some()),
            Core::Kernel(listener) => listener.is_refused(),
        }
    }

    /// How many tunnels are up. The kernel driver counts to 1,024, and that of version 0.1.0 cannot say.
    pub fn tunnels(&self) -> Option<usize> {
        match &self.core {
            Core::Local(driver) => Some(driver.inspect(|state| state.guest.tunnel_count())),
            Core::Kernel(listener) => listener.tunnels(),
        }
    }

    /// The client that opened one of its flows, unless its tunnel has ended since.
    pub fn caller(&self, stream: &Stream) -> Option<Caller> {
        match (&self.core, &stream.flow) {
            (_, Flow::Local(flow)) => {
                flow.driver.inspect(|state| Some(state.notices.names.caller(state.guest.holder(flow.id)?)))
            }
            (Core::Kernel(listener), Flow::Kernel(flow)) => listener.caller(flow),
            (Core::Local(_), Flow::Kernel(_)) => None,
        }
    }

    /// The tunnels that are up, each with its client: the oldest 1,024 at most.
    pub fn clients(&self) -> Vec<(Caller, TunnelInfo)> {
        match &self.core {
            Core::Local(driver) => driver.inspect(|state| {
                let listed = state.guest.clients().zip(0..uapi::MAX_LISTED);
                listed.map(|((tunnel, holder), _)| (state.notices.names.caller(holder), tunnel)).collect()
            }),
            Core::Kernel(listener) => listener.clients(),
        }
    }

    /// Moves to a new shaper after the old one has died. Open flows are reset; classes, keys,
    /// counters and the ledger are kept.
    #[cfg(feature = "hosted")]
    pub fn reattach(&self, attachment: Attachment) -> io::Result<()> {
        match &self.core {
            Core::Local(driver) => driver.reattach(attachment),
            Core::Kernel(_) => Err(kernel::attaches_by_itself()),
        }
    }

    /// Waits for a flow, and returns it with its tunnel: the peer, the class, and the index of its key
    /// in the latest list. [`caller`](Self::caller) names its client.
    ///
    /// This is safe to cancel: no flow is lost.
    pub async fn accept(&self) -> io::Result<(Stream, TunnelInfo)> {
        loop {
            let stream = Stream::new(match &self.core {
                Core::Local(driver) => {
                    let accept = |state: &mut State| state.guest.accept().ok_or(Error::WouldBlock);
                    let id = poll_fn(|cx| driver.poll(cx, Topic::Endpoint, accept)).await?;
                    Flow::Local(driver::Flow { driver: Arc::clone(driver), id })
                }
                Core::Kernel(listener) => Flow::Kernel(listener.accept().await?),
            });
            match stream.tunnel().filter(|tunnel| tunnel.key != u32::MAX) {
                Some(tunnel) => return Ok((stream, tunnel)),
                // Its tunnel ended while it waited in the queue, or is about to: its key has been revoked.
                None => stream.abort(),
            }
        }
    }

    /// The UDP address that clients dial. A guest VM is not told it, and gives `0.0.0.0:0`.
    pub fn local_addr(&self) -> SocketAddr {
        match &self.core {
            Core::Local(driver) => driver.local_addr(),
            Core::Kernel(_) => SocketAddr::from(([0; 4], 0)),
        }
    }

    /// The bytes of payload in each of the shaper's cells, or `None` while there is no shaper.
    pub fn payload_size(&self) -> Option<usize> {
        match &self.core {
            Core::Local(driver) => driver.inspect(|state| state.guest.payload_size()),
            Core::Kernel(listener) => listener.payload_size(),
        }
    }

    /// The traffic, the counters and the leak ledger so far.
    pub fn status(&self) -> io::Result<Status> {
        match &self.core {
            Core::Local(driver) => driver.status(),
            Core::Kernel(listener) => listener.status(),
        }
    }

    /// Starts the profiler's trace, with room for this many records between two calls of
    /// [`take_trace`](Self::take_trace), or stops it with 0. The trace holds exactly what Pacer hides.
    pub fn start_trace(&self, records: usize) -> io::Result<()> {
        match &self.core {
            Core::Local(driver) => driver.call(|state| state.guest.start_trace(records)),
            Core::Kernel(listener) => listener.start_trace(records),
        }
    }

    /// The records of the trace since the last call.
    pub fn take_trace(&self) -> io::Result<Vec<Record>> {
        match &self.core {
            Core::Local(driver) => {
                driver.call(|state| Ok(std::iter::from_fn(|| state.guest.poll_trace()).collect()))
            }
            Core::Kernel(listener) => listener.take_trace(),
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let Core::Local(driver) = &self.core else { return };
        // A driver that has stopped accepts nothing anyway.
        let _ = driver.call(|state| {
            state.accepting = false;
            Ok(())
        });
    }
}
