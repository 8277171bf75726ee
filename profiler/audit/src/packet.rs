//! From captured datagrams to the packets that a cable would have carried: offloads put several in one.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

/// The first bytes of Pacer's cells and notes, and their sizes.
const CELL: u8 = 3;
const NOTE: u8 = 4;
/// Is set in that byte if the client has a credential.
const CREDENTIAL: u8 = 0x10;
const CELL_SIZES: RangeInclusive<u32> = 304..=8972;
const NOTE_SIZE: u32 = 200;
/// Over TCP, a note follows these two bytes, which are its size.
const NOTE_PREFIX: [Option<u8>; 2] = [Some(0), Some(200)];
const FRAMED_NOTE_SIZE: u32 = 2 + NOTE_SIZE;

/// What is known about the link.
#[derive(Clone, Copy, Debug, clap::Args)]
pub(crate) struct Wire {
    /// The server's TCP or UDP port; other traffic is left out. For Pacer, the port of `serve --listen` or `--tcp`
    #[arg(long)]
    pub(crate) port: Option<u16>,
    /// The link's MTU, at which offloaded super-packets are split
    #[arg(long, value_name = "BYTES", default_value_t = 1500, value_parser = clap::value_parser!(u32).range(576..))]
    pub(crate) mtu: u32,
    /// Pacer's `cell_size`, at which its offloaded batches are split, unless the captures show another
    #[arg(long, value_name = "BYTES", default_value_t = 1232)]
    #[arg(value_parser = clap::value_parser!(u32).range(i64::from(*CELL_SIZES.start())..=i64::from(*CELL_SIZES.end())))]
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

/// A TCP segment or a UDP datagram as it was captured.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Datagram {
    pub(crate) at: i64,
    pub(crate) from: End,
    pub(crate) to: End,
    /// Of the payload, and of the IP and transport headers.
    pub(crate) size: u32,
    pub(crate) headers: u32,
    pub(crate) is_udp: bool,
    /// The payload's first byte, unless only headers were captured.
    pub(crate) first: Option<u8>,
    /// Its second, likewise.
    pub(crate) second: Option<u8>,
    /// How many encapsulations it was inside.
    pub(crate) depth: u8,
}

impl Wire {
    /// Keeps its cell size if that divides all of these batches of cells, and otherwise takes the largest that
    /// does. One size serves a whole audit, so that the choice cannot set any capture apart.
    pub(crate) fn fitted_to<'a>(self, datagrams: impl Iterator<Item = &'a Datagram>) -> Self {
        let batches = datagrams.filter(|datagram| datagram.is_udp && datagram.kind() == Some(CELL));
        let sizes: BTreeSet<_> =
            batches.map(|batch| batch.size).filter(|size| size >= CELL_SIZES.start()).collect();
        let mut candidates = [self.cell_size].into_iter().chain(CELL_SIZES.rev());
        let found = candidates.find(|&cell_size| sizes.iter().all(|&size| is_batch(size, cell_size)));
        Self { cell_size: found.unwrap_or(self.cell_size), ..self }
    }
}

/// Whether this is the size of some cells. Receive offload may add one note to their end.
fn is_batch(size: u32, cell_size: u32) -> bool {
    size >= cell_size && [0, NOTE_SIZE].contains(&(size % cell_size))
}

impl Datagram {
    fn kind(&self) -> Option<u8> {
        self.first.map(|first| first & !CREDENTIAL)
    }

    /// At least one packet.
    pub(crate) fn packets(self, wire: Wire) -> impl Iterator<Item = Packet> {
        let Self { at, from, to, size: total, .. } = self;
        // Without the first byte, the size must decide.
        let starts = |kind| self.is_udp && self.kind().is_none_or(|first| first == kind);
        let cells = starts(CELL) && is_batch(total, wire.cell_size);
        let notes = starts(NOTE) && total.is_multiple_of(NOTE_SIZE);
        let framed_notes = !self.is_udp
            && [self.first, self.second] == NOTE_PREFIX
            && total.is_multiple_of(FRAMED_NOTE_SIZE);
        let step = match (cells, notes) {
            (true, _) => wire.cell_size,
            (_, true) => NOTE_SIZE,
            _ => wire.mtu.saturating_sub(self.headers).max(NOTE_SIZE),
        };
        (0..total.div_ceil(step).max(1)).map(move |index| {
            let size = (total - index * step).min(step);
            let kind = match size {
                0 if !self.is_udp => Kind::Bare,
                _ if framed_notes => Kind::Note,
                NOTE_SIZE if cells || notes => Kind::Note,
                _ => Kind::Data,
            };
            Packet { at, from, to, size, kind }
        })
    }
}
