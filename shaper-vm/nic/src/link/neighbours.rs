//! The bounded cache of neighbours' Ethernet addresses, for ARP and neighbour discovery alike.
//!
//! Only a reply to our own solicitation replaces an address. An unsolicited frame can supply a missing address, or
//! make an entry stale, but cannot displace a neighbour that is in use.

use alloc::collections::BTreeMap;
use core::net::IpAddr;

use super::SECOND;
use crate::Mac;

pub(super) const CAPACITY: usize = 256;

// From RFC 4861 §10.
const REACHABLE_TIME: u64 = 30 * SECOND;
const RETRANS_TIMER: u64 = SECOND;
const MAX_MULTICAST_SOLICIT: u8 = 3;

#[derive(Default)]
struct Entry {
    mac: Option<Mac>,
    /// After this the entry is stale: it is still used, but solicited again.
    reachable_until: u64,
    /// When a packet last needed it. `None` if it was only learnt from an unsolicited frame.
    last_used: Option<u64>,
    /// While it is being resolved, the solicitations sent so far.
    probes: Option<u8>,
    next_solicit: u64,
}

#[derive(Default)]
pub(super) struct Neighbours {
    entries: BTreeMap<IpAddr, Entry>,
}

impl Neighbours {
    /// The address to send to, if known. Starts to solicit it if it is unknown or stale.
    pub(super) fn resolve(&mut self, ip: IpAddr, now: u64) -> Option<Mac> {
        if self.entries.len() == CAPACITY && !self.entries.contains_key(&ip) {
            self.evict(|_| true);
        }
        let entry = self.entries.entry(ip).or_default();
        entry.last_used = Some(now);
        if now >= entry.reachable_until {
            entry.probes.get_or_insert(0);
        }
        entry.mac
    }

    /// An unsolicited frame says that `ip` is at `mac`.
    pub(super) fn learn(&mut self, ip: IpAddr, mac: Mac) {
        if let Some(entry) = self.entries.get_mut(&ip) {
            if *entry.mac.get_or_insert(mac) != mac {
                entry.reachable_until = 0;
            }
        } else if self.entries.len() < CAPACITY || self.evict(|entry| entry.last_used.is_none()) {
            self.entries.insert(ip, Entry { mac: Some(mac), ..Entry::default() });
        }
    }

    /// Makes an existing entry stale if its address is not `mac`.
    pub(super) fn mark_stale(&mut self, ip: IpAddr, mac: Mac) {
        if let Some(entry) = self.entries.get_mut(&ip).filter(|entry| entry.mac != Some(mac)) {
            entry.reachable_until = 0;
        }
    }

    /// A reply says that `ip` is at `mac`.
    pub(super) fn confirm(&mut self, ip: IpAddr, mac: Mac, now: u64) {
        match self.entries.get_mut(&ip) {
            Some(entry) if entry.probes.is_some_and(|probes| probes > 0) => {
                entry.mac = Some(mac);
                entry.reachable_until = now.saturating_add(REACHABLE_TIME);
                entry.probes = None;
            }
            _ => self.mark_stale(ip, mac),
        }
    }

    /// Calls `send` for each solicitation that is due; one for which it returns false stays due.
    /// A neighbour that has answered none is forgotten.
    pub(super) fn solicit(&mut self, now: u64, mut send: impl FnMut(IpAddr) -> bool) {
        for (&ip, entry) in self.entries.iter_mut().filter(|(_, entry)| now >= entry.next_solicit) {
            match entry.probes {
                Some(MAX_MULTICAST_SOLICIT) => (entry.mac, entry.probes) = (None, None),
                Some(probes) if send(ip) => {
                    entry.probes = Some(probes + 1);
                    entry.next_solicit = now.saturating_add(RETRANS_TIMER);
                }
                _ => {}
            }
        }
    }

    /// Removes the entry that has gone unused for longest, if it is `expendable`.
    fn evict(&mut self, expendable: impl Fn(&Entry) -> bool) -> bool {
        let oldest = self.entries.iter().min_by_key(|(_, entry)| entry.last_used);
        let ip = oldest.filter(|(_, entry)| expendable(entry)).map(|(&ip, _)| ip);
        ip.is_some_and(|ip| self.entries.remove(&ip).is_some())
    }
}
