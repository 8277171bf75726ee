//! The profiler's trace: when requests arrive, and when and how much applications answer.
//!
//! It holds exactly what Pacer hides, so it is off until the tenant starts it.

use core::ops::Deref;
use core::sync::atomic::AtomicU64;

use pacer_abi::{Nanos, Schedule};

use crate::buffer::Storage;
use crate::{Error, Guest};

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
    /// The number that `step` speaks of, or 0.
    pub value: u64,
}

impl Record {
    /// Its words.
    pub fn encode(&self) -> [u64; 4] {
        [self.time, self.flow, self.step as u64, self.value]
    }

    /// The value of some words, if they are valid.
    pub fn decode([time, flow, step, value]: [u64; 4]) -> Option<Self> {
        Some(Self { time, flow, step: Step::from_code(step)?, value })
    }
}

pub(crate) struct Trace<S: Storage> {
    records: S::Table<Option<Record>>,
    read: usize,
    written: usize,
    dropped: u64,
}

impl<S: Storage> Trace<S> {
    fn place(&mut self, count: usize) -> Option<&mut Option<Record>> {
        let at = count.checked_rem(self.records.len())?;
        self.records.get_mut(at)
    }

    /// Once one record is dropped, all are until the reader has caught up and been told. The gap is then in
    /// one place, and marked.
    fn push(&mut self, record: Record) {
        let has_gap = self.dropped > 0;
        match self.place(self.written) {
            Some(place @ None) if !has_gap => {
                *place = Some(record);
                self.written = self.written.wrapping_add(1);
            }
            _ => self.dropped = self.dropped.saturating_add(1),
        }
    }
}

impl<M: Deref<Target = [AtomicU64]>, S: Storage> Guest<M, S> {
    /// Starts a new trace with room for this many unread records, or stops tracing with 0.
    pub fn start_trace(&mut self, records: usize) -> Result<(), Error> {
        self.trace = match records {
            0 => None,
            1..=MAX_TRACE => {
                let records = self.budget.storage.table(records).ok_or(Error::OutOfMemory)?;
                Some(Trace { records, read: 0, written: 0, dropped: 0 })
            }
            _ => return Err(Error::Invalid),
        };
        Ok(())
    }

    /// Takes the oldest record of the trace.
    pub fn poll_trace(&mut self) -> Option<Record> {
        let trace = self.trace.as_mut()?;
        if let Some(record) = trace.place(trace.read)?.take() {
            trace.read = trace.read.wrapping_add(1);
            return Some(record);
        }
        let value = core::mem::take(&mut trace.dropped);
        (value > 0).then_some(Record { time: self.now, flow: 0, step: Step::Dropped, value })
    }

    /// Notes that a flow has opened in a tunnel.
    pub(crate) fn trace_open(&mut self, index: u32, tunnel: u32) -> Option<()> {
        self.trace.as_ref()?;
        let class = self.tables.tunnel(tunnel)?.up?.class;
        let number = (0..).zip(self.control.classes()).find(|(_, known)| known.name == class.name);
        self.trace(index, Step::Open, number.map_or(u64::MAX, |(number, _)| number));
        if matches!(class.schedule, Schedule::Steady(_)) {
            self.trace(index, Step::Tunnel, tunnel.into());
        }
        Some(())
    }

    pub(crate) fn trace(&mut self, index: u32, step: Step, value: u64) {
        if let Some(trace) = &mut self.trace
            && let Some(flow) = self.flows.get(index as usize)
            && (value > 0 || !matches!(step, Step::Arrival | Step::Write))
        {
            trace.push(Record { time: self.now, flow: flow.ordinal, step, value });
        }
    }
}
