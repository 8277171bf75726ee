//! What only the Rust interface of an isolation does. `contract.c` covers the rest, and `pacer-bench` the caches.

use std::io::ErrorKind;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::{fs, thread};

use pacer_fixed_time::{Isolation, Protection};

/// A field of `/proc/thread-self/stat`, by its number in `proc_pid_stat(5)`.
fn stat(field: usize) -> usize {
    let stat = fs::read_to_string("/proc/thread-self/stat").unwrap();
    stat.rsplit_once(')').unwrap().1.split_whitespace().nth(field - 3).unwrap().parse().unwrap()
}

const PROCESSOR: usize = 39;
const POLICY: usize = 41;

/// On a thread of its own, since some of the settings are for life.
fn with_isolation(test: impl FnOnce(Isolation) + Send + 'static) {
    let isolation = || Isolation::new(stat(PROCESSOR), &[], Some("pacer-absent")).unwrap();
    thread::spawn(move || test(isolation())).join().unwrap();
}

#[test]
fn insisting_on_a_missing_protection_fails_with_its_reason() {
    with_isolation(|isolation| {
        let reason = isolation.explain(Protection::CacheShare).to_owned();
        let error = isolation.require(&[Protection::CacheShare]).map(drop).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert_eq!(error.to_string(), format!("CacheShare is required, but not in force: {reason}"));
    });
}

#[test]
fn a_panic_gives_the_priority_back() {
    with_isolation(|isolation| {
        let before = stat(POLICY);
        assert!(
            catch_unwind(AssertUnwindSafe(|| isolation.run::<()>(|| resume_unwind(Box::new(()))))).is_err()
        );
        assert_eq!(stat(POLICY), before);
    });
}
