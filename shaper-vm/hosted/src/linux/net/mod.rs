//! UDP, in batches.

mod group;
mod inbox;
mod launch;
mod outbox;
mod primer;
mod socket;
mod sources;
mod sys;

pub(crate) use group::SocketGroup;
pub(crate) use inbox::Inbox;
pub(crate) use launch::FaultLog;
pub use launch::{LaunchError, LaunchSupport};
pub(crate) use outbox::{Datagram, Outbox, Refused};
pub(crate) use primer::Primer;
pub use socket::SOCKET_BUFFER;
pub(crate) use socket::Socket;
pub(crate) use sys::Route;

#[cfg(test)]
mod tests;
