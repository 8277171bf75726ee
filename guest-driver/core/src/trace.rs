//! The profiler's trace: when requests arrive, and when and how much applications answer.
//!
//! It holds exactly what Pacer hides, so it is off until the tenant starts it.

use pacer_abi::Nanos;

use crate::buffer::Fifo;
use crate::{Instant, Storage};

/// The most records that a trace holds.
pub const MAX_TRACE: usize = 1 << 20;

pacer_abi::coded! {
    /// What a record is about.
    Step {
        Open = 1 => "a flow opened, in the class with this number",
        Arrival = 2 => "this many more bytes arrived",
        Anchor = 3 => "all request slots have arrived",
        Write = 4 => "the application wrote this many bytes",
        Indicator = 5 => "the application named the class with this number",
        Close = 6 => "the application ended its stream",
        Overrun = 7 => "the response overran its class",
        Dropped = 8 => "this many records found no room",
        Tunnel = 9 => "the flow that just opened shares the steady tunnel with this number",
    }
}

/// One entry of the trace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record {
    /// When, on the guest's clock.
    pub time: Nanos,
    /// The flow, counted from 1 since the guest started, or 0.
    pub flow: u64,
    /// What happened.
    pub step: Step,
    /// The number that the description of `step` refers to, or 0.
    pub value: u64,
}

impl Record {
    /// The record as words.
    pub fn encode(&self) -> [u64; 4] {
        [self.time, self.flow, self.step as u64, self.value]
    }

    /// The inverse of [`encode`](Self::encode), if the words are valid.
    pub fn decode([time, flow, step, value]: [u64; 4]) -> Option<Self> {
        Some(Self { time, flow, step: Step::from_code(step)?, value })
    }
}

pub(crate) struct Trace<S: Storage> {
    records: Fifo<Record, S>,
    dropped: u64,
}

impl<S: Storage> Trace<S> {
    pub(crate) fn new(storage: &S, capacity: usize) -> Option<Self> {
        Some(Self { records: Fifo::new(storage, capacity)?, dropped: 0 })
    }

    /// After one record is dropped, all are until the reader has caught up. There is then a single gap, which
    /// [`pop`](Self::pop) marks.
    pub(crate) fn push(&mut self, record: Record) {
        if self.dropped > 0 || !self.records.push(record) {
            self.dropped = self.dropped.saturating_add(1);
        }
    }

    pub(crate) fn pop(&mut self, now: Instant) -> Option<Record> {
        self.records.pop().or_else(|| {
            let value = core::mem::take(&mut self.dropped);
            (value > 0).then_some(Record { time: now.0, flow: 0, step: Step::Dropped, value })
        })
    }
}
