//! Cutting a log into exchanges.

use std::collections::BTreeMap;
use std::io::BufRead;

use anyhow::Result;
use pacer_abi::{Class, Exchange, MILLIS, Nanos, SECONDS, Schedule};
use pacer_core::{Record, Step};

use crate::log::{self, Header};
use crate::{Server, Traffic};

/// The most bytes that may follow a response without a slot, if a close comes with them: a TLS alert.
const TAIL: u64 = 96;
/// How soon that close must come.
const TAIL_GRACE: Nanos = 100 * MILLIS;
/// A response on an open flow is whole once it has been quiet for this long after its schedule.
const QUIET: Nanos = 5 * SECONDS;
/// Later times count as this one, which keeps sums far from overflow.
pub(crate) const LATEST: Nanos = 24 * 3600 * SECONDS;

/// One request and its response. Times run from the slot that carried the end of the request.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Sample {
    /// The number of the client's class.
    pub client: usize,
    /// The number of the class that was indicated, or else the client's.
    pub class: usize,
    /// The request's bytes.
    pub request: u64,
    /// When the class was indicated.
    pub indicator: Option<Nanos>,
    /// When the application wrote, and how many bytes.
    pub writes: Vec<(Nanos, u64)>,
    /// Bytes that came with the close, and need room but no slot.
    pub tail: u64,
    /// Whether an overrun cut it short, so that its true size and length are unknown.
    pub censored: bool,
}

impl Sample {
    /// The response's bytes.
    pub fn response(&self) -> u64 {
        self.writes.iter().map(|(_, bytes)| bytes).sum::<u64>() + self.tail
    }
}

/// What a log holds.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Recording {
    /// The server.
    pub header: Header,
    /// The exchanges.
    pub samples: Vec<Sample>,
    /// Records that the server dropped.
    pub dropped_records: u64,
    /// Exchanges left out because dropped records or an end of the log may hide a part of them.
    pub incomplete: u64,
    /// The flows in steady classes, which have no exchanges.
    pub steady: Traffic,
}

impl Recording {
    /// Reads a log.
    pub fn read(input: impl BufRead) -> Result<Self> {
        Ok(Self::read_with_server(input, |_| {})?.0)
    }

    /// Reads a log, with all that it says of its server. It also gives `show` each record.
    pub fn read_with_server(input: impl BufRead, mut show: impl FnMut(&Record)) -> Result<(Self, Server)> {
        let mut splitter = Splitter::default();
        let server = log::read_with_server(input, |server, record| {
            show(&record);
            splitter.take(server, record);
        })?;
        splitter.interrupt(&server.header);
        Ok((Self { header: server.header.clone(), ..splitter.recording }, server))
    }
}

/// The schedule of the class with this number, unless it is steady.
pub(crate) fn exchange(classes: &[Class], number: usize) -> Option<Exchange> {
    match classes.get(number)?.schedule {
        Schedule::Exchange(exchange) => Some(exchange),
        Schedule::Steady(_) => None,
    }
}

#[derive(Default)]
struct Splitter {
    recording: Recording,
    /// Closed flows stay, because an anchor or an overrun can follow a close.
    flows: BTreeMap<u64, Flow>,
    now: Nanos,
}

/// A flow's latest exchange, with times on the guest's clock.
struct Flow {
    sample: Sample,
    anchor: Option<Nanos>,
    /// The request's bytes in this exchange alone.
    arrived: u64,
    /// The bytes in one of its cells.
    capacity: u64,
    closed: bool,
}

impl Splitter {
    fn take(&mut self, server: &Server, record: Record) {
        let header = &server.header;
        let class = usize::try_from(record.value).unwrap_or(usize::MAX);
        self.recording.steady.take(header, record);
        match record.step {
            Step::Dropped => {
                self.recording.dropped_records = self.recording.dropped_records.saturating_add(record.value);
                self.interrupt(header);
            }
            Step::Open if exchange(&header.classes, class).is_some() => {
                self.flows.insert(record.flow, Flow::new(class, server.capacity(class)));
            }
            step => match self.flows.get_mut(&record.flow) {
                Some(flow) => self.recording.samples.extend(flow.take(header, record)),
                None => self.recording.incomplete += u64::from(step == Step::Anchor),
            },
        }
        self.now = record.time;
    }

    /// Forgets every flow, since what follows is unknown, and keeps the exchanges that were over.
    fn interrupt(&mut self, header: &Header) {
        for flow in std::mem::take(&mut self.flows).into_values() {
            if flow.is_over(header, self.now) {
                self.recording.samples.extend(flow.finish(header));
            } else if flow.anchor.is_some() || !flow.sample.writes.is_empty() {
                self.recording.incomplete += 1;
            }
        }
    }
}

impl Flow {
    fn new(client: usize, capacity: u64) -> Self {
        let sample = Sample { client, class: client, ..Sample::default() };
        Self { sample, anchor: None, arrived: 0, capacity, closed: false }
    }

    /// Takes in a record, and returns the exchange before it if it begins another.
    fn take(&mut self, header: &Header, Record { time, step, value, .. }: Record) -> Option<Sample> {
        let own = exchange(&header.classes, self.sample.client)?;
        let mut finished = None;
        // A quick application writes before the anchor, so it is the request that begins an exchange.
        if matches!(step, Step::Arrival | Step::Anchor) && self.anchor.is_some() {
            let was_full = self.arrived >= u64::from(own.request_cells) * self.capacity;
            if was_full && self.sample.writes.is_empty() {
                (self.anchor, self.arrived) = (None, 0);
            } else {
                finished =
                    std::mem::replace(self, Self::new(self.sample.client, self.capacity)).finish(header);
            }
        }
        let sample = &mut self.sample;
        match step {
            Step::Arrival => (self.arrived, sample.request) = (self.arrived + value, sample.request + value),
            Step::Anchor => self.anchor = Some(time),
            Step::Write => sample.writes.push((time, value)),
            Step::Indicator => {
                let class = usize::try_from(value).unwrap_or(usize::MAX);
                if exchange(&header.classes, class).is_some_and(|named| own.may_name(&named)) {
                    (sample.class, sample.indicator) = (class, Some(time));
                }
            }
            Step::Close => {
                self.closed = true;
                if let [_, .., (written, bytes @ ..=TAIL)] = sample.writes[..]
                    && time.saturating_sub(written) < TAIL_GRACE
                {
                    sample.writes.pop();
                    sample.tail = bytes;
                }
            }
            Step::Overrun => sample.censored = true,
            Step::Open | Step::Dropped | Step::Tunnel => {}
        }
        finished
    }

    fn is_over(&self, header: &Header, now: Nanos) -> bool {
        let (Some(anchor), Some(class)) = (self.anchor, exchange(&header.classes, self.sample.class)) else {
            return self.sample.censored;
        };
        let end = anchor.saturating_add(class.delay + class.spacing * u64::from(class.cells));
        let last = self.sample.writes.last().map_or(end, |&(time, _)| time.max(end));
        self.sample.censored || self.closed || now.saturating_sub(last) >= QUIET
    }

    fn finish(self, header: &Header) -> Option<Sample> {
        let (own, mut sample) = (exchange(&header.classes, self.sample.client)?, self.sample);
        let Some(anchor) = self.anchor else {
            return sample.censored.then_some(Sample { indicator: None, ..sample });
        };
        let spare = u64::from(own.request_cells).saturating_sub(self.arrived.div_ceil(self.capacity).max(1));
        let origin = anchor.saturating_sub(spare * own.request_spacing);
        for time in sample.writes.iter_mut().map(|(time, _)| time).chain(&mut sample.indicator) {
            *time = time.saturating_sub(origin).min(LATEST);
        }
        Some(sample)
    }
}
