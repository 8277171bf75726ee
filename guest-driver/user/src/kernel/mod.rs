//! The same listeners, tunnels and flows over the kernel driver, which runs the guest core in the kernel.

mod device;

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll};
use std::time::Duration;

use pacer_abi::ioctl::Dial;
use pacer_abi::uapi::Plain;
use pacer_abi::{ClassOptions, ClientKey, Denial, Holder, Name, Nanos, Policy, Refusals, uapi};
use pacer_config::{ClassSet, Keyring};
use pacer_core::{Error, Record, TunnelInfo, report};
use rustix::event::epoll::EventFlags;
use tokio::task::JoinHandle;

use self::device::{Device, NewFlow};
use crate::device::{Examination, Route};
use crate::error::io_error;
use crate::listener::with_configuration;
use crate::names::{Caller, Names};
use crate::notices::NoticeLog;
use crate::status::{Status, TunnelState};

/// How often a listener looks for new refusals to log.
const REFUSAL_PERIOD: Duration = Duration::from_secs(1);

/// Tries `call` until it does not block, again after each of `events`.
async fn retry<T>(
    device: &Device,
    events: EventFlags,
    mut call: impl FnMut() -> io::Result<T>,
) -> io::Result<T> {
    let signal = device.watch(events)?;
    loop {
        match call() {
            Err(error) if error.kind() == ErrorKind::WouldBlock => poll_fn(|cx| signal.poll(cx)).await?,
            result => return result,
        }
    }
}

/// Logs the driver's notices until none is left, and then fails with `WouldBlock`.
fn log_notices(device: &Device, notices: &mut NoticeLog) -> io::Result<()> {
    loop {
        let uapi::FullNotice { base, holder } = match device.get(uapi::IOC_NOTICE_FULL) {
            Err(error) if is_unknown(&error) => {
                uapi::FullNotice { base: device.get(uapi::IOC_NOTICE)?, holder: Plain::ZERO }
            }
            result => result?,
        };
        report::notice_from_uapi(&base).into_iter().for_each(|notice| notices.record(notice, holder.check()));
    }
}

/// Whether the driver is too old for an ioctl.
fn is_unknown(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::ENOTTY)
}

fn lacks(feature: &str) -> io::Error {
    io::Error::new(ErrorKind::Unsupported, format!("this pacer.ko has no {feature}; upgrade it"))
}

fn lock(notices: &Mutex<NoticeLog>) -> MutexGuard<'_, NoticeLog> {
    notices.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Explains the errors of the ioctls that take a key or the listener's role.
fn explain_refusal(error: io::Error) -> io::Error {
    match error.kind() {
        ErrorKind::PermissionDenied => io::Error::new(
            error.kind(),
            "giving the driver a key needs CAP_NET_ADMIN; grant it, or run as root",
        ),
        ErrorKind::AddrInUse => io::Error::new(error.kind(), "another program is listening on this device"),
        _ => error,
    }
}

#[cfg(feature = "hosted")]
pub(crate) fn attaches_by_itself() -> io::Error {
    io::Error::new(ErrorKind::Unsupported, "the kernel driver attaches by itself")
}

fn status(device: &Device) -> io::Result<Status> {
    let flags = device.get(uapi::IOC_INFO)?.flags;
    let (traffic, counters, ledger, baseline) = report::counters_from_uapi(&device.get(uapi::IOC_COUNTERS)?);
    Ok(Status {
        attached: flags & uapi::ATTACHED != 0,
        traffic,
        counters,
        ledger,
        baseline,
        refusals: refusals(device),
        #[cfg(feature = "hosted")]
        shaper: None,
    })
}

/// For [`examine`](crate::examine).
pub(crate) fn examine(path: &Path) -> io::Result<Examination> {
    let device = Device::open(path)?;
    let flags = device.get(uapi::IOC_INFO)?.flags;
    // The driver asks for the capability before it reads the argument, and this one is invalid.
    let dialled = device.set(uapi::IOC_DIAL, uapi::Dial::ZERO);
    if let Some(error) = dialled.err().filter(|error| error.kind() == ErrorKind::PermissionDenied) {
        return Err(explain_refusal(error));
    }
    Ok(Examination {
        route: Route::Driver(path.into()),
        has_shaper: flags & uapi::ATTACHED != 0,
        is_write_back: flags & uapi::WRITE_BACK != 0,
    })
}

/// A driver of version 0.1.0 counts none, and none are shown to a program without `CAP_NET_ADMIN`.
fn refusals(device: &Device) -> Refusals {
    device.get(uapi::IOC_REFUSALS).map(|refusals| Refusals::from(&refusals)).unwrap_or_default()
}

/// Completes a warning about a shaper or a driver of version 0.1.0.
pub(crate) const LACKS_OPTIONS: &str = "is too old for `phases`, `cell_size` and `poll`; until it is upgraded, those classes run at one rate and cost more";

/// Installs the keys and their names together, under the lock of `notices`.
fn configure(device: &Device, set: &ClassSet, keyring: &Keyring, notices: &mut NoticeLog) -> io::Result<()> {
    set_policy(device, set.policy)?;
    match with_configuration(set, keyring, |new| device.configure(new)) {
        Err(error) if is_unknown(&error) && !keyring.server_keys.is_empty() => Err(lacks("credentials")),
        Err(error) if is_unknown(&error) => {
            tracing::warn!("this pacer.ko {LACKS_OPTIONS}");
            with_configuration(&ClassSet::new(&set.flatten()), keyring, |new| device.configure(new))
        }
        result => result,
    }
    .map_err(explain_refusal)?;
    notices.names = Names(keyring.names.clone());
    Ok(())
}

fn set_policy(device: &Device, policy: Policy) -> io::Result<()> {
    match device.set(uapi::IOC_POLICY, policy.into()) {
        Err(error) if is_unknown(&error) => {
            let mut default = Policy::DEFAULT;
            (default.keys_per_client, default.draining) = (policy.keys_per_client, policy.draining);
            if policy == default { Ok(()) } else { Err(lacks("[queue], [client] or [path]")) }
        }
        result => result.map_err(explain_refusal),
    }
}

fn tunnel(device: &Device) -> Option<TunnelInfo> {
    device.get(uapi::IOC_TUNNEL).ok()?.check()
}

pub(crate) struct Listener {
    device: Device,
    notices: Arc<Mutex<NoticeLog>>,
    logger: JoinHandle<()>,
}

impl Listener {
    /// Returns once the shaper has the classes and the keys.
    pub(crate) async fn open(path: &Path, set: &ClassSet, keyring: &Keyring) -> io::Result<Self> {
        let (device, control, mut notices) = (Device::open(path)?, Device::open(path)?, NoticeLog::default());
        device.act(uapi::IOC_LISTEN).map_err(explain_refusal)?;
        // Discard the notices from before this program started.
        while control.get(uapi::IOC_NOTICE).is_ok() {}
        configure(&control, set, keyring, &mut notices)?;
        if !status(&control)?.attached {
            tracing::info!("waiting for a shaper on {}", path.display());
        }
        retry(&control, EventFlags::OUT | EventFlags::PRI, || {
            let flags = control.get(uapi::IOC_INFO)?.flags;
            let would_block = log_notices(&control, &mut notices);
            match notices.refusal.take() {
                Some(refusal) => Err(io::Error::new(ErrorKind::InvalidInput, refusal)),
                None if flags & uapi::CONFIGURED != 0 => Ok(()),
                None => would_block,
            }
        })
        .await?;
        let notices = Arc::new(Mutex::new(notices));
        let shared = Arc::clone(&notices);
        let logger = tokio::spawn(async move {
            let log_refusals = async {
                loop {
                    tokio::time::sleep(REFUSAL_PERIOD).await;
                    lock(&shared).record_refusals(&refusals(&control));
                }
            };
            tokio::select! {
                Err(error) = retry(&control, EventFlags::PRI, || log_notices(&control, &mut lock(&shared))) => {
                    tracing::warn!("the driver's notices can no longer be read: {error}");
                }
                () = log_refusals => {}
            }
        });
        Ok(Self { device, notices, logger })
    }

    pub(crate) fn configure(&self, set: &ClassSet, keyring: &Keyring) -> io::Result<()> {
        configure(&self.device, set, keyring, &mut lock(&self.notices))
    }

    pub(crate) fn caller(&self, flow: &Flow) -> Option<Caller> {
        let notices = lock(&self.notices);
        let holder = match flow.0.get(uapi::IOC_HOLDER) {
            Err(error) if is_unknown(&error) => {
                Some(flow.tunnel()?.key).filter(|&key| key != u32::MAX).map(Holder::Key)
            }
            result => result.ok()?.check(),
        };
        Some(notices.names.caller(holder?))
    }

    /// A driver of version 0.1.0 lists none.
    pub(crate) fn clients(&self) -> Vec<(Caller, TunnelInfo)> {
        let notices = lock(&self.notices);
        let check = |client: &uapi::Client| {
            Some((notices.names.caller(client.holder.check()?), client.tunnel.check()?))
        };
        self.device.clients().iter().flatten().filter_map(check).collect()
    }

    pub(crate) fn is_refused(&self) -> bool {
        lock(&self.notices).refusal.is_some()
    }

    pub(crate) fn tunnels(&self) -> Option<usize> {
        Some(self.device.clients().ok()?.len())
    }

    pub(crate) fn has_old_shaper(&self) -> bool {
        self.device.get(uapi::IOC_INFO).is_ok_and(|info| info.flags & uapi::OLD_SHAPER != 0)
    }

    /// Whether there is a shaper, and it has yet to take the last configuration.
    pub(crate) fn is_installing(&self) -> io::Result<bool> {
        let flags = self.device.get(uapi::IOC_INFO)?.flags;
        Ok(flags & (uapi::ATTACHED | uapi::CONFIGURED) == uapi::ATTACHED)
    }

    pub(crate) fn take_refusal(&self) -> Option<String> {
        let mut notices = lock(&self.notices);
        // This ends when no notice is left. The logger reports any other error.
        let _ = log_notices(&self.device, &mut notices);
        notices.refusal.take()
    }

    pub(crate) async fn accept(&self) -> io::Result<Flow> {
        poll_fn(|cx| self.device.poll(cx, true, |_| self.device.new_flow(NewFlow::Accept))).await.map(Flow)
    }

    pub(crate) fn payload_size(&self) -> Option<usize> {
        let payload = self.device.get(uapi::IOC_INFO).ok()?.payload;
        payload.try_into().ok().filter(|&payload| payload > 0)
    }

    pub(crate) fn status(&self) -> io::Result<Status> {
        status(&self.device)
    }

    pub(crate) fn start_trace(&self, records: usize) -> io::Result<()> {
        self.device.set(uapi::IOC_TRACE, records as u64)
    }

    pub(crate) fn take_trace(&self) -> io::Result<Vec<Record>> {
        let mut all = Vec::new();
        loop {
            let records = self.device.read_trace()?;
            if records.is_empty() {
                return Ok(all);
            }
            all.extend(records);
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.logger.abort();
    }
}

/// An outward tunnel.
pub(crate) struct Tunnel(Device);

impl Tunnel {
    /// With no `dial`, it is never up.
    pub(crate) fn dial(path: &Path, dial: Option<(SocketAddr, ClientKey, Name)>) -> io::Result<Self> {
        let device = Device::open(path)?;
        match dial {
            None => Ok(()),
            Some((server, ClientKey::Shared(key), class)) => {
                device.set(uapi::IOC_DIAL, Dial { server, key, class }.into())
            }
            Some((server, ClientKey::Credential(credential), class)) => {
                let dial = uapi::CredentialDial {
                    server: server.into(),
                    credential: credential.into(),
                    class_name: class.into(),
                };
                device.set(uapi::IOC_DIAL_CREDENTIAL, dial)
            }
        }
        .map_err(|error| if is_unknown(&error) { lacks("credentials") } else { explain_refusal(error) })?;
        Ok(Self(device))
    }

    pub(crate) fn set_lease_grid(&self, period: Nanos) -> io::Result<()> {
        self.0
            .set(uapi::IOC_LEASE_GRID, period)
            .map_err(|error| if is_unknown(&error) { lacks("lease grid") } else { error })
    }

    pub(crate) fn denial(&self) -> Option<Denial> {
        Denial::from_code(self.0.get(uapi::IOC_FAILURE).ok()?.detail)
    }

    pub(crate) fn class_options(&self) -> Option<ClassOptions> {
        self.0.get(uapi::IOC_CLASS_OPTIONS).ok()?.check()
    }

    pub(crate) fn connect(&self) -> io::Result<Flow> {
        self.0.new_flow(NewFlow::Connect).map(Flow)
    }

    pub(crate) fn state(&self) -> TunnelState {
        // A tunnel that is kept through an outage has a failure too.
        match self.0.get(uapi::IOC_FAILURE).ok().and_then(report::failure_from_uapi) {
            Some(Error::Unreachable(error)) => TunnelState::Failed(error),
            _ => tunnel(&self.0).map_or(TunnelState::Dialing, TunnelState::Up),
        }
    }

    pub(crate) fn status(&self) -> io::Result<Status> {
        status(&self.0)
    }
}

pub(crate) struct Flow(Device);

impl Flow {
    pub(crate) fn poll_read(&self, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        self.0
            .poll(cx, true, |fd| Ok(rustix::io::read(fd, &mut *buffer)?))
            .map_err(|error| self.explain(error))
    }

    pub(crate) fn poll_write(&self, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.0.poll(cx, false, |fd| Ok(rustix::io::write(fd, bytes)?)).map_err(|error| self.explain(error))
    }

    pub(crate) fn shutdown(&self) -> io::Result<()> {
        self.0.act(uapi::IOC_SHUTDOWN).map_err(|error| self.explain(error))
    }

    pub(crate) fn abort(&self) {
        // This fails only if the device is gone, and the peer learns of that as a reset.
        let _ = self.0.act(uapi::IOC_ABORT);
    }

    pub(crate) fn indicate(&self, class: Name) -> io::Result<()> {
        self.0.set(uapi::IOC_INDICATE, class.into()).map_err(|error| match error.raw_os_error() {
            Some(libc::ENOENT) => io_error(Error::UnknownClass),
            Some(libc::ETIME) => io_error(Error::LateIndicator),
            Some(libc::EINVAL) => io_error(Error::Invalid),
            _ => self.explain(error),
        })
    }

    pub(crate) async fn delivered(&self) -> io::Result<()> {
        retry(&self.0, EventFlags::PRI, || self.0.act(uapi::IOC_DRAIN))
            .await
            .map_err(|error| self.explain(error))
    }

    pub(crate) async fn failed(&self) -> io::Error {
        let failure =
            || report::failure_from_uapi(self.0.get(uapi::IOC_FAILURE)?).ok_or(ErrorKind::WouldBlock.into());
        retry(&self.0, EventFlags::ERR, failure).await.map_or_else(|error| error, io_error)
    }

    pub(crate) fn tunnel(&self) -> Option<TunnelInfo> {
        tunnel(&self.0)
    }

    /// Replaces an `errno` with the flow's failure, if it has one, so that errors read the same over both cores.
    fn explain(&self, error: io::Error) -> io::Error {
        self.0.get(uapi::IOC_FAILURE).ok().and_then(report::failure_from_uapi).map_or(error, io_error)
    }
}
