//! Decides when one flow's bytes, indicators and ending may go to the client. There is no I/O here.
//!
//! A *framed* request is known to be whole and to be owed a response. Such requests take turns, and each
//! response leaves whole. Any other output is *loose*: it leaves one prediction after the client last sent
//! anything. Were it timed from an earlier byte, a client could send bytes to look whenever it liked.

use std::collections::VecDeque;
use std::time::Duration;
use std::{io, mem};

use pacer_abi::{Name, Nanos};
use pacer_timing::mitigation::{Ticket, Verdict};
use tokio::time::Instant;

use super::{BUFFER, Hold};

pub(crate) struct Gate<'a> {
    hold: &'a Hold,
    /// The request type of loose output.
    kind: usize,
    /// The types of the framed requests that await their turn or their response.
    requests: VecDeque<usize>,
    /// Responses that left before their requests were whole.
    early: usize,
    /// The client has sent bytes beyond its framed requests, and nothing has answered them.
    is_asking: bool,
    held: VecDeque<u8>,
    /// The place in the stream of the first byte held.
    released: u64,
    /// Where each whole response ends in the stream, and its indicator.
    responses: VecDeque<(u64, Option<Name>)>,
    /// The indicator of the response that is still coming.
    class: Option<Name>,
    ending: Option<io::Result<()>>,
    has_ended: bool,
    wait: Option<Wait>,
}

struct Wait {
    ticket: Ticket,
    since: Nanos,
    /// Steps that have gone by, which are mispredictions if output follows.
    unpaid: u64,
    /// Something left at the ticket's step, so it must move on.
    is_spent: bool,
}

/// What is due.
pub(super) struct Release {
    pub(super) class: Option<Name>,
    pub(super) bytes: VecDeque<u8>,
    pub(super) ending: Option<io::Result<()>>,
}

impl<'a> Gate<'a> {
    pub(super) fn new(hold: &'a Hold, kind: usize) -> Self {
        Self {
            hold,
            kind,
            requests: VecDeque::new(),
            early: 0,
            is_asking: false,
            held: VecDeque::new(),
            released: 0,
            responses: VecDeque::new(),
            class: None,
            ending: None,
            has_ended: false,
            wait: None,
        }
    }

    /// The client has sent something: bytes, or its end of stream.
    pub(super) fn hear(&mut self) {
        if self.requests.is_empty()
            && let Some(wait) = self.wait.take()
            && self.has_output()
        {
            self.hold.state().mitigator.charge(wait.unpaid);
        }
    }

    /// Says whether the client's latest bytes go beyond its framed requests.
    pub(crate) fn set_asking(&mut self, is_asking: bool) {
        self.is_asking = is_asking;
    }

    /// A request is whole. Its type may depend on nothing secret.
    pub(crate) fn expect(&mut self, path: &[u8], class: Option<Name>) {
        match self.early.checked_sub(1) {
            Some(early) => self.early = early,
            None => self.requests.push_back(self.hold.kind(path, class)),
        }
    }

    pub(crate) fn push(&mut self, bytes: &[u8]) {
        self.held.extend(bytes);
    }

    /// Names the class of the response that is coming.
    pub(crate) fn name(&mut self, class: Option<Name>) {
        self.class = class.or(self.class);
    }

    /// A response will be whole once so many `more` bytes have been pushed.
    pub(crate) fn complete(&mut self, more: usize) {
        self.responses.push_back((self.released + (self.held.len() + more) as u64, self.class.take()));
    }

    /// The back end has closed or failed. Only the first ending counts.
    pub(super) fn end(&mut self, ending: io::Result<()>) {
        if !mem::replace(&mut self.has_ended, true) {
            self.ending = Some(ending);
        }
    }

    pub(super) fn wants_more(&self) -> bool {
        !self.has_ended && self.held.len() < BUFFER
    }

    /// When to call [`tick`](Self::tick). Ask only once the last release has been written: a wait starts here,
    /// so that a slow reader can neither choose when it ends nor make the back end miss it.
    pub(super) fn deadline(&mut self) -> Instant {
        let (now, kind) = (self.hold.now(), *self.requests.front().unwrap_or(&self.kind));
        let mitigator = &mut self.hold.state().mitigator;
        let start = || Wait { ticket: mitigator.start(kind, now), since: now, unpaid: 0, is_spent: false };
        let wait = self.wait.get_or_insert_with(start);
        while wait.is_spent {
            mitigator.defer(&mut wait.ticket);
            wait.unpaid += 1;
            wait.is_spent = mitigator.due(&wait.ticket) <= now;
        }
        self.hold.origin + Duration::from_nanos(mitigator.due(&wait.ticket))
    }

    pub(super) fn tick(&mut self) -> Option<Release> {
        let (now, has_output) = (self.hold.now(), self.has_output());
        let is_full = self.held.len() >= BUFFER;
        let whole = self.responses.front().and_then(|(end, _)| usize::try_from(end - self.released).ok());
        let whole = whole.filter(|&length| length <= BUFFER);
        let (wait, state) = (self.wait.as_mut()?, &mut *self.hold.state());
        let due = state.mitigator.due(&wait.ticket);
        if now < due {
            return None;
        }

        let mut length = self.held.len().min(BUFFER);
        let mut is_last = true;
        if self.requests.is_empty() {
            if !has_output {
                state.mitigator.defer(&mut wait.ticket);
                // A client that has asked learns from the silence, whether or not it stays for the answer.
                if self.is_asking {
                    state.mitigator.charge(1)
                } else {
                    wait.unpaid += 1
                }
                return None;
            }
            let unpaid = mem::take(&mut wait.unpaid);
            state.mitigator.charge(unpaid);
            state.splits += u64::from(unpaid > 0 && length > 0);
            // The close of an idle connection, with or without last words, says nothing of how long answers take.
            if length > 0 && (self.is_asking || !self.has_ended) {
                state.mitigator.learn(&wait.ticket);
            }
            self.is_asking = false;
        } else {
            let is_ready = whole.is_some() || is_full || self.has_ended;
            // An endless response must not wait for ever.
            if !is_ready && length > 0 && due - wait.since >= self.hold.limit {
                state.mitigator.charge(1);
                state.splits += 1;
            } else if state.mitigator.end(&mut wait.ticket, now, is_ready) != Verdict::Release {
                return None;
            }
            if let Some(whole) = whole
                && (self.requests.len() > 1 || self.is_asking)
            {
                // What follows is the work of a later request.
                (length, is_last) = (whole, false);
            }
        }
        wait.is_spent = true;
        let release = self.release(length, is_last);
        if is_full || !is_last || !self.requests.is_empty() {
            self.wait = None;
        }
        Some(release)
    }

    fn has_output(&self) -> bool {
        !self.held.is_empty() || self.ending.is_some()
    }

    fn release(&mut self, length: usize, is_last: bool) -> Release {
        let (bytes, mut class, mut boundary) = (self.held.drain(..length).collect(), None, self.released);
        self.released += length as u64;
        while let Some((end, named)) = self.responses.pop_front_if(|(end, _)| *end <= self.released) {
            (boundary, class) = (end, named.or(class));
            self.early += usize::from(self.requests.pop_front().is_none());
        }
        if boundary < self.released {
            let next = self.responses.front_mut().map_or(&mut self.class, |(_, named)| named);
            class = next.take().or(class);
        }
        if self.held.is_empty() {
            self.held = VecDeque::new();
        }
        let is_last = is_last && self.held.is_empty() && length < BUFFER;
        Release { class, bytes, ending: self.ending.take_if(|_| is_last) }
    }
}
