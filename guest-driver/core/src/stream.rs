//! The two halves of a flow's byte stream. Offsets stay below 2^62, so their sums cannot overflow.

use crate::buffer::{Budget, Buffer, at_most};
use crate::frame::{Builder, DATA_HEADER, Data};
use crate::{Outcome, Reason, Skip, Storage};

/// The longest *tail*: the last bytes of a stream, which travel with its close in memos instead of in cells. It is
/// enough for HTTP/2's GOAWAY and TLS's `close_notify`.
pub(crate) const MAX_TAIL: u64 = 96;

/// The sending half.
pub(crate) struct Sender<S: Storage> {
    pub(crate) buffer: Buffer<S>,
    /// The buffer holds the bytes from here to `written`.
    pub(crate) buffered_from: u64,
    /// What the peer's guest has confirmed. The end of the stream counts as one byte.
    pub(crate) acked: u64,
    /// What has been put in cells.
    pub(crate) sent: u64,
    pub(crate) written: u64,
    /// The offset up to which the peer has room.
    pub(crate) credit: u64,
    /// Whether the application has ended the stream.
    pub(crate) closed: bool,
    /// Whether the end of the stream has been put in a cell.
    pub(crate) fin_sent: bool,
    /// Whether the rest of the stream travels in memos.
    pub(crate) tail: bool,
}

impl<S: Storage> Default for Sender<S> {
    fn default() -> Self {
        let (buffer, [buffered_from, acked, sent, written, credit], [closed, fin_sent, tail]) =
            Default::default();
        Self { buffer, buffered_from, acked, sent, written, credit, closed, fin_sent, tail }
    }
}

impl<S: Storage> Sender<S> {
    pub(crate) fn buffered(&self) -> u64 {
        self.written.saturating_sub(self.buffered_from)
    }

    pub(crate) fn unsent(&self) -> u64 {
        self.written.saturating_sub(self.sent)
    }

    /// The bytes that could go into cells now.
    pub(crate) fn sendable(&self) -> u64 {
        if self.tail { 0 } else { self.written.min(self.credit).saturating_sub(self.sent) }
    }

    /// Whether the end of the stream could go into a cell, after [`sendable`](Self::sendable) bytes.
    pub(crate) fn fin_is_sendable(&self) -> bool {
        self.closed && !self.fin_sent && !self.tail && self.written <= self.credit
    }

    /// What the peer will confirm once it has every cell built so far.
    pub(crate) fn sent_end(&self) -> u64 {
        self.sent.wrapping_add(self.fin_sent.into())
    }

    /// Whether the peer has confirmed every byte, and the end if there is one.
    pub(crate) fn is_acked(&self) -> bool {
        self.acked == self.written.wrapping_add(self.closed.into())
    }

    /// Takes as many of `bytes` as `window` and the budget allow.
    pub(crate) fn write(&mut self, bytes: &[u8], window: u64, budget: &mut Budget<S>) -> usize {
        let wanted = at_most(window.saturating_sub(self.buffered()), bytes.len());
        // If the buffer cannot grow, the write is limited to its present capacity, or to the least there is.
        if self.buffer.reserve(self.buffered_from, self.written.wrapping_add(wanted as u64), budget).is_err()
        {
            let _ = self.buffer.reserve(self.buffered_from, self.buffered_from.wrapping_add(1), budget);
        }
        let len = at_most(self.buffer.capacity().saturating_sub(self.buffered()), wanted);
        self.buffer.write(self.written, bytes.get(..len).unwrap_or_default());
        self.written = self.written.wrapping_add(len as u64);
        len
    }

    /// The free space that follows the written bytes, as far as it is in one piece. The buffer does not grow for it.
    pub(crate) fn spare(&mut self, window: u64) -> &mut [u8] {
        let free = window.min(self.buffer.capacity()).saturating_sub(self.buffered());
        let (bytes, _) = self.buffer.slices_mut(self.written);
        bytes.get_mut(..at_most(free, bytes.len())).unwrap_or_default()
    }

    /// Writes the next data frame, as large as fits.
    pub(crate) fn write_frame(&mut self, flow: u32, cell: &mut Builder<'_>) -> Outcome {
        let (end, fin) = self.copy_frame(flow, cell)?;
        (self.sent, self.fin_sent) = (end, self.fin_sent || fin);
        Ok(())
    }

    /// Like [`write_frame`](Self::write_frame), but the bytes stay unsent. Returns the offset at which they end, and
    /// whether the stream does.
    pub(crate) fn copy_frame(&self, flow: u32, cell: &mut Builder<'_>) -> Outcome<(u64, bool)> {
        let len = at_most(self.sendable(), cell.room().saturating_sub(DATA_HEADER));
        let fin = self.fin_is_sendable() && len as u64 == self.unsent();
        self.buffer.read(self.sent, cell.data(flow, self.sent, len, fin).ok_or(Skip::Full)?);
        Ok((self.sent.wrapping_add(len as u64), fin))
    }

    /// Writes as much of the unconfirmed tail as fits in `room` bytes.
    pub(crate) fn write_tail(&self, flow: u32, memo: &mut Builder<'_>, room: usize) -> Outcome {
        let len = at_most(self.unsent(), room.saturating_sub(DATA_HEADER));
        let fin = len as u64 == self.unsent();
        self.buffer.read(self.sent, memo.data(flow, self.sent, len, fin).ok_or(Skip::Full)?);
        Ok(())
    }

    /// Goes back, so that everything from `offset` is sent again.
    pub(crate) fn rewind(&mut self, offset: u64) {
        self.sent = offset.max(self.acked).min(self.sent);
        (self.fin_sent, self.tail) = (self.acked > self.written, false);
    }

    /// Applies the peer's acknowledgement and credit.
    pub(crate) fn confirm(&mut self, received: u64, room: u32) -> Result<(), Reason> {
        if received > self.written.wrapping_add(self.closed.into()) {
            return Err(Reason::Protocol);
        }
        self.acked = self.acked.max(received);
        self.sent = self.sent.max(self.acked.min(self.written));
        self.buffered_from = self.buffered_from.max(self.acked.min(self.written));
        self.fin_sent |= self.acked > self.written;
        self.credit = self.credit.max(received.wrapping_add(room.into()));
        Ok(())
    }

    /// Whether the unsent bytes are one TLS record of the size and kind of an alert.
    pub(crate) fn ends_in_tls_alert(&self) -> bool {
        let mut header = [0; 5];
        self.buffer.read(self.sent, &mut header);
        let whole = |len: u8| self.unsent() == u64::from(len).wrapping_add(5) && self.unsent() <= MAX_TAIL;
        // TLS 1.3 sends alerts as application data: two bytes, the real type and a tag.
        matches!(header, [21, 3, 3, 0, len] | [23, 3, 3, 0, len @ 19] if whole(len))
    }
}

/// The receiving half.
pub(crate) struct Receiver<S: Storage> {
    pub(crate) buffer: Buffer<S>,
    /// A bit for each byte beyond `received`, set if it has arrived.
    bitmap: Buffer<S>,
    pub(crate) read: u64,
    /// The bytes received without a gap.
    pub(crate) received: u64,
    /// The end of the highest range received.
    furthest: u64,
    /// The offset up to which the peer may send.
    pub(crate) granted: u64,
    end: Option<u64>,
    /// The bytes that the application may see.
    pub(crate) released: u64,
    /// Whether it may see the end.
    pub(crate) end_released: bool,
}

impl<S: Storage> Default for Receiver<S> {
    fn default() -> Self {
        let (buffer, bitmap, [read, received, furthest, granted, released]) = Default::default();
        Self { buffer, bitmap, read, received, furthest, granted, end: None, released, end_released: false }
    }
}

impl<S: Storage> Receiver<S> {
    /// Whether the whole stream has arrived.
    pub(crate) fn is_complete(&self) -> bool {
        self.end == Some(self.received)
    }

    /// What to confirm to the peer.
    pub(crate) fn acknowledgement(&self) -> u64 {
        self.received.wrapping_add(self.is_complete().into())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.read == self.furthest
    }

    /// Lets the application see all that has arrived in order.
    pub(crate) fn release(&mut self) {
        (self.released, self.end_released) = (self.received, self.is_complete());
    }

    /// Copies released bytes out, and keeps them.
    pub(crate) fn peek(&self, bytes: &mut [u8]) -> usize {
        let len = at_most(self.released.saturating_sub(self.read), bytes.len());
        self.buffer.read(self.read, bytes.get_mut(..len).unwrap_or_default());
        len
    }

    /// The released bytes that have not been read, as far as they are in one piece.
    pub(crate) fn unread(&self) -> &[u8] {
        let (bytes, _) = self.buffer.slices(self.read);
        bytes.get(..at_most(self.released.saturating_sub(self.read), bytes.len())).unwrap_or_default()
    }

    /// Drops up to `len` released bytes, and returns how many.
    pub(crate) fn consume(&mut self, len: usize) -> u64 {
        let len = self.released.saturating_sub(self.read).min(len as u64);
        self.read = self.read.wrapping_add(len);
        len
    }

    /// Drops what the application has not read, and makes sure that it sees no clean end.
    pub(crate) fn discard(&mut self) {
        (self.read, self.end) = (self.received, None);
    }

    /// The bytes of its buffers.
    pub(crate) fn memory(&self) -> u64 {
        self.buffer.capacity().saturating_add(self.bitmap.capacity())
    }

    pub(crate) fn free(&mut self, budget: &mut Budget<S>) {
        self.buffer.free(budget);
        self.bitmap.free(budget);
    }

    /// Stores a frame, which may repeat or overlap others.
    pub(crate) fn insert(&mut self, data: &Data<'_>, budget: &mut Budget<S>) -> Result<(), Reason> {
        let stop = data.offset.wrapping_add(data.bytes.len() as u64);
        let end = self.end.or(data.fin.then_some(stop));
        let furthest = self.furthest.max(stop);
        if stop > self.granted || end.is_some_and(|end| furthest > end || data.fin && stop != end) {
            return Err(Reason::Protocol);
        }
        let start = data.offset.max(self.received);
        if start < stop {
            self.buffer.reserve(self.read, stop, budget)?;
            if start == self.furthest && start == self.received {
                self.received = stop;
            } else {
                self.mark(start, stop, budget)?;
            }
            let duplicate = at_most(start.wrapping_sub(data.offset), data.bytes.len());
            self.buffer.write(start, data.bytes.get(duplicate..).unwrap_or_default());
            self.furthest = furthest;
        }
        self.end = end;
        Ok(())
    }

    /// Marks a range as arrived, then advances `received` over the run of set bits that follows it, clearing them.
    fn mark(&mut self, mut start: u64, stop: u64, budget: &mut Budget<S>) -> Result<(), Reason> {
        self.bitmap.reserve_zeroed(
            self.received >> 3,
            (stop.max(self.furthest) >> 3).wrapping_add(1),
            budget,
        )?;
        while start < stop {
            let count = stop.wrapping_sub(start).min(8u64.wrapping_sub(start & 7));
            *self.bitmap.byte(start >> 3).ok_or(Reason::NoMemory)? |= bits(start, count);
            start = start.wrapping_add(count);
        }
        loop {
            let byte = self.bitmap.byte(self.received >> 3).ok_or(Reason::NoMemory)?;
            let count = (*byte >> (self.received & 7)).trailing_ones().into();
            if count == 0 {
                return Ok(());
            }
            *byte &= !bits(self.received, count);
            self.received = self.received.wrapping_add(count);
        }
    }
}

/// The bits, within one byte of the bitmap, of `count` bytes from `offset`. `count` is from 1 to 8.
fn bits(offset: u64, count: u64) -> u8 {
    u8::MAX >> (8u64.wrapping_sub(count) & 7) << (offset & 7)
}

#[cfg(test)]
mod tests {
    use std::vec::Vec;

    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;
    use crate::tests::Heap;

    fn receiver(limit: u64) -> (Receiver<Heap>, Budget<Heap>) {
        (Receiver { granted: 1 << 20, ..Receiver::default() }, Budget::new(Heap, limit).unwrap())
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]
        #[test]
        fn overlapping_frames_in_any_order_give_the_stream(
            pieces in prop::collection::vec((0..6000usize, 0..1200usize, 0..3000usize), 0..80),
        ) {
            let stream: Vec<u8> = (0..200_000u32).map(|n| (n % 251) as u8).collect();
            let (mut receiver, mut budget) = receiver(1 << 20);
            let (mut here, mut read) = (std::vec![false; stream.len()], Vec::<u8>::new());
            for (ahead, len, taken) in pieces {
                let offset = (read.len() + ahead).saturating_sub(2500);
                let data = Data { flow: 0, offset: offset as u64, fin: false, bytes: &stream[offset..][..len] };
                prop_assert_eq!(receiver.insert(&data, &mut budget), Ok(()));
                here[offset..][..len].fill(true);
                prop_assert_eq!(Some(receiver.received), here.iter().position(|here| !here).map(|n| n as u64));
                receiver.release();
                let mut buffer = std::vec![0; taken];
                let len = receiver.peek(&mut buffer);
                receiver.consume(len);
                read.extend(&buffer[..len]);
            }
            prop_assert_eq!(&read[..], &stream[..read.len()]);
            receiver.free(&mut budget);
            prop_assert_eq!(budget.used, 0);
        }
    }

    #[test]
    fn a_peer_cannot_pass_its_credit_the_budget_or_its_own_end() {
        let (mut receiver, mut budget) = receiver(4096);
        let mut insert =
            |offset, fin| receiver.insert(&Data { flow: 0, offset, fin, bytes: b"x" }, &mut budget);
        assert_eq!(insert(1 << 20, false), Err(Reason::Protocol));
        assert_eq!(insert(1 << 19, false), Err(Reason::NoMemory));
        assert_eq!(insert(9, true), Ok(()));
        assert_eq!(insert(10, false), Err(Reason::Protocol));
        assert_eq!(insert(5, true), Err(Reason::Protocol));
    }
}
