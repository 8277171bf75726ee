//! What a ledger means: whether its missed deadlines are the host's or the shaper's, and what to do about the rest.

use std::fmt;

use pacer_user::{Baseline, Leak, Ledger};
use serde::{Deserialize, Serialize};

/// Fewer batches than this give no rate worth judging.
const MIN_BATCHES: u64 = 500;
/// The share of batches that a shaper may miss beyond its host's floor. A host that stalls also does so while the
/// shaper works, so half of the floor is allowed on top.
const ALLOWED_EXCESS: f64 = 0.01;
/// From this floor on, the host is too busy for the ledger's bound to say much.
const HIGH_FLOOR: f64 = 0.05;

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Verdict {
    deadlines: Deadlines,
    /// The other kinds that have happened.
    leaks: Vec<Remedy>,
}

/// The rates are shares of all batches.
#[derive(Debug, Serialize, Deserialize)]
struct Deadlines {
    state: State,
    rate: f64,
    floor: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum State {
    Unknown,
    AtFloor,
    BusyHost,
    AboveFloor,
}

#[derive(Debug, Serialize, Deserialize)]
struct Remedy {
    kind: String,
    remedy: String,
}

impl Verdict {
    pub(super) fn of(ledger: &Ledger, baseline: Baseline) -> Self {
        let share = |count: u64| (count as f64 / baseline.batches.max(1) as f64).min(1.0);
        let (rate, floor) = (share(baseline.misses), share(baseline.host_misses));
        let state = if baseline.batches < MIN_BATCHES {
            State::Unknown
        } else if rate - floor > ALLOWED_EXCESS + floor / 2.0 {
            State::AboveFloor
        } else if floor >= HIGH_FLOOR {
            State::BusyHost
        } else {
            State::AtFloor
        };
        let happened = Leak::ALL.into_iter().filter(|&leak| ledger.entry(leak).count > 0);
        let remedy = |leak: Leak| Some(Remedy { kind: leak.name().into(), remedy: remedy(leak)?.into() });
        Self { deadlines: Deadlines { state, rate, floor }, leaks: happened.filter_map(remedy).collect() }
    }
}

fn remedy(leak: Leak) -> Option<&'static str> {
    Some(match leak {
        Leak::MissedDeadline => return None,
        Leak::LeaseRenewal => {
            "the number and times of leases show activity. Lengthen `lease` or a program's `connect --lease-grid`, \
             or use a class with no lease"
        }
        Leak::RequestSpill => {
            "a request needed a second exchange. Raise `request_cells`, or on a busy client `request_delay`"
        }
        Leak::Reset => "a client saw a flow fail. The log says why; for an overrun, raise `cells` or `delay`",
        Leak::LateIndicator => "a class was named after `indicator_at`. Raise that",
        Leak::ImmediateRelease => "clients see when data arrives. Remove `release = \"immediate\"`",
        Leak::LateClose => "the server closed an idle connection. Let the client close first",
        Leak::Extension => "a response outgrew its class. Raise `cells`, or accept what `leak_budget` allows",
        Leak::Interval => {
            "each boundary shows whether the guest kept up, and in a domain what it had sent by then. The provider can \
             lengthen `interval`"
        }
        Leak::Misprediction => "a held response was slower than predicted. Raise `--hold`",
    })
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Deadlines { state, rate, floor } = self.deadlines;
        let meaning = match state {
            State::Unknown => "",
            State::AtFloor => "The shaper keeps up.",
            State::BusyHost => {
                "The shaper keeps up, but the host often takes its processor. Give it a core of its own: see \
                 `pacer doctor --provider`."
            }
            State::AboveFloor => {
                "The shaper's own work is late, which can show secrets. Raise `margin` or lower `batch_limit`: see \
                 `pacer shaper calibrate`."
            }
        };
        writeln!(f, "  Verdict")?;
        if state == State::Unknown {
            writeln!(
                f,
                "    deadlines: not judged before the shaper has reported {MIN_BATCHES} batches, nor in a domain."
            )?;
        } else {
            let [rate, floor] = [rate, floor].map(|share| 100.0 * share);
            writeln!(f, "    deadlines: {rate:.2}% missed, and this host's floor is {floor:.2}%. {meaning}")?;
        }
        if self.leaks.is_empty() {
            writeln!(f, "    No other kind of leak has happened.")?;
        }
        self.leaks
            .iter()
            .try_for_each(|Remedy { kind, remedy }| writeln!(f, "    {}: {remedy}.", kind.replace('_', " ")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn misses_are_judged_against_the_hosts_floor_and_the_other_kinds_apart() {
        let mut ledger = Ledger::default();
        ledger.charge(Leak::MissedDeadline, 9);
        ledger.charge(Leak::RequestSpill, 3);
        for (batches, misses, host_misses, state) in [
            (100, 50, 0, State::Unknown),
            (10_000, 150, 100, State::AtFloor),
            (10_000, 1200, 1000, State::BusyHost),
            (10_000, 300, 100, State::AboveFloor),
        ] {
            let verdict = Verdict::of(&ledger, Baseline { batches, misses, host_misses, absence_bits: 0 });
            assert_eq!(verdict.deadlines.state, state);
            assert!(
                verdict
                    .to_string()
                    .ends_with("request spill: a request needed a second exchange. Raise `request_cells`, or on a busy client `request_delay`.\n")
            );
            assert_eq!(verdict.leaks.len(), 1);
        }
    }
}
