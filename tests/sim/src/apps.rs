//! Scripted applications. Each side checks every byte that it reads, and acts only when the guest says that a
//! flow is ready, so that a lost wake-up shows as a hang.

use std::collections::BTreeMap;

use pacer_abi::{Name, Nanos};
use pacer_core::{DialId, Error, FlowId};

use crate::SimGuest;

/// A flow's first bytes are its place in the script, so that the server can follow it.
const LABEL: u64 = 4;
/// What it takes a client to copy one byte of a response.
pub const COPY_TIME: Nanos = 2;

/// When a client opens a flow.
#[derive(Clone, Copy, Debug)]
pub enum Start {
    /// At this time.
    At(Nanos),
    /// As soon as the flow before it has its last answer.
    AfterPrevious,
}

/// One request and its response.
#[derive(Clone, Copy, Debug, Default)]
pub struct Round {
    /// The request's size. The first has at least four bytes.
    pub request: u64,
    /// How long the server takes.
    pub think: Nanos,
    /// The response's size.
    pub response: u64,
    /// The class that the server names, and how long after the request.
    pub indicator: Option<(Name, Nanos)>,
}

/// A reader that takes this many bytes, then rests for this long.
#[derive(Clone, Copy, Debug)]
pub struct Reading(pub usize, pub Nanos);

/// What happens on one flow. The client sends each request as soon as it has the answer before.
#[derive(Clone, Debug)]
pub struct Flow {
    /// Which client opens it.
    pub client: usize,
    /// When.
    pub start: Start,
    /// What is said.
    pub rounds: Vec<Round>,
    /// The size of each write.
    pub chunk: usize,
    /// How both sides read, if not at once.
    pub reading: Option<Reading>,
    /// How long after its last response the server closes, and how many more bytes it writes just before.
    /// With `None` it closes when the client has.
    pub server_close: Option<(Nanos, u64)>,
    /// Whether the client closes right after its last request, and not after the answer.
    pub half_close: bool,
}

impl Flow {
    /// One request and one response, from the first client.
    pub fn new(start: Nanos, request: u64, response: u64) -> Self {
        Self {
            client: 0,
            start: Start::At(start),
            rounds: vec![Round { request, response, ..Round::default() }],
            chunk: 1 << 16,
            reading: None,
            server_close: None,
            half_close: false,
        }
    }

    fn requests(&self, rounds: usize) -> u64 {
        self.rounds.iter().take(rounds).map(|round| round.request).sum()
    }

    fn responses(&self, rounds: usize) -> u64 {
        self.rounds.iter().take(rounds).map(|round| round.response).sum()
    }

    fn tail(&self) -> u64 {
        self.server_close.map_or(0, |(_, bytes)| bytes)
    }
}

/// How a flow ended at its client.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Outcome {
    /// The bytes that it has read.
    pub read: u64,
    /// When it had the last answer.
    pub answered: Option<Nanos>,
    /// `Ok` after every byte and a clean end; `None` until then, or for ever if it hangs.
    pub result: Option<Result<(), Error>>,
}

/// The byte at an offset of a flow's stream.
fn byte(flow: usize, upward: bool, offset: u64) -> u8 {
    if upward && offset < LABEL {
        return (flow as u64 >> (8 * offset)).to_le_bytes()[0];
    }
    (offset + ((flow as u64) << 40) + u64::from(upward)).wrapping_mul(0x9e37_79b9_7f4a_7c15).to_le_bytes()[7]
}

/// One side of one flow.
#[derive(Debug, Default)]
struct Side {
    /// Its place in the script. A server learns it from the label.
    index: usize,
    read: u64,
    written: u64,
    /// The rounds whose output has been allowed.
    rounds: usize,
    /// When the server had the current request, or wrote its last response.
    since: Option<Nanos>,
    indicated: bool,
    next_read: Nanos,
    /// When a client has copied all that it has read, and can act on it.
    copied: Nanos,
    ended: bool,
    lenient: bool,
    wake: Option<Nanos>,
}

impl Side {
    fn wait_until(&mut self, time: Nanos, now: Nanos) -> bool {
        if now < time {
            self.wake = Some(self.wake.map_or(time, |wake| wake.min(time)));
        }
        now < time
    }

    fn read(
        &mut self,
        guest: &mut SimGuest,
        id: FlowId,
        script: &[Flow],
        upward: bool,
        now: Nanos,
    ) -> Result<(), Error> {
        let mut buffer = [0; 1 << 14];
        while !self.ended && !self.wait_until(self.next_read, now) {
            let labelled = !upward || self.read >= LABEL;
            let reading = script[self.index].reading.filter(|_| labelled);
            let most =
                if labelled { reading.map_or(usize::MAX, |reading| reading.0) } else { 1 }.min(buffer.len());
            let len = match guest.read(id, &mut buffer[..most]) {
                Err(Error::WouldBlock) => break,
                other => other?,
            };
            for &got in &buffer[..len] {
                if !labelled {
                    self.index = (self.index | usize::from(got) << (8 * self.read)).min(script.len() - 1);
                }
                let right = got == byte(self.index, upward, self.read);
                assert!(right || self.lenient, "flow {} has a wrong byte at {}", self.index, self.read);
                self.read += 1;
            }
            self.next_read = now + reading.map_or(0, |reading| reading.1);
            self.ended = len == 0;
        }
        let flow = &script[self.index];
        let whole = if upward { flow.requests(usize::MAX) } else { flow.responses(usize::MAX) + flow.tail() };
        assert!(
            !self.ended || self.read == whole || self.lenient,
            "flow {} ended cleanly at {} of {whole}",
            self.index,
            self.read
        );
        Ok(())
    }

    /// Writes up to `end`, and returns whether it got there.
    fn write(
        &mut self,
        guest: &mut SimGuest,
        id: FlowId,
        flow: &Flow,
        upward: bool,
        end: u64,
        now: Nanos,
    ) -> Result<bool, Error> {
        while self.written < end && guest.readiness(id).writable {
            let bytes: Vec<u8> =
                (self.written..end).take(flow.chunk).map(|at| byte(self.index, upward, at)).collect();
            match guest.write(id, &bytes, now) {
                Err(Error::WouldBlock) => break,
                other => self.written += other? as u64,
            }
            guest.poll(now);
        }
        Ok(self.written >= end)
    }

    /// Returns whether the flow is over.
    fn run_client(
        &mut self,
        guest: &mut SimGuest,
        id: FlowId,
        script: &[Flow],
        now: Nanos,
    ) -> Result<bool, Error> {
        let flow = &script[self.index];
        let before = self.read;
        self.read(guest, id, script, false, now)?;
        if self.read > before {
            self.copied = self.copied.max(now) + (self.read - before) * COPY_TIME;
        }
        if self.wait_until(self.copied, now) {
            return Ok(false);
        }
        while self.rounds < flow.rounds.len() && self.read >= flow.responses(self.rounds) {
            self.rounds += 1;
        }
        let asked = self.write(guest, id, flow, true, flow.requests(self.rounds), now)?
            && self.rounds == flow.rounds.len();
        if asked && (flow.half_close || self.read >= flow.responses(usize::MAX)) {
            guest.shutdown(id)?;
        }
        match guest.delivered(id) {
            Err(Error::WouldBlock) => Ok(false),
            delivered => delivered.map(|()| asked && self.ended),
        }
    }

    /// Returns whether the flow is over.
    fn run_server(
        &mut self,
        guest: &mut SimGuest,
        id: FlowId,
        script: &[Flow],
        now: Nanos,
    ) -> Result<bool, Error> {
        self.read(guest, id, script, true, now)?;
        let flow = &script[self.index];
        while let Some(round) =
            flow.rounds.get(self.rounds).filter(|_| self.read >= flow.requests(self.rounds + 1).max(LABEL))
        {
            let since = *self.since.get_or_insert(now);
            if let Some((class, after)) = round.indicator.filter(|_| !self.indicated) {
                if self.wait_until(since + after, now) {
                    break;
                }
                self.indicated = true;
                assert!(matches!(guest.indicate(id, class), Ok(()) | Err(Error::LateIndicator)));
            }
            if self.wait_until(since + round.think, now) {
                break;
            }
            (self.rounds, self.since, self.indicated) = (self.rounds + 1, None, false);
        }
        let responses = flow.responses(self.rounds);
        if !self.write(guest, id, flow, false, responses, now)? || self.rounds < flow.rounds.len() {
            return Ok(false);
        }
        let since = *self.since.get_or_insert(now);
        let closing = flow.server_close.map_or(self.ended, |(after, _)| !self.wait_until(since + after, now));
        let closed = closing && self.write(guest, id, flow, false, responses + flow.tail(), now)?;
        if closed {
            guest.shutdown(id)?;
        }
        Ok(closed && self.ended)
    }
}

/// The applications of one node.
#[derive(Debug, Default)]
pub(crate) struct Apps {
    /// A client's tunnel, and its place among the clients.
    client: Option<(DialId, usize)>,
    sides: BTreeMap<FlowId, Side>,
    /// The flows of the script that have been opened.
    opened: Vec<bool>,
    pub(crate) stopped: bool,
    pub(crate) lenient: bool,
}

impl Apps {
    pub(crate) fn client(dial: DialId, place: usize) -> Self {
        Self { client: Some((dial, place)), ..Self::default() }
    }

    pub(crate) fn dial(&self) -> Option<DialId> {
        self.client.map(|(dial, _)| dial)
    }

    /// Does all that can be done now. Returns whether it did anything, and when to run again.
    pub(crate) fn run(
        &mut self,
        guest: &mut SimGuest,
        script: &[Flow],
        outcomes: &mut [Outcome],
        now: Nanos,
    ) -> (bool, Nanos) {
        if self.stopped {
            return (false, Nanos::MAX);
        }
        let mut due: Vec<FlowId> = std::iter::from_fn(|| guest.poll_ready()).collect();
        due.extend(
            self.sides.iter().filter(|(_, side)| side.wake.is_some_and(|wake| wake <= now)).map(|(id, _)| id),
        );
        while let Some(id) = guest.accept() {
            self.sides.insert(id, Side::default());
            due.push(id);
        }
        let next_start = self.open(guest, script, outcomes, now, &mut due);
        for &id in &due {
            let Some(side) = self.sides.get_mut(&id) else { continue };
            (side.wake, side.lenient) = (None, self.lenient);
            let over = match self.client {
                Some(_) => side.run_client(guest, id, script, now),
                None => side.run_server(guest, id, script, now),
            };
            if self.client.is_some() {
                let outcome = &mut outcomes[side.index];
                outcome.read = side.read;
                if side.read >= script[side.index].responses(usize::MAX) && now >= side.copied {
                    outcome.answered.get_or_insert(now);
                }
                outcome.result = (over != Ok(false)).then(|| over.map(drop));
            }
            if over != Ok(false) {
                if over.is_err() {
                    guest.abort(id);
                }
                guest.close(id);
                self.sides.remove(&id);
            }
        }
        (!due.is_empty(), self.sides.values().filter_map(|side| side.wake).fold(next_start, Nanos::min))
    }

    /// Opens the flows whose time has come, and returns when the next one's will.
    fn open(
        &mut self,
        guest: &mut SimGuest,
        script: &[Flow],
        outcomes: &mut [Outcome],
        now: Nanos,
        due: &mut Vec<FlowId>,
    ) -> Nanos {
        let Some((dial, client)) = self.client else { return Nanos::MAX };
        self.opened.resize(script.len(), false);
        let mut next = Nanos::MAX;
        for (index, flow) in script.iter().enumerate() {
            if flow.client != client || self.opened[index] {
                continue;
            }
            let start = match flow.start {
                Start::At(time) => time,
                Start::AfterPrevious if outcomes[index - 1].result.is_some() => now,
                Start::AfterPrevious => outcomes[index - 1].answered.unwrap_or(Nanos::MAX),
            };
            if start > now {
                next = next.min(start);
                continue;
            }
            self.opened[index] = true;
            match guest.connect(dial, now) {
                Ok(id) => {
                    self.sides.insert(id, Side { index, ..Side::default() });
                    due.push(id);
                }
                Err(error) => outcomes[index].result = Some(Err(error)),
            }
        }
        next
    }
}
