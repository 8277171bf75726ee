//! A dense list of flows that are ending. A memo holds two closes as state frames, and up to 86 in this form, so that
//! when many flows close at once the peer learns of them soon with no extra packet.
//!
//! Each entry is a LEB128 number: its [`Close`] in the low three bits, and above them the difference from the flow number
//! before it, in zigzag form.

use pacer_abi::MEMO_BYTES;

use crate::buffer::copy;

/// The bytes of the frame before its entries.
const HEADER: usize = 2;
/// The bytes of the longest entry, which has 35 bits.
const MAX_ENTRY: usize = 5;

/// How far a flow has come in ending, at the writer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Close {
    /// It has no state for the flow.
    Gone,
    /// It has closed or seen the end of at least one direction.
    Ending {
        /// Its stream ends after the bytes that the reader has confirmed.
        fin: bool,
        /// It has the reader's whole stream, with its end.
        has_all: bool,
    },
    /// Its application has aborted the flow.
    Aborted,
}

impl Close {
    fn code(self) -> u64 {
        match self {
            Self::Gone => 0,
            Self::Ending { fin, has_all } => u64::from(fin) | u64::from(has_all) << 1,
            Self::Aborted => 4,
        }
    }

    fn from_code(code: u64) -> Option<Self> {
        match code {
            0 => Some(Self::Gone),
            1..=3 => Some(Self::Ending { fin: code & 1 != 0, has_all: code & 2 != 0 }),
            4 => Some(Self::Aborted),
            _ => None,
        }
    }
}

/// A list that is being written.
pub(crate) struct Closes {
    bytes: [u8; MEMO_BYTES],
    len: usize,
    last: u32,
}

impl Closes {
    pub(crate) const EMPTY: Self = Self { bytes: [0; MEMO_BYTES], len: 0, last: 0 };

    /// The bytes that its frame takes.
    pub(crate) fn size(&self) -> usize {
        if self.len == 0 { 0 } else { self.len.saturating_add(HEADER) }
    }

    pub(crate) fn entries(&self) -> &[u8] {
        self.bytes.get(..self.len).unwrap_or_default()
    }

    /// Adds an entry if the frame then takes at most `room` bytes, and returns whether it did.
    pub(crate) fn push(&mut self, flow: u32, close: Close, room: usize) -> bool {
        let step = flow.wrapping_sub(self.last).cast_signed();
        let mut rest = u64::from((step << 1 ^ step >> 31).cast_unsigned()) << 3 | close.code();
        let (mut entry, mut len) = ([0; MAX_ENTRY], 0usize);
        for byte in &mut entry {
            let [low, ..] = rest.to_le_bytes();
            (rest, len) = (rest >> 7, len.wrapping_add(1));
            *byte = low & 0x7f | u8::from(rest != 0) << 7;
            if rest == 0 {
                break;
            }
        }
        let end = self.len.saturating_add(len);
        let Some(space) = self.bytes.get_mut(self.len..end).filter(|_| end.saturating_add(HEADER) <= room)
        else {
            return false;
        };
        copy(space, &entry);
        (self.len, self.last) = (end, flow);
        true
    }
}

/// The flows in a list, up to the first entry that is malformed.
pub(crate) fn parse(mut entries: &[u8]) -> impl Iterator<Item = (u32, Close)> {
    let mut flow = 0u32;
    core::iter::from_fn(move || {
        let last = entries.iter().take(MAX_ENTRY).position(|byte| byte & 0x80 == 0)?;
        let (entry, rest) = entries.split_at_checked(last.wrapping_add(1))?;
        entries = rest;
        let number = entry.iter().rev().fold(0, |number, byte| number << 7 | u64::from(byte & 0x7f));
        let zigzag = u32::try_from(number >> 3).ok()?;
        flow = flow.wrapping_add(zigzag >> 1 ^ (zigzag & 1).wrapping_neg());
        Some((flow, Close::from_code(number & 7)?))
    })
}

#[cfg(test)]
mod tests {
    use std::vec::Vec;

    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]
        #[test]
        fn a_list_gives_back_what_fitted(
            entries in prop::collection::vec((prop_oneof![0..300u32, any::<u32>()], 0..5u64), 0..100),
            room in 0..=MEMO_BYTES,
        ) {
            let mut closes = Closes::EMPTY;
            let entries = entries.into_iter().map(|(flow, code)| (flow, Close::from_code(code).unwrap()));
            let fitted: Vec<_> = entries.filter(|&(flow, close)| closes.push(flow, close, room)).collect();
            prop_assert!(closes.size() <= room);
            prop_assert_eq!(parse(closes.entries()).collect::<Vec<_>>(), fitted);
        }
    }

    #[test]
    fn neighbouring_flows_take_a_byte_each() {
        let mut closes = Closes::EMPTY;
        assert_eq!((0..100).filter(|&flow| closes.push(flow, Close::Aborted, 88)).count(), 86);
    }
}
