//! From a captured frame to the packets that a cable would have carried.

use std::cmp::Ordering;

use anyhow::{Result, bail};
use etherparse::{EtherType, LaxNetSlice, LaxSlicedPacket, TransportSlice};
use pcap_parser::Linktype;

/// The first bytes of Pacer's cells and notes, and a note's size.
const CELL: u8 = 3;
const NOTE: u8 = 4;
const NOTE_SIZE: u32 = 200;
/// Linux's offloads stop at 512 KiB.
const MAX_FRAME: u32 = 1 << 20;

/// What is known about the link.
#[derive(Clone, Copy, Debug, clap::Args)]
pub(crate) struct Wire {
    /// The server's TCP or UDP port; other traffic is left out. For Pacer, the port of `serve --listen`
    #[arg(long)]
    pub(crate) port: Option<u16>,
    /// The link's MTU, at which offloaded super-packets are split
    #[arg(long, value_name = "BYTES", default_value_t = 1500, value_parser = clap::value_parser!(u32).range(576..))]
    pub(crate) mtu: u32,
    /// Pacer's `cell_size`, at which its offloaded batches are split
    #[arg(long, value_name = "BYTES", default_value_t = 1232, value_parser = clap::value_parser!(u32).range(1232..=8972))]
    pub(crate) cell_size: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Data,
    /// A TCP segment without payload.
    Bare,
    /// One of Pacer's acknowledgements and heartbeats.
    Note,
}

/// A port, and where both ends use the same one, whether this end has the higher address.
pub(crate) type End = (u16, bool);

/// A TCP or UDP packet. Its ends give its direction, and never reach the classifier.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Packet {
    /// Nanoseconds on the capture's clock.
    pub(crate) at: i64,
    pub(crate) from: End,
    pub(crate) to: End,
    /// Of the TCP or UDP payload.
    pub(crate) size: u32,
    pub(crate) kind: Kind,
}

pub(crate) struct Frame<'a> {
    pub(crate) link: Linktype,
    pub(crate) at: i64,
    /// The frame's length before the capture cut it to `bytes`.
    pub(crate) length: u32,
    pub(crate) bytes: &'a [u8],
}

impl Frame<'_> {
    /// Appends the frame's packets: none if it is other traffic, and several if it is a super-packet.
    pub(crate) fn unpack(&self, wire: Wire, packets: &mut Vec<Packet>) -> Result<()> {
        if self.length > MAX_FRAME {
            bail!("a frame of {} bytes is impossible: the file is damaged", self.length);
        }
        let Some(sliced) = self.slice()? else { return self.unreadable() };
        let (header, total, fragment) = match &sliced.net {
            Some(LaxNetSlice::Ipv4(ip)) => {
                (ip.header().slice(), u32::from(ip.header().total_len()), ip.payload().fragmented)
            }
            Some(LaxNetSlice::Ipv6(ip)) => {
                let payload = u32::from(ip.header().payload_length());
                (ip.header().slice(), if payload == 0 { 0 } else { payload + 40 }, ip.payload().fragmented)
            }
            _ if sliced.stop_err.is_some() => return self.unreadable(),
            _ => return Ok(()),
        };
        let (from, to, payload, udp) = match &sliced.transport {
            Some(TransportSlice::Tcp(tcp)) => {
                (tcp.source_port(), tcp.destination_port(), tcp.payload(), false)
            }
            Some(TransportSlice::Udp(udp)) => {
                (udp.source_port(), udp.destination_port(), udp.payload(), true)
            }
            None if fragment => {
                bail!("an IP fragment has no ports to place it by; capture a link that needs none")
            }
            None if sliced.stop_err.is_some() => return self.unreadable(),
            _ => return Ok(()),
        };
        if wire.port.is_some_and(|port| port != from && port != to) {
            return Ok(());
        }
        let order = match &sliced.net {
            Some(LaxNetSlice::Ipv4(ip)) if from == to => ip.header().source().cmp(&ip.header().destination()),
            Some(LaxNetSlice::Ipv6(ip)) if from == to => ip.header().source().cmp(&ip.header().destination()),
            _ => Ordering::Equal,
        };
        let (from, to) = ((from, order.is_gt()), (to, order.is_lt()));
        let offset = |part: &[u8]| u32::try_from(part.as_ptr().addr() - self.bytes.as_ptr().addr());
        let headers = offset(payload)? - offset(header)?;
        // Segmentation offload may leave the length in the IP header at zero.
        let total = if total == 0 { self.length.saturating_sub(offset(header)?) } else { total };
        let mut left = total.saturating_sub(headers);

        // A capture of headers alone lacks the first byte, so that the size must decide.
        let starts = |kind| udp && payload.first().is_none_or(|&first| first == kind);
        let cells =
            starts(CELL) && left >= wire.cell_size && [0, NOTE_SIZE].contains(&(left % wire.cell_size));
        let notes = starts(NOTE) && left % NOTE_SIZE == 0;
        let step = match (cells, notes) {
            (true, _) => wire.cell_size,
            (_, true) => NOTE_SIZE,
            _ => wire.mtu.saturating_sub(headers).max(NOTE_SIZE),
        };
        loop {
            let size = left.min(step);
            let kind = match size {
                0 if !udp => Kind::Bare,
                NOTE_SIZE if cells || notes => Kind::Note,
                _ => Kind::Data,
            };
            packets.push(Packet { at: self.at, from, to, size, kind });
            left -= size;
            if left == 0 {
                return Ok(());
            }
        }
    }

    fn slice(&self) -> Result<Option<LaxSlicedPacket<'_>>> {
        let cooked = |type_at: usize, header: usize| {
            let ether_type = u16::from_be_bytes(*self.bytes.get(type_at..)?.first_chunk()?);
            Some(LaxSlicedPacket::from_ether_type(EtherType(ether_type), self.bytes.get(header..)?))
        };
        let ip = |header: usize| LaxSlicedPacket::from_ip(self.bytes.get(header..)?).ok();
        // The numbers are those of tcpdump.org's list of link types; 12 and 14 are raw IP in old files.
        Ok(match self.link.0 {
            1 => LaxSlicedPacket::from_ethernet(self.bytes).ok(),
            113 => cooked(14, 16),
            276 => cooked(0, 20),
            0 | 108 => ip(4),
            12 | 14 | 101 | 228 | 229 => ip(0),
            other => bail!("link type {other} is not Ethernet, Linux cooked, raw IP or loopback"),
        })
    }

    /// Leaving out what the capture cut short would hide the very packets that matter. Noise is harmless.
    fn unreadable(&self) -> Result<()> {
        if self.bytes.len() < self.length as usize {
            bail!(
                "{} bytes of a frame do not hold its headers; capture with `-s 160` or more",
                self.bytes.len()
            );
        }
        Ok(())
    }
}
