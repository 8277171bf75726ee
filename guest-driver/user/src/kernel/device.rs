//! A descriptor of `/dev/pacerN`, and its ioctls.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::path::Path;
use std::ptr;
use std::task::{Context, Poll, ready};

use pacer_abi::uapi::{self, ByValue, In, Ioctl, Out, Plain};
use pacer_core::{Configuration, Record};
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use zeroize::Zeroizing;

use crate::pci;
use crate::readiness::{Signal, register};

/// Records of the trace, or clients, that one call takes.
const BATCH: usize = 1024;

/// The two requests that make a descriptor.
#[derive(Clone, Copy)]
pub(super) enum NewFlow {
    Accept,
    Connect,
}

/// The numbers by which a driver knows its ioctls.
#[derive(Clone, Copy)]
enum Numbers {
    Present,
    /// Those of version 0.1.0.
    Legacy,
}

impl Numbers {
    /// # Safety
    ///
    /// `argument` is what `ioctl` takes, and the driver may read or write all that `ioctl` says it does.
    unsafe fn call<D, T>(
        self,
        fd: BorrowedFd<'_>,
        ioctl: Ioctl<D, T>,
        argument: *mut T,
    ) -> io::Result<libc::c_int> {
        let number = match self {
            Self::Present => ioctl.number(),
            Self::Legacy => ioctl.legacy_number().ok_or(Errno::NOTTY)?,
        };
        // SAFETY: By this function's contract.
        let result = unsafe { libc::ioctl(fd.as_raw_fd(), number as _, argument) };
        if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
    }

    fn get<T: Plain>(self, fd: BorrowedFd<'_>, ioctl: Ioctl<Out, T>) -> io::Result<T> {
        let mut value = T::ZERO;
        // SAFETY: The driver writes one `T`, and any bytes are a valid one.
        unsafe { self.call(fd, ioctl, &raw mut value) }?;
        Ok(value)
    }
}

/// An open descriptor of the driver, which never blocks.
pub(super) struct Device {
    fd: AsyncFd<OwnedFd>,
    numbers: Numbers,
}

impl Device {
    /// Opens the device, and checks that it speaks our version of the interface.
    pub(super) fn open(path: &Path) -> io::Result<Self> {
        let explain = |error: io::Error| {
            let fix = match error.kind() {
                io::ErrorKind::NotFound => pci::advice_without_a_node(),
                io::ErrorKind::PermissionDenied => "run as a user who may open it".into(),
                _ => "is it a device of pacer.ko?".into(),
            };
            io::Error::new(error.kind(), format!("cannot use {}: {error}; {fix}", path.display()))
        };
        let flags = OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC | OFlags::NOCTTY;
        let fd = rustix::fs::open(path, flags, Mode::empty()).map_err(|errno| explain(errno.into()))?;
        let info = |numbers: Numbers| {
            numbers.get(fd.as_fd(), uapi::IOC_INFO).map(|info| (numbers, info.abi_version))
        };
        let (numbers, version) = match info(Numbers::Present) {
            Err(error) if error.raw_os_error() == Some(libc::ENOTTY) => info(Numbers::Legacy),
            result => result,
        }
        .map_err(explain)?;
        if version != u64::from(pacer_abi::VERSION) {
            let text = format!(
                "{} speaks version {version} of the interface, not {}",
                path.display(),
                pacer_abi::VERSION
            );
            return Err(io::Error::new(io::ErrorKind::Unsupported, text));
        }
        Self::new(fd, numbers)
    }

    fn new(fd: OwnedFd, numbers: Numbers) -> io::Result<Self> {
        Ok(Self { fd: register(fd, Interest::READABLE | Interest::WRITABLE)?, numbers })
    }

    /// An ioctl that fills its argument.
    pub(super) fn get<T: Plain>(&self, ioctl: Ioctl<Out, T>) -> io::Result<T> {
        self.numbers.get(self.fd.as_fd(), ioctl)
    }

    /// An ioctl that only reads: its argument, and any address in it.
    pub(super) fn set<T: Plain>(&self, ioctl: Ioctl<In, T>, mut value: T) -> io::Result<()> {
        let writers = [uapi::IOC_READ_TRACE.number(), uapi::IOC_CLIENTS.number()];
        assert!(!writers.contains(&ioctl.number()), "this ioctl writes to an address");
        // SAFETY: The driver reads one `T`, and writes nowhere.
        unsafe { self.numbers.call(self.fd.as_fd(), ioctl, &raw mut value) }.map(drop)
    }

    /// An ioctl without an argument.
    pub(super) fn act(&self, ioctl: Ioctl<ByValue>) -> io::Result<()> {
        self.by_value(ioctl, 0).map(drop)
    }

    fn by_value(&self, ioctl: Ioctl<ByValue>, value: usize) -> io::Result<libc::c_int> {
        // SAFETY: Such an ioctl touches no memory.
        unsafe { self.numbers.call(self.fd.as_fd(), ioctl, ptr::without_provenance_mut(value)) }
    }

    pub(super) fn configure(&self, new: &Configuration<'_>) -> io::Result<()> {
        fn array<T>(items: &[T]) -> (u64, u64) {
            (if items.is_empty() { 0 } else { items.as_ptr().expose_provenance() as u64 }, items.len() as u64)
        }
        let classes: Vec<uapi::Class> = new.classes.iter().map(|&class| class.into()).collect();
        let options: Vec<uapi::ClassOptions> = new.options.iter().map(|&options| options.into()).collect();
        let revoked: Vec<uapi::Revocation> = new.revocations.iter().map(|&entry| entry.into()).collect();
        let keys = Zeroizing::new(new.keys.iter().map(|key| key.0).collect::<Box<[_]>>());
        let issuers = Zeroizing::new(new.server_keys.iter().map(|key| key.encode()).collect::<Box<[_]>>());

        let mut full = uapi::FullConfiguration::ZERO;
        (full.base.classes, full.base.class_count) = array(&classes);
        (full.base.keys, full.base.key_count) = array(&keys);
        if options.is_empty() && issuers.is_empty() {
            return self.set(uapi::IOC_CONFIGURE, full.base);
        }
        (full.options, _) = array(&options);
        (full.server_keys, full.server_key_count) = array(&issuers);
        (full.revocations, full.revocation_count) = array(&revoked);
        self.set(uapi::IOC_CONFIGURE_FULL, full)
    }

    pub(super) fn read_trace(&self) -> io::Result<Vec<Record>> {
        // SAFETY: That is what this ioctl writes.
        let records = unsafe { self.list::<uapi::Record>(uapi::IOC_READ_TRACE) }?;
        Ok(records.iter().filter_map(|record| Record::decode(record.to_words())).collect())
    }

    pub(super) fn clients(&self) -> io::Result<Vec<uapi::Client>> {
        // SAFETY: That is what this ioctl writes.
        unsafe { self.list(uapi::IOC_CLIENTS) }
    }

    /// # Safety
    ///
    /// `ioctl` writes an array of `T`.
    unsafe fn list<T: Plain>(&self, ioctl: Ioctl<In, uapi::Records>) -> io::Result<Vec<T>> {
        let mut items = vec![T::ZERO; BATCH];
        let mut room =
            uapi::Records { records: items.as_mut_ptr().expose_provenance() as u64, count: BATCH as u64 };
        // SAFETY: The driver reads `room`, and writes at most that many items to that address.
        let count = unsafe { self.numbers.call(self.fd.as_fd(), ioctl, &raw mut room) }?;
        items.truncate(count.unsigned_abs() as usize);
        Ok(items)
    }

    pub(super) fn new_flow(&self, how: NewFlow) -> io::Result<Self> {
        let ioctl = match how {
            NewFlow::Accept => uapi::IOC_ACCEPT,
            NewFlow::Connect => uapi::IOC_CONNECT,
        };
        let fd = self.by_value(ioctl, (OFlags::NONBLOCK | OFlags::CLOEXEC).bits() as usize)?;
        // SAFETY: These ioctls return a new descriptor, which nothing else owns.
        Self::new(unsafe { OwnedFd::from_raw_fd(fd) }, self.numbers)
    }

    /// Tries `call` whenever the descriptor may be readable, or else writable.
    pub(super) fn poll<T>(
        &self,
        cx: &mut Context<'_>,
        readable: bool,
        mut call: impl FnMut(&OwnedFd) -> io::Result<T>,
    ) -> Poll<io::Result<T>> {
        loop {
            let mut guard =
                ready!(if readable { self.fd.poll_read_ready(cx) } else { self.fd.poll_write_ready(cx) })?;
            if let Ok(result) = guard.try_io(|fd| call(fd.get_ref())) {
                return Poll::Ready(result);
            }
        }
    }

    /// Signals each time that one of `events`, or an error, may have occurred.
    ///
    /// It has an epoll instance of its own, because tokio counts the end of a stream as a priority event for ever.
    pub(super) fn watch(&self, events: EventFlags) -> io::Result<Signal> {
        let watcher = epoll::create(CreateFlags::CLOEXEC)?;
        epoll::add(&watcher, self.fd.get_ref(), EventData::new_u64(0), events)?;
        Signal::new(watcher)
    }
}
