//! The bounded cache of neighbours' Ethernet addresses, for ARP and neighbour discovery alike.
//!
//! Only the answer to a question of ours replaces an address. Any other frame is a hint: it can fill
//! a gap, or cause a question, but cannot displace a neighbour that is in use.

use alloc::collections::BTreeMap;
use core::net::IpAddr;

use super::SECOND;
use crate::Mac;

pub(super) const CAPACITY: usize = 256;

// RFC 4861 §10: REACHABLE_TIME, RETRANS_TIMER and MAX_MULTICAST_SOLICIT.
const REACHABLE: u64 = 30 * SECOND;
const RETRY: u64 = SECOND;
const QUESTIONS: u8 = 3;

#[derive(Default)]
struct Entry {
    mac: Option<Mac>,
    /// After this the address is still used, but asked for again.
    fresh_until: u64,
    /// When a packet last needed it. `None` for a mere hint.
    used: Option<u64>,
    /// While it is being asked for, the questions sent so far.
    asked: Option<u8>,
    next_question: u64,
}

#[derive(Default)]
pub(super) struct Neighbours {
    entries: BTreeMap<IpAddr, Entry>,
}

impl Neighbours {
    /// The address to send to, if known. Starts to ask for it unless it is fresh.
    pub(super) fn resolve(&mut self, ip: IpAddr, now: u64) -> Option<Mac> {
        if self.entries.len() == CAPACITY && !self.entries.contains_key(&ip) {
            self.evict(|_| true);
        }
        let entry = self.entries.entry(ip).or_default();
        entry.used = Some(now);
        if now >= entry.fresh_until {
            entry.asked.get_or_insert(0);
        }
        entry.mac
    }

    /// A frame that we did not ask for says that `ip` is at `mac`.
    pub(super) fn hint(&mut self, ip: IpAddr, mac: Mac) {
        if let Some(entry) = self.entries.get_mut(&ip) {
            if *entry.mac.get_or_insert(mac) != mac {
                entry.fresh_until = 0;
            }
        } else if self.entries.len() < CAPACITY || self.evict(|entry| entry.used.is_none()) {
            self.entries.insert(ip, Entry { mac: Some(mac), ..Entry::default() });
        }
    }

    /// Like a hint, but fills no gap.
    pub(super) fn doubt(&mut self, ip: IpAddr, mac: Mac) {
        if let Some(entry) = self.entries.get_mut(&ip).filter(|entry| entry.mac != Some(mac)) {
            entry.fresh_until = 0;
        }
    }

    /// A reply says that `ip` is at `mac`.
    pub(super) fn answer(&mut self, ip: IpAddr, mac: Mac, now: u64) {
        match self.entries.get_mut(&ip) {
            Some(entry) if entry.asked.is_some_and(|asked| asked > 0) => {
                entry.mac = Some(mac);
                entry.fresh_until = now.saturating_add(REACHABLE);
                entry.asked = None;
            }
            _ => self.doubt(ip, mac),
        }
    }

    /// Calls `ask` for each question that is due; one for which it returns false stays due.
    /// A neighbour that has answered none is forgotten.
    pub(super) fn ask(&mut self, now: u64, mut ask: impl FnMut(IpAddr) -> bool) {
        for (&ip, entry) in self.entries.iter_mut().filter(|(_, entry)| now >= entry.next_question) {
            match entry.asked {
                Some(QUESTIONS) => (entry.mac, entry.asked) = (None, None),
                Some(asked) if ask(ip) => {
                    entry.asked = Some(asked + 1);
                    entry.next_question = now.saturating_add(RETRY);
                }
                _ => {}
            }
        }
    }

    /// Removes the entry that has gone unused for longest, if it is `expendable`.
    fn evict(&mut self, expendable: impl Fn(&Entry) -> bool) -> bool {
        let oldest = self.entries.iter().min_by_key(|(_, entry)| entry.used);
        let ip = oldest.filter(|(_, entry)| expendable(entry)).map(|(&ip, _)| ip);
        ip.is_some_and(|ip| self.entries.remove(&ip).is_some())
    }
}
