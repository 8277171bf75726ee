//! Fitting the pace of the server's queue.
//!
//! By the utilisation law, a response costs the time for which the server had any response in progress, divided by their
//! number. That says little unless responses overlapped, since a back end that only waits would look like one that works.

use std::collections::BTreeMap;

use pacer_abi::{MICROS, Nanos, Policy};
use pacer_core::{Record, Step};
use serde::Serialize;

use crate::Profile;

/// Responses that must have begun while another was in progress.
pub(crate) const MIN_OVERLAPS: usize = 100;
/// The pace leaves the server idle for a third of the time.
const HEADROOM: (u128, u128) = (3, 2);

/// When the server was busy with each response: from its anchor to its last write.
#[derive(Default)]
pub(crate) struct BusyTimes {
    spans: Vec<(Nanos, Nanos)>,
    /// Each flow's latest span.
    latest: BTreeMap<u64, usize>,
}

/// A fitted pace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub(crate) struct Pace {
    per_response_ns: Nanos,
    per_cell_ns: Nanos,
    /// How many responses of the recorded mix it lets through in a second.
    pub(crate) responses_per_second: u64,
    /// Whether it is only the recorded rate, because the server was hardly ever idle.
    pub(crate) is_recorded_rate: bool,
}

impl BusyTimes {
    pub(crate) fn take(&mut self, &Record { time, flow, step, .. }: &Record) {
        match (step, self.latest.get(&flow)) {
            (Step::Anchor, _) => {
                self.latest.insert(flow, self.spans.len());
                self.spans.push((time, time));
            }
            (Step::Write, Some(&latest)) => self.spans[latest].1 = self.spans[latest].1.max(time),
            // What is written from now on is for the next request.
            (Step::Arrival | Step::Close, _) => drop(self.latest.remove(&flow)),
            _ => {}
        }
    }

    /// The default pace, scaled so that a mean response of the fitted classes gets the time that the server needed.
    pub(crate) fn fit(self, profile: &Profile) -> Option<Pace> {
        let responses: u128 = profile.classes.iter().map(|class| class.responses as u128).sum();
        let cells =
            profile.classes.iter().map(|class| class.responses as u128 * u128::from(class.fitted.cells));
        self.fit_to(cells.sum::<u128>().checked_div(responses)?)
    }

    fn fit_to(mut self, mean_cells: u128) -> Option<Pace> {
        self.spans.sort_unstable();
        let (mut busy, mut overlaps, mut busy_until) = (0, 0, 0);
        for &(start, end) in &self.spans {
            overlaps += usize::from(start < busy_until);
            busy += u128::from(end.saturating_sub(start.max(busy_until)));
            busy_until = busy_until.max(end);
        }
        let &(first, _) = self.spans.first().filter(|_| overlaps >= MIN_OVERLAPS)?;
        // It is never slower than the load that the server has been seen to carry.
        let (wanted, whole) = (busy * HEADROOM.0 / HEADROOM.1, u128::from(busy_until - first));
        let time = (wanted.min(whole) / self.spans.len() as u128).max(MICROS.into());
        let Policy { per_response, per_cell, .. } = Policy::DEFAULT;
        let default = u128::from(per_response) + u128::from(per_cell) * mean_cells;
        let scaled = |part: Nanos, most| {
            Nanos::try_from(u128::from(part) * time / default).map_or(most, |t| t.min(most))
        };
        Some(Pace {
            per_response_ns: scaled(per_response, Policy::MAX_PER_RESPONSE).next_multiple_of(MICROS),
            per_cell_ns: scaled(per_cell, Policy::MAX_PER_CELL),
            responses_per_second: (1_000_000_000 / time).try_into().ok()?,
            is_recorded_rate: wanted > whole,
        })
    }
}

impl Pace {
    pub(crate) fn policy(self) -> Policy {
        let mut policy = Policy::DEFAULT;
        (policy.per_response, policy.per_cell) = (self.per_response_ns, self.per_cell_ns);
        policy
    }
}

#[cfg(test)]
mod tests {
    use pacer_abi::MILLIS;

    use super::*;

    /// Bursts of requests, `period` apart, to a server that needs 2 ms for each in turn.
    fn pace(burst: u64, period: Nanos) -> Option<Pace> {
        let mut times = BusyTimes::default();
        for flow in 0..400 {
            let start = flow / burst * period;
            times.take(&Record { time: start, flow, step: Step::Anchor, value: 0 });
            times.take(&Record {
                time: start + (flow % burst + 1) * 2 * MILLIS,
                flow,
                step: Step::Write,
                value: 1,
            });
        }
        times.fit_to(125)
    }

    #[test]
    fn the_pace_is_half_as_slow_again_as_the_server() {
        let fitted = pace(10, 100 * MILLIS).unwrap();
        assert_eq!(fitted.per_response_ns + 125 * fitted.per_cell_ns, 3 * MILLIS);
        assert_eq!((fitted.responses_per_second, fitted.is_recorded_rate), (333, false));
    }

    #[test]
    fn it_is_no_slower_than_the_recorded_load() {
        let fitted = pace(10, 20 * MILLIS).unwrap();
        assert_eq!((fitted.responses_per_second, fitted.is_recorded_rate), (500, true));
    }

    #[test]
    fn one_request_at_a_time_gives_no_pace() {
        assert_eq!(pace(1, 3 * MILLIS), None);
    }
}
