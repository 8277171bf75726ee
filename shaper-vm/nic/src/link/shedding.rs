//! Shares a receive ring among tenants when more frames arrive than an epoch can read.
//!
//! Left alone, the ring would fill, and the card would drop every tenant's frames alike. So a ring that is half full is
//! emptied: its frames are sorted by their headers alone, each class keeps its max-min fair share of the epoch's limit,
//! and the rest are dropped unread. All of this depends only on what the network delivered.

use alloc::vec::Vec;
use core::net::{IpAddr, SocketAddr};

use super::Link;
use crate::{ETHERNET_HEADER, Nic};

// The classes that are no tenant's.
const NEIGHBOUR_DISCOVERY: usize = 0;
const OTHER: usize = 1;
const FIRST_TENANT: usize = 2;

/// Space for one round of shedding, which is kept so that the next need not allocate.
#[derive(Default)]
pub(super) struct Shares {
    /// The tenants' addresses, sorted. Each is a class.
    sockets: Vec<SocketAddr>,
    /// The class of each waiting frame.
    classes: Vec<usize>,
    /// For each class, the frames that wait, and then how many more it may keep.
    counts: Vec<usize>,
}

impl<T: Copy + Eq> Link<T> {
    /// Reads up to `limit` frames from the card, and passes each UDP datagram to `deliver`, as [`Self::receive`] would
    /// return it. If the card is falling behind, this also drops frames of the busiest addresses, and returns how many.
    pub fn receive_from(
        &mut self,
        nic: &mut impl Nic,
        limit: usize,
        now: u64,
        mut deliver: impl FnMut(T, SocketAddr, &mut [u8]),
    ) -> usize {
        let mut shares = core::mem::take(&mut self.shares);
        let is_shedding = nic.is_backlogged();
        if is_shedding {
            shares.count(nic, self.addresses.list.iter().map(|address| address.socket));
        }
        let take = |frame: &mut [u8]| {
            if let Some((token, from, datagram)) = self.receive(frame, now) {
                deliver(token, from, datagram);
            }
        };
        let mut shed = 0;
        if is_shedding {
            shares.divide(limit);
            let keep = |index: usize| {
                let left = &mut shares.counts[shares.classes[index]];
                shed += usize::from(*left == 0);
                core::mem::replace(left, left.saturating_sub(1)) > 0
            };
            nic.receive_chosen(shares.classes.len(), keep, take);
        } else {
            nic.receive(limit, take);
        }
        self.shares = shares;
        shed
    }
}

impl Shares {
    fn count(&mut self, nic: &mut impl Nic, sockets: impl Iterator<Item = SocketAddr>) {
        self.sockets.clear();
        self.sockets.extend(sockets);
        self.sockets.sort_unstable();
        self.classes.clear();
        self.counts.clear();
        self.counts.resize(FIRST_TENANT + self.sockets.len(), 0);
        nic.peek(|head| {
            let class = classify(head, &self.sockets).unwrap_or(OTHER);
            self.classes.push(class);
            self.counts[class] += 1;
        });
    }

    /// Lowers the counts to the highest common cap under which they fit `limit`, but to no less than one frame.
    fn divide(&mut self, limit: usize) {
        let fits = |cap: usize| self.counts.iter().map(|&count| count.min(cap)).sum::<usize>() <= limit;
        let bits = (0..=self.classes.len().max(1).ilog2()).rev().map(|bit| 1 << bit);
        let cap = bits.fold(0, |cap, bit| if fits(cap | bit) { cap | bit } else { cap }).max(1);
        self.counts.iter_mut().for_each(|count| *count = cap.min(*count));
    }
}

/// The class of a frame that starts with `head`. Nothing is validated: a frame that is kept is parsed in full later.
fn classify(head: &[u8], sockets: &[SocketAddr]) -> Option<usize> {
    const IPV4: [u8; 2] = [0x08, 0x00];
    const ARP: [u8; 2] = [0x08, 0x06];
    const IPV6: [u8; 2] = [0x86, 0xdd];
    const UDP: u8 = 17;
    const ICMPV6: u8 = 58;
    const SOLICITATION: u8 = 135;
    const ADVERTISEMENT: u8 = 136;

    fn field<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
        bytes.get(at..)?.first_chunk().copied()
    }
    let packet = head.get(ETHERNET_HEADER..)?;
    let (protocol, to, header_len) = match field(head, 12)? {
        ARP => return Some(NEIGHBOUR_DISCOVERY),
        IPV4 => (*packet.get(9)?, IpAddr::from(field::<4>(packet, 16)?), usize::from(packet[0] & 0xf) * 4),
        IPV6 => (*packet.get(6)?, IpAddr::from(field::<16>(packet, 24)?), 40),
        _ => return None,
    };
    match (protocol, field(packet, header_len)?) {
        (UDP, [_, _, high, low]) => {
            let socket = SocketAddr::new(to, u16::from_be_bytes([high, low]));
            Some(FIRST_TENANT + sockets.binary_search(&socket).ok()?)
        }
        (ICMPV6, [SOLICITATION | ADVERTISEMENT, ..]) => Some(NEIGHBOUR_DISCOVERY),
        _ => None,
    }
}
