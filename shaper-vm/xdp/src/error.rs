//! Why an interface cannot be used, and what to do about it.

use std::fmt::Display;
use std::io::{self, ErrorKind};

/// Why an interface cannot be used, or not at its best.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{problem}; {fix}")]
#[non_exhaustive]
pub struct Error {
    /// [`ErrorKind::PermissionDenied`] if a capability is missing, and [`ErrorKind::ResourceBusy`] if another program has
    /// the interface.
    pub kind: ErrorKind,
    /// What is wrong.
    pub problem: String,
    /// What mends it.
    pub fix: String,
}

impl Error {
    pub(crate) fn new(problem: impl Display, fix: impl Display) -> Self {
        Self { kind: ErrorKind::InvalidInput, problem: problem.to_string(), fix: fix.to_string() }
    }

    /// The kernel has refused to do `what` on the interface `name`.
    pub(crate) fn refused(what: &str, name: &str, error: &io::Error) -> Self {
        let (kind, fix) = match error.raw_os_error() {
            Some(libc::EPERM) => {
                (ErrorKind::PermissionDenied, "grant CAP_NET_RAW, CAP_NET_ADMIN and CAP_BPF, or remove `xdp`")
            }
            Some(libc::ENOBUFS) => (
                ErrorKind::PermissionDenied,
                "its buffers are locked in memory, so raise RLIMIT_MEMLOCK or grant CAP_IPC_LOCK",
            ),
            Some(libc::EBUSY | libc::EEXIST) => (
                ErrorKind::ResourceBusy,
                "another shaper or XDP program has the interface, so stop that, or name another in `xdp`",
            ),
            _ => (
                error.kind(),
                "use Linux 5.18 or later with CONFIG_XDP_SOCKETS, and let the service use AF_XDP, AF_PACKET and bpf(2)",
            ),
        };
        Self { kind, problem: format!("cannot {what} for AF_XDP on {name}: {error}"), fix: fix.into() }
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(error.kind, error)
    }
}
