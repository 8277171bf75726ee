// SPDX-License-Identifier: MIT OR Apache-2.0

//! The core's errors, as a socket would report them.

use kernel::prelude::*;
use pacer_abi::{DialError, Ending};
use pacer_core::{Error as Failure, Reason};

pub(crate) fn errno(failure: Failure) -> Error {
    match failure {
        Failure::WouldBlock => EAGAIN,
        Failure::Reset(Reason::Unanswered)
        | Failure::TunnelEnded(Ending::Silence | Ending::Stalled)
        | Failure::Unreachable(DialError::Silence) => ETIMEDOUT,
        Failure::Reset(_) | Failure::TunnelEnded(_) => ECONNRESET,
        Failure::Detached(_) => ENETRESET,
        Failure::Unreachable(DialError::Forbidden) => EACCES,
        Failure::Unreachable(_) => ECONNREFUSED,
        Failure::Closed => EPIPE,
        Failure::OutOfMemory => ENOMEM,
        Failure::TooMany => ENOBUFS,
        Failure::BadHandle => EBADF,
        Failure::UnknownClass => ENOENT,
        Failure::LateIndicator => ETIME,
        Failure::Invalid => EINVAL,
    }
}
