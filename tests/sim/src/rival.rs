//! A TCP download that never ends, for Pacer to share a bottleneck with.

use std::collections::VecDeque;

use pacer_abi::{Nanos, SECONDS};

/// The bytes of a segment.
pub(crate) const SEGMENT: usize = 1448;
/// RFC 9438, section 4.1.
const CUBIC_BETA: f64 = 0.7;
const CUBIC_C: f64 = 0.4;

/// A TCP flow's congestion control.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tcp {
    /// RFC 5681.
    Reno,
    /// RFC 9438.
    Cubic,
}

/// The sender, with selective acknowledgements and no timeouts. Windows are in segments.
pub(crate) struct Rival {
    /// For each segment in flight, when its fate will be known, and whether it arrives.
    in_flight: VecDeque<(Nanos, bool)>,
    window: f64,
    /// Segments in flight that left before the last reduction.
    recovering: usize,
    /// When that was, and the window before it.
    reduction: Option<(Nanos, f64)>,
    /// The window that Reno would have, which Cubic never falls below.
    friendly: f64,
    pub(crate) delivered: u64,
}

impl Rival {
    pub(crate) fn new() -> Self {
        Self {
            in_flight: VecDeque::new(),
            window: 10.0,
            recovering: 0,
            reduction: None,
            friendly: 0.0,
            delivered: 0,
        }
    }

    /// Runs up to `end`. `send` offers a segment at a time, and says when its fate will be known, and what it is.
    pub(crate) fn run(&mut self, tcp: Tcp, end: Nanos, mut send: impl FnMut(Nanos) -> (Nanos, bool)) {
        loop {
            let now = match self.in_flight.front() {
                None => end,
                Some(&(known, _)) if known > end => return,
                Some(&(known, arrived)) => {
                    self.in_flight.pop_front();
                    self.learn(tcp, known, arrived);
                    known
                }
            };
            while self.in_flight.len() as f64 + 1.0 <= self.window {
                let (known, arrives) = send(now);
                let after = self.in_flight.back().map_or(0, |&(known, _)| known);
                self.in_flight.push_back((known.max(after), arrives));
            }
        }
    }

    fn learn(&mut self, tcp: Tcp, now: Nanos, arrived: bool) {
        self.delivered += if arrived { SEGMENT as u64 } else { 0 };
        if self.recovering > 0 {
            self.recovering -= 1;
            return;
        }
        match (arrived, self.reduction, tcp) {
            (false, ..) => {
                (self.reduction, self.recovering) = (Some((now, self.window)), self.in_flight.len());
                self.window = (self.window * if tcp == Tcp::Cubic { CUBIC_BETA } else { 0.5 }).max(2.0);
                self.friendly = self.window;
            }
            (true, None, _) => self.window += 1.0,
            (true, Some(_), Tcp::Reno) => self.window += 1.0 / self.window,
            (true, Some((then, peak)), Tcp::Cubic) => {
                let past_peak =
                    (now - then) as f64 / SECONDS as f64 - (peak * (1.0 - CUBIC_BETA) / CUBIC_C).cbrt();
                let target = (peak + CUBIC_C * past_peak.powi(3)).clamp(self.window, 1.5 * self.window);
                self.friendly += 3.0 * (1.0 - CUBIC_BETA) / (1.0 + CUBIC_BETA) / self.window;
                self.window = (self.window + (target - self.window) / self.window).max(self.friendly);
            }
        }
    }
}
