//! A name's last known addresses.
//!
//! No connection causes a lookup, since the time of one could show which name a client had asked for.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{fmt, io};

use itertools::Itertools;
use tokio::net::TcpStream;
use tokio::sync::Notify;
use tokio::time::sleep;
use tracing::{info, warn};

use crate::address::Address;
use crate::tcp;

/// Between two lookups of a name whose addresses may be working.
const PERIOD: Duration = Duration::from_secs(10);
/// Between two lookups of a name that has no address, or none that answers.
const RETRY_PERIOD: Duration = Duration::from_secs(2);

/// An [`Address`], and what it last resolved to. That is kept while lookups fail.
#[derive(Debug)]
pub struct Resolved {
    name: Address,
    addresses: Mutex<Arc<[SocketAddr]>>,
    is_failing: AtomicBool,
    moved: Notify,
}

impl Resolved {
    /// It has no address until the first [`refresh`](Self::refresh).
    pub fn new(name: Address) -> Self {
        Self { name, addresses: Mutex::default(), is_failing: AtomicBool::new(false), moved: Notify::new() }
    }

    /// For one use, with the addresses that the caller has chosen.
    pub(crate) fn with_addresses(name: Address, addresses: Vec<SocketAddr>) -> Self {
        Self { addresses: Mutex::new(addresses.into()), ..Self::new(name) }
    }

    /// In the order in which to try them.
    pub fn addresses(&self) -> Arc<[SocketAddr]> {
        Arc::clone(&self.lock())
    }

    /// Looks the name up, and returns whether its addresses have changed. Changes and the first of a run of failures are logged.
    pub async fn refresh(&self) -> bool {
        let found = self.name.resolve().await;
        let was_failing = self.is_failing.swap(found.is_err(), Ordering::Relaxed);
        let mut known = self.lock();
        match found {
            Ok(found) if found.iter().sorted().ne(known.iter().sorted()) => {
                if was_failing || !known.is_empty() {
                    info!("{} is now at {}", self.name, found.iter().join(", "));
                }
                *known = found.into();
                self.moved.notify_waiters();
                return true;
            }
            Err(error) if !was_failing && known.is_empty() => {
                warn!("{error:#}; check the name. Trying again")
            }
            Err(error) if !was_failing => warn!("{error:#}; keeping its last addresses"),
            Ok(_) | Err(_) => {}
        }
        false
    }

    /// Looks the name up often, until its addresses change. Several tasks may wait for that.
    pub async fn changed(&self) {
        if self.name.is_fixed() {
            return std::future::pending().await;
        }
        let known = self.addresses();
        while self.addresses() == known {
            sleep(RETRY_PERIOD).await;
            self.refresh().await;
        }
    }

    /// Waits until its addresses are not the `known` ones, and returns them. This causes no lookup.
    pub(crate) async fn moved_from(&self, known: &[SocketAddr]) -> Arc<[SocketAddr]> {
        let moved = self.moved.notified();
        if *self.addresses() == *known {
            moved.await;
        }
        self.addresses()
    }

    pub(crate) fn is_fixed(&self) -> bool {
        self.name.is_fixed()
    }

    /// Looks the name up at a fixed period, for as long as it could change.
    pub(crate) async fn follow(self: Arc<Self>) {
        while !self.name.is_fixed() {
            sleep(if self.addresses().is_empty() { RETRY_PERIOD } else { PERIOD }).await;
            self.refresh().await;
        }
    }

    /// Connects to the first address that accepts, and starts with that one next time.
    pub(crate) async fn connect(&self) -> io::Result<TcpStream> {
        let addresses = self.addresses();
        let (tcp, winner) = tcp::connect(&addresses).await?;
        let mut known = self.lock();
        if winner != addresses[0] && known.contains(&winner) {
            *known = known.iter().copied().sorted_by_key(|&address| address != winner).collect();
        }
        Ok(tcp)
    }

    fn lock(&self) -> MutexGuard<'_, Arc<[SocketAddr]>> {
        self.addresses.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl fmt::Display for Resolved {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name.fmt(f)
    }
}
