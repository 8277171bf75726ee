//! What only the Rust interface does. `contract.c` covers the rest, and `pacer-timing` the padding itself.

use std::num::NonZeroU64;
use std::panic::{catch_unwind, resume_unwind};
use std::time::{Duration, Instant};

use pacer_fixed_time::{Budget, fixed_time, isolate, profile};

#[test]
fn a_panic_waits_for_the_budget() {
    let budget = Budget { worst_case: 20_000_000, preemption: 0, overtime: NonZeroU64::MIN };
    let start = Instant::now();
    assert!(catch_unwind(|| fixed_time::<()>(budget, || resume_unwind(Box::new(())))).is_err());
    assert!(start.elapsed() >= Duration::from_millis(20));
}

#[test]
fn errors_name_the_fix() {
    for kappa in [0.0, 0.001, 1.0, -1.0, f64::NAN] {
        let error = profile::<()>(kappa, 100, |_| unreachable!()).unwrap_err();
        assert!(error.to_string().contains("from 1 / kappa"), "{error}");
    }
    assert!(isolate(usize::MAX, false).unwrap_err().to_string().contains("choose a core"));
}
