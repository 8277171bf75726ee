//! Shares a receive ring among tenants when more frames arrive than an epoch can read.
//!
//! Left alone, the ring would fill, and the card would drop every tenant's frames alike. So the frames in a ring that is half
//! full are sorted by their headers alone. Each class keeps its max-min fair share of the epoch's limit and the ring's spare
//! room, and its older frames are dropped unread. All of this depends only on what the network delivered.

use alloc::vec::Vec;
use core::net::{IpAddr, SocketAddr};

use super::Link;
use crate::{ETHERNET_HEADER, Nic};

// The classes that are no tenant's.
const NEIGHBOUR_DISCOVERY: usize = 0;
const OTHER: usize = 1;
const FIRST_TENANT: usize = 2;
/// In place of a frame's class, once it is chosen to be dropped.
const DROPPED: usize = usize::MAX;

/// Space for one round of shedding, which is kept so that the next need not allocate.
#[derive(Default)]
pub(super) struct Shares {
    /// The tenants' addresses, sorted. Each is a class.
    sockets: Vec<SocketAddr>,
    /// The class of each waiting frame.
    classes: Vec<usize>,
    /// For each class, the frames that wait, and then how many more it must lose.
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
            shares.divide(limit + nic.spare_room());
            let count = shares.choose(limit);
            let keep = |index: usize| {
                shed += usize::from(shares.classes[index] == DROPPED);
                shares.classes[index] != DROPPED
            };
            nic.receive_chosen(count, keep, take);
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

    /// Leaves in the counts what is above the highest common cap under which they fit `limit`, and above one frame.
    fn divide(&mut self, limit: usize) {
        let fits = |cap: usize| self.counts.iter().map(|&count| count.min(cap)).sum::<usize>() <= limit;
        let bits = (0..=self.classes.len().max(1).ilog2()).rev().map(|bit| 1 << bit);
        let cap = bits.fold(0, |cap, bit| if fits(cap | bit) { cap | bit } else { cap }).max(1);
        self.counts.iter_mut().for_each(|count| *count = count.saturating_sub(cap));
    }

    /// Marks the frames to drop, and returns how many frames to take so that `limit` are kept.
    fn choose(&mut self, limit: usize) -> usize {
        let mut kept = 0;
        let goes_now = |class: &mut usize| {
            match self.counts[*class].checked_sub(1) {
                Some(left) => (self.counts[*class], *class) = (left, DROPPED),
                None => kept += 1,
            }
            kept <= limit
        };
        self.classes.iter_mut().map(goes_now).take_while(|&goes| goes).count()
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

#[cfg(test)]
mod tests {
    use super::*;

    /// The frames of each of two classes that are read, dropped and left waiting, with a limit of 256 and room for 2,048.
    fn shed(classes: impl Iterator<Item = usize>) -> [[usize; 3]; 2] {
        let before: Vec<_> = classes.collect();
        let counts = [0, 1].map(|class| before.iter().filter(|&&it| it == class).count()).into();
        let mut shares = Shares { sockets: Vec::new(), classes: before.clone(), counts };
        shares.divide(256 + 2048);
        let (count, mut fates) = (shares.choose(256), [[0; 3]; 2]);
        for (index, (&class, &after)) in before.iter().zip(&shares.classes).enumerate() {
            fates[class][if index >= count { 2 } else { usize::from(after == DROPPED) }] += 1;
        }
        fates
    }

    #[test]
    fn a_deep_ring_loses_only_what_it_has_no_room_for_and_only_the_busiest_class_s() {
        assert_eq!(shed((0..2100).map(|_| 0)), [[256, 0, 1844], [0; 3]]);
        assert_eq!(shed((0..4000).map(|index| usize::from(index % 10 == 0)))[1][1], 0);
        assert_eq!(shed((0..4000).map(|_| 0))[0], [256, 1696, 2048]);
    }
}
