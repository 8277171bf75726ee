//! An exhaustive check that two runs with the same public inputs send the same packets, whatever their secrets.
//! `docs/internals/security.md` says what it explores, and what that shows.

mod guest;
mod network;
mod run;
mod search;

use std::vec::Vec;
use std::{println, vec};

use pacer_abi::{Class, Exchange, MICROS, MILLIS, Name, Nanos, Policy, Schedule, Steady};

use self::guest::Act;
use self::run::{Coverage, Flaw};
use self::search::{Counterexample, explore};

const EPOCH: Nanos = MILLIS;
/// The numbers of the classes that a guest may name, and may not. The client's own is 0.
const NAMEABLE: u32 = 1;
const FORBIDDEN: u32 = 2;

/// One server with one tunnel, and the bounds of the search.
struct Scenario {
    classes: Vec<Class>,
    policy: Policy,
    /// The exchanges that the client opens at the first boundary.
    requests: u32,
    /// What the guest can do.
    possible_acts: Vec<Act>,
    /// The most boundaries in a run.
    boundaries: usize,
    /// The most acts of the guest in a run.
    acts: usize,
    /// The most disturbances of the network in a run.
    disturbances: usize,
    flaw: Option<Flaw>,
}

impl Scenario {
    fn new(own: Schedule, acts: &[Act], boundaries: usize) -> Self {
        // More slots fall due at one boundary than the first congestion window holds.
        let burst = Exchange::new(2500 * MICROS, 40 * MICROS, 11);
        let schedules =
            [own, Schedule::Exchange(Exchange { nameable: true, ..burst }), Schedule::Exchange(burst)];
        let class = |(name, schedule)| Class { name: Name::new(name).unwrap(), schedule };
        Self {
            classes: ["own", "nameable", "forbidden"].into_iter().zip(schedules).map(class).collect(),
            policy: Policy::DEFAULT,
            requests: 1,
            possible_acts: [
                &[Act::Queue, Act::Answer, Act::CorruptIndex, Act::CorruptRegion, Act::Restart],
                acts,
            ]
            .concat(),
            boundaries,
            acts: 3,
            disturbances: 2,
            flaw: None,
        }
    }

    fn indicated() -> Self {
        let own = Exchange {
            request_cells: 1,
            indicator_at: Some(2 * EPOCH),
            ..Exchange::new(3 * EPOCH, EPOCH, 2)
        };
        Self::new(Schedule::Exchange(own), &[Act::Name(NAMEABLE), Act::Name(FORBIDDEN), Act::Post], 9)
    }

    fn extended() -> Self {
        let own = Exchange { request_cells: 1, extend: Some(64), ..Exchange::new(EPOCH, EPOCH, 1) };
        Self::new(Schedule::Exchange(own), &[Act::More, Act::Name(NAMEABLE)], 7)
    }

    /// The second request waits for its turn, and the third is beyond the client's share of lanes.
    fn overloaded() -> Self {
        let own = Exchange { request_cells: 1, ..Exchange::new(EPOCH, EPOCH, 1) };
        let mut policy = Policy::DEFAULT;
        (policy.per_response, policy.lanes) = (2 * EPOCH, Some(2));
        Self { policy, requests: 3, ..Self::new(Schedule::Exchange(own), &[Act::Standby], 9) }
    }

    fn leased() -> Self {
        let own = Steady { lease: Some(2 * EPOCH), linger: 2 * EPOCH, ..Steady::new(EPOCH, EPOCH) };
        Self { acts: 2, ..Self::new(Schedule::Steady(own), &[Act::More, Act::ReceivePayload], 7) }
    }

    /// Requires that no two runs differ, and that the search reached all that it is meant to.
    fn holds(&self, coverage: &[Coverage]) {
        let summary = explore(self).unwrap_or_else(|counterexample| panic!("{counterexample:#?}"));
        println!(
            "{} states in {} groups, {} transitions",
            summary.states, summary.groups, summary.transitions
        );
        let always = [
            Coverage::Payload,
            Coverage::Dummy,
            Coverage::ReplacedByPayload,
            Coverage::ReplacedByDummy,
            Coverage::FullBatch,
            Coverage::CutOff,
            Coverage::Reattached,
            Coverage::SecretsDiffer,
        ];
        for case in always.iter().chain(coverage) {
            assert!(summary.coverage.contains(case), "no run reached {case:?}");
        }
    }

    fn leak(self, flaw: Flaw) -> Counterexample {
        explore(&Self { flaw: Some(flaw), ..self }).expect_err("the planted leak was not found")
    }
}

#[test]
fn an_exchange_shows_only_the_class_named_in_time() {
    Scenario::indicated().holds(&[
        Coverage::Named,
        Coverage::NamedLate,
        Coverage::NamedForbidden,
        Coverage::ClosedWindow,
        Coverage::Memo,
        Coverage::Ended,
    ]);
}

#[test]
fn an_extended_exchange_shows_only_what_the_ledger_is_charged() {
    Scenario::extended().holds(&[Coverage::Extended, Coverage::NamedForbidden, Coverage::Ended]);
}

#[test]
fn a_leased_class_shows_only_what_the_ledger_is_charged() {
    Scenario::leased().holds(&[Coverage::Renewed, Coverage::Lapsed, Coverage::Dormant]);
}

#[test]
fn the_queue_and_a_share_show_nothing() {
    Scenario::overloaded().holds(&[Coverage::Waited, Coverage::Refused, Coverage::Ended]);
}

#[test]
fn it_finds_a_slot_skipped_for_want_of_a_payload() {
    let leak = Scenario::indicated().leak(Flaw::SkipsDummies);
    assert!(leak.has(Act::Queue), "{leak:#?}");
}

#[test]
fn it_finds_that_only_a_lost_payload_is_replaced() {
    let leak = Scenario::extended().leak(Flaw::ForgivesLostDummies);
    assert!(leak.has(Act::Queue) && leak.moves.iter().any(|m| m.disturbance.is_some()), "{leak:#?}");
}

#[test]
fn it_finds_an_indicator_read_when_it_arrives() {
    let leak = Scenario::indicated().leak(Flaw::AwaitsIndicator);
    assert!(leak.has(Act::Name(NAMEABLE)) || leak.has(Act::Name(FORBIDDEN)), "{leak:#?}");
}

#[test]
fn it_finds_a_renewal_that_is_not_charged() {
    let leak = Scenario { possible_acts: vec![Act::More], ..Scenario::leased() }.leak(Flaw::ForgetsCharges);
    assert!(leak.has(Act::More), "{leak:#?}");
}
