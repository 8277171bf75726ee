//! Decides when one flow's bytes, indicators and ending may go to the client. There is no I/O here.
//!
//! A *framed* request is one that the protocol knows to be complete and to need a response. These are timed one
//! after another, and each response is released whole. All other output is *unframed*: it is released one prediction
//! after the client's last input. If it were timed from earlier input, a client could send more bytes to choose when
//! it sees the back end's progress.

use std::collections::VecDeque;
use std::time::Duration;
use std::{io, mem};

use pacer_abi::{Name, Nanos};
use pacer_timing::mitigation::{Ticket, Verdict};
use tokio::time::Instant;

use super::predictor::{Hold, MAX_BUFFERED};

pub(crate) struct HoldQueue<'a> {
    hold: &'a Hold,
    /// The request type of unframed output.
    unframed_type: usize,
    /// The types of the framed requests that await their turn or their response.
    requests: VecDeque<usize>,
    /// Responses that were released before their requests were complete.
    early_responses: usize,
    /// The client has sent bytes beyond its framed requests, and nothing has answered them.
    has_unframed_request: bool,
    held: VecDeque<u8>,
    /// The stream offset of the first byte held.
    released: u64,
    /// The stream offset at which each complete response ends, and its indicator.
    responses: VecDeque<(u64, Option<Name>)>,
    /// The indicator of the response that the back end is still writing.
    class: Option<Name>,
    /// The back end's close or failure, until it is released.
    ending: Option<io::Result<()>>,
    has_ended: bool,
    wait: Option<Wait>,
}

/// The wait for the next release.
struct Wait {
    ticket: Ticket,
    since: Nanos,
    /// Predicted times that passed with no output. They are charged as mispredictions if output follows.
    uncharged: u64,
    /// Output was released at the ticket's time, so the ticket must move to a later step.
    is_step_used: bool,
}

/// What to pass on to the client.
pub(super) struct Release {
    pub(super) class: Option<Name>,
    pub(super) bytes: VecDeque<u8>,
    pub(super) ending: Option<io::Result<()>>,
}

impl<'a> HoldQueue<'a> {
    pub(crate) fn new(hold: &'a Hold, unframed_type: usize) -> Self {
        Self {
            hold,
            unframed_type,
            requests: VecDeque::new(),
            early_responses: 0,
            has_unframed_request: false,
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
    pub(super) fn on_client_input(&mut self) {
        if self.requests.is_empty()
            && let Some(wait) = self.wait.take()
            && self.has_output()
        {
            self.hold.state().mitigator.charge(wait.uncharged);
        }
    }

    /// Says whether the client's latest bytes go beyond its framed requests.
    pub(crate) fn set_unframed_request(&mut self, has_unframed_request: bool) {
        self.has_unframed_request = has_unframed_request;
    }

    /// A request is complete. `path` and `class` choose its type, so they must not depend on a secret.
    pub(crate) fn push_request(&mut self, path: &[u8], class: Option<Name>) {
        match self.early_responses.checked_sub(1) {
            Some(early) => self.early_responses = early,
            None => self.requests.push_back(self.hold.request_type(path, class)),
        }
    }

    pub(crate) fn push(&mut self, bytes: &[u8]) {
        self.held.extend(bytes);
    }

    /// Sets the indicator of the response that the back end is writing.
    pub(crate) fn set_class(&mut self, class: Option<Name>) {
        self.class = class.or(self.class);
    }

    /// A response will be complete once `more` further bytes have been pushed.
    pub(crate) fn end_response(&mut self, more: usize) {
        self.responses.push_back((self.released + (self.held.len() + more) as u64, self.class.take()));
    }

    /// The back end has closed or failed. Only the first ending counts.
    pub(super) fn end(&mut self, ending: io::Result<()>) {
        if !mem::replace(&mut self.has_ended, true) {
            self.ending = Some(ending);
        }
    }

    /// The client has sent something invalid. It gets none of what is held: it chose the moment, and would learn how far the
    /// back end had got by then.
    pub(crate) fn abort(&mut self, error: io::Error) {
        self.held.clear();
        self.responses.clear();
        (self.class, self.ending, self.has_ended) = (None, Some(Err(error)), true);
    }

    pub(super) fn has_room(&self) -> bool {
        !self.has_ended && self.held.len() < MAX_BUFFERED
    }

    /// When to call [`poll_release`](Self::poll_release). Call this only once the last release has been
    /// written: it starts the wait, so a slow reader can neither choose when that ends nor make the back end miss it.
    pub(super) fn deadline(&mut self) -> Instant {
        let (now, request_type) = (self.hold.now(), *self.requests.front().unwrap_or(&self.unframed_type));
        let mitigator = &mut self.hold.state().mitigator;
        let start = || Wait {
            ticket: mitigator.start(request_type, now),
            since: now,
            uncharged: 0,
            is_step_used: false,
        };
        let wait = self.wait.get_or_insert_with(start);
        while wait.is_step_used {
            mitigator.defer(&mut wait.ticket);
            wait.uncharged += 1;
            wait.is_step_used = mitigator.due(&wait.ticket) <= now;
        }
        self.hold.origin + Duration::from_nanos(mitigator.due(&wait.ticket))
    }

    pub(super) fn poll_release(&mut self) -> Option<Release> {
        let (now, has_output) = (self.hold.now(), self.has_output());
        let is_full = self.held.len() >= MAX_BUFFERED;
        let complete_len =
            self.responses.front().and_then(|(end, _)| usize::try_from(end - self.released).ok());
        let complete_len = complete_len.filter(|&length| length <= MAX_BUFFERED);
        let (wait, state) = (self.wait.as_mut()?, &mut *self.hold.state());
        let due = state.mitigator.due(&wait.ticket);
        if now < due {
            return None;
        }

        let mut length = self.held.len().min(MAX_BUFFERED);
        let mut is_last = true;
        if self.requests.is_empty() {
            if !has_output {
                state.mitigator.defer(&mut wait.ticket);
                // A client that has sent a request learns that the response is late, even if it then leaves.
                if self.has_unframed_request {
                    state.mitigator.charge(1)
                } else {
                    wait.uncharged += 1
                }
                return None;
            }
            let uncharged = mem::take(&mut wait.uncharged);
            state.mitigator.charge(uncharged);
            state.splits += u64::from(uncharged > 0 && length > 0);
            // The close of an idle connection, even with final bytes, says nothing of how long responses take.
            if length > 0 && (self.has_unframed_request || !self.has_ended) {
                state.mitigator.learn(&wait.ticket);
            }
            self.has_unframed_request = false;
        } else {
            let is_ready = complete_len.is_some() || is_full || self.has_ended;
            // An endless response must not wait for ever.
            if !is_ready && length > 0 && due - wait.since >= self.hold.limit {
                state.mitigator.charge(1);
                state.splits += 1;
            } else if state.mitigator.end(&mut wait.ticket, now, is_ready) != Verdict::Release {
                return None;
            }
            if let Some(complete_len) = complete_len
                && (self.requests.len() > 1 || self.has_unframed_request)
            {
                // The bytes after this response belong to a later request.
                (length, is_last) = (complete_len, false);
            }
        }
        wait.is_step_used = true;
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
            self.early_responses += usize::from(self.requests.pop_front().is_none());
        }
        if boundary < self.released {
            let next = self.responses.front_mut().map_or(&mut self.class, |(_, named)| named);
            class = next.take().or(class);
        }
        if self.held.is_empty() {
            self.held = VecDeque::new();
        }
        let is_last = is_last && self.held.is_empty() && length < MAX_BUFFERED;
        Release { class, bytes, ending: self.ending.take_if(|_| is_last) }
    }
}
