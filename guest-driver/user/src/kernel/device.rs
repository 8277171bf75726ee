//! A descriptor of `/dev/pacerN`, and its ioctls.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::path::Path;
use std::task::{Context, Poll, ready};

use pacer_abi::ioctl::{self, Request};
use pacer_abi::{Class, Key};
use pacer_core::Record;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::fs::{Mode, OFlags};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use zeroize::Zeroizing;

use crate::readiness::{Signal, register};

/// Records of the trace that one call takes.
const TRACE_BATCH: usize = 1024;

/// The two requests that make a descriptor.
#[derive(Clone, Copy)]
pub(super) enum NewFlow {
    Accept,
    Connect,
}

/// An open descriptor of the driver, which never blocks.
pub(super) struct Device(AsyncFd<OwnedFd>);

impl Device {
    /// Opens the device, and checks that it speaks our version of the interface.
    pub(super) fn open(path: &Path) -> io::Result<Self> {
        let explain = |error: io::Error| {
            let fix = match error.kind() {
                io::ErrorKind::NotFound => "load pacer.ko, and give the machine its ivshmem device",
                io::ErrorKind::PermissionDenied => "run as a user who may open it",
                _ => "is it a device of pacer.ko?",
            };
            io::Error::new(error.kind(), format!("cannot use {}: {error}; {fix}", path.display()))
        };
        let flags = OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC | OFlags::NOCTTY;
        let fd = rustix::fs::open(path, flags, Mode::empty()).map_err(|errno| explain(errno.into()))?;
        let [version, ..] = get(&fd, ioctl::INFO).map_err(explain)?;
        if version != u64::from(pacer_abi::VERSION) {
            let text = format!(
                "{} speaks version {version} of the interface, not {}",
                path.display(),
                pacer_abi::VERSION
            );
            return Err(io::Error::new(io::ErrorKind::Unsupported, text));
        }
        Self::new(fd)
    }

    fn new(fd: OwnedFd) -> io::Result<Self> {
        register(fd, Interest::READABLE | Interest::WRITABLE).map(Self)
    }

    /// A request that fills its argument.
    pub(super) fn get<const N: usize>(&self, request: Request<N>) -> io::Result<[u64; N]> {
        get(self.0.get_ref(), request)
    }

    /// A request that reads its argument, if it has one, and follows no address in it.
    pub(super) fn set<const N: usize>(&self, request: Request<N>, words: [u64; N]) -> io::Result<()> {
        assert!(request.0 != ioctl::READ_TRACE.0, "this request writes to an address");
        // SAFETY: The driver touches the request's `N` words, and writes nowhere else.
        check(unsafe { libc::ioctl(self.0.as_raw_fd(), request.0 as _, words.as_ptr()) }).map(drop)
    }

    pub(super) fn configure(&self, classes: &[Class], keys: &[Key]) -> io::Result<()> {
        let classes: Vec<_> = classes.iter().map(Class::encode).collect();
        let keys = Zeroizing::new(keys.iter().map(|key| key.0).collect::<Box<[_]>>());
        let words = [
            classes.as_ptr().expose_provenance(),
            classes.len(),
            keys.as_ptr().expose_provenance(),
            keys.len(),
        ];
        self.set(ioctl::CONFIGURE, words.map(|word| word as u64))
    }

    pub(super) fn read_trace(&self) -> io::Result<Vec<Record>> {
        let mut records = vec![[0u64; 4]; TRACE_BATCH];
        let words = [records.as_mut_ptr().expose_provenance() as u64, TRACE_BATCH as u64];
        // SAFETY: The driver reads the two words, and writes at most that many records to that address.
        let count =
            check(unsafe { libc::ioctl(self.0.as_raw_fd(), ioctl::READ_TRACE.0 as _, words.as_ptr()) })?;
        Ok(records.into_iter().take(count.unsigned_abs() as usize).filter_map(Record::decode).collect())
    }

    pub(super) fn new_flow(&self, how: NewFlow) -> io::Result<Self> {
        let request = match how {
            NewFlow::Accept => ioctl::ACCEPT,
            NewFlow::Connect => ioctl::CONNECT,
        };
        let options = libc::c_long::from(libc::O_NONBLOCK | libc::O_CLOEXEC);
        // SAFETY: These requests take flags by value, and touch no memory.
        let fd = check(unsafe { libc::ioctl(self.0.as_raw_fd(), request.0 as _, options) })?;
        // SAFETY: They return a new descriptor, which nothing else owns.
        Self::new(unsafe { OwnedFd::from_raw_fd(fd) })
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
                ready!(if readable { self.0.poll_read_ready(cx) } else { self.0.poll_write_ready(cx) })?;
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
        epoll::add(&watcher, self.0.get_ref(), EventData::new_u64(0), events)?;
        Signal::new(watcher)
    }
}

fn get<const N: usize>(fd: &OwnedFd, request: Request<N>) -> io::Result<[u64; N]> {
    let mut words = [0; N];
    // SAFETY: The request's size is `N` words, and any address among them is null.
    check(unsafe { libc::ioctl(fd.as_raw_fd(), request.0 as _, words.as_mut_ptr()) })?;
    Ok(words)
}

fn check(result: libc::c_int) -> io::Result<libc::c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}
