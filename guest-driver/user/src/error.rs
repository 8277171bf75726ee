//! The core's errors as a socket would give them.

use std::io::{self, ErrorKind};

use pacer_abi::DialError;
use pacer_core::Error;

pub(crate) fn io_error(error: Error) -> io::Error {
    let kind = match error {
        Error::WouldBlock => ErrorKind::WouldBlock,
        Error::Reset(_) | Error::TunnelEnded(_) | Error::Detached(_) => ErrorKind::ConnectionReset,
        Error::Closed => ErrorKind::BrokenPipe,
        Error::Unreachable(DialError::Silence) | Error::LateIndicator => ErrorKind::TimedOut,
        Error::Unreachable(DialError::Forbidden) => ErrorKind::PermissionDenied,
        Error::Unreachable(_) => ErrorKind::ConnectionRefused,
        Error::OutOfMemory => ErrorKind::OutOfMemory,
        Error::TooMany => ErrorKind::QuotaExceeded,
        Error::BadHandle => ErrorKind::NotConnected,
        Error::UnknownClass | Error::Invalid => ErrorKind::InvalidInput,
    };
    io::Error::new(kind, error)
}
