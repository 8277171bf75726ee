//! What a carrier says about itself. None of it depends on what a guest sends.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use serde::{Deserialize, Serialize};

/// A carrier's state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Status {
    /// At a client: it last heard its server by TCP.
    pub has_fallen_back: bool,
    /// The connections that are open.
    pub connections: u64,
    /// At a server: the connections that it has closed for want of room.
    pub refused: u64,
    /// The datagrams that found a connection's queue full. The engine treats them as lost.
    pub dropped: u64,
}

/// A view of a carrier from any thread. Reading it does not disturb the epoch thread.
#[derive(Clone, Debug, Default)]
pub struct Monitor(Arc<Gauges>);

#[derive(Debug, Default)]
struct Gauges {
    has_fallen_back: AtomicBool,
    connections: AtomicU64,
    refused: AtomicU64,
    dropped: AtomicU64,
}

impl Monitor {
    /// The state now.
    pub fn status(&self) -> Status {
        Status {
            has_fallen_back: self.0.has_fallen_back.load(Relaxed),
            connections: self.0.connections.load(Relaxed),
            refused: self.0.refused.load(Relaxed),
            dropped: self.0.dropped.load(Relaxed),
        }
    }

    /// Returns whether that is a change.
    pub(crate) fn set_fallen_back(&self, has_fallen_back: bool) -> bool {
        self.0.has_fallen_back.swap(has_fallen_back, Relaxed) != has_fallen_back
    }

    pub(crate) fn set_connections(&self, count: usize) {
        self.0.connections.store(count as u64, Relaxed);
    }

    pub(crate) fn count_refused(&self) {
        self.0.refused.fetch_add(1, Relaxed);
    }

    pub(crate) fn count_dropped(&self) {
        self.0.dropped.fetch_add(1, Relaxed);
    }
}

/// Something for a client's log, with the address that it concerns.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// The server answers by TCP, and did not by UDP.
    FellBack(SocketAddr),
    /// It answers by UDP again.
    Returned(SocketAddr),
    /// A connection could not be made, or has ended.
    Failed(SocketAddr, io::Error),
}

impl Event {
    /// Logs it, which is too slow for the epoch thread.
    pub fn log(&self) {
        match self {
            Self::FellBack(server) => {
                tracing::info!("UDP gets no answer, so the carrier is TCP, to {server}")
            }
            Self::Returned(server) => tracing::info!("the carrier is UDP again, to {server}"),
            Self::Failed(server, error) if error.kind() == io::ErrorKind::ConnectionRefused => {
                tracing::warn!(
                    "TCP {server} refuses connections: is `pacer serve` running there, with --tcp?"
                );
            }
            Self::Failed(server, error) => tracing::warn!("the TCP connection to {server} failed: {error}"),
        }
    }
}
