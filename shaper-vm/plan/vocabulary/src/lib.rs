//! The types of `pacer-abi` that hold only public values: classes, durations, endings, the policy, the ledger and counters.
//!
//! The planner depends on this crate in place of `pacer-abi`, so it cannot name a region, a message or a key. A Cargo
//! feature could not hide those, because a feature that one crate of a build enables is enabled for all.

#![no_std]

pub use pacer_abi::{Calls, Class, ClassOptions, Exchange, Name, Phases, Release, Schedule, Steady};
pub use pacer_abi::{Congestion, LeakBudget, Limit, Policy, share_left};
pub use pacer_abi::{Ending, Leak, Ledger, Traffic, absence_bits, code_bits};
pub use pacer_abi::{MICROS, MILLIS, Nanos, SECONDS};
