//! Runs code for a public time, so that its caller cannot time its secrets.
//!
//! ```
//! use std::num::NonZeroU64;
//! use pacer_fixed_time::{Budget, fixed_time, profile};
//!
//! let check = |guess: &[u8]| guess == b"open sesame";
//! let guesses: [&[u8]; 3] = [b"", b"open barley", b"open sesame"];
//! let worst_case = profile(1e-3, 10_000, |run| check(guesses[run % 3]))?;
//! let budget = Budget { worst_case, preemption: 300_000, overtime: NonZeroU64::new(1_000_000).unwrap() };
//!
//! let (right, padded) = fixed_time(budget, || check(b"open barley"))?;
//! assert!(!right);
//! if padded.overtimes > 0 {
//!     eprintln!("that check ran over its budget");
//! }
//! # Ok::<(), std::io::Error>(())
//! ```
//!
//! An [`Isolation`] also hides what the sections leave in the caches.

mod c;
mod isolation;
mod linux;

use std::hint::black_box;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

pub use isolation::{Cleansed, Isolation, Protection, Table};
use linux::CurrentThread;
pub use linux::isolate;
pub use pacer_timing::{Budget, Nanos, Padded};
use pacer_timing::{Clock, Preemptible, Section, worst_case};

/// The most runs that [`profile`] takes. It keeps eight bytes for each.
pub const MOST_RUNS: usize = 100_000_000;

/// Runs `work`, and returns when `budget` is spent. A panic in `work` is resumed only then.
///
/// It fails, before `work` has run, only if the kernel gives no random numbers.
pub fn fixed_time<T>(budget: Budget, work: impl FnOnce() -> T) -> io::Result<(T, Padded)> {
    let section = Section::begin(&CurrentThread, budget, getrandom::u64()?.into());
    let result = catch_unwind(AssertUnwindSafe(|| call_opaque(work)));
    let padded = section.end(&CurrentThread);
    Ok((result.unwrap_or_else(|panic| resume_unwind(panic)), padded))
}

/// Times `work(0)` to `work(runs - 1)`, and returns the time that only the fraction `kappa` of them exceeded.
///
/// Runs that were preempted are left out, since [`Budget::preemption`] allows for those. It fails unless at
/// least `1 / kappa` runs remain.
pub fn profile<T>(kappa: f64, runs: usize, mut work: impl FnMut(usize) -> T) -> io::Result<Nanos> {
    if !(kappa < 1.0 && runs as f64 * kappa >= 1.0 && runs <= MOST_RUNS) {
        let message = format!(
            "cannot profile {runs} runs at kappa = {kappa}: choose 0 < kappa < 1, and from 1 / kappa to {MOST_RUNS} runs"
        );
        return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
    }
    let time = |run| {
        let (preemptions, start) = (CurrentThread.preemptions(), CurrentThread.now());
        let _result = call_opaque(|| work(run));
        let took = CurrentThread.now() - start;
        (CurrentThread.preemptions() == preemptions).then_some(took)
    };
    let mut samples: Vec<_> = (0..runs).filter_map(time).collect();
    worst_case(&mut samples, kappa).ok_or_else(|| {
        let message = format!(
            "only {} of {runs} runs were not preempted, too few for kappa = {kappa}: take more, or isolate the thread",
            samples.len()
        );
        io::Error::new(io::ErrorKind::WouldBlock, message)
    })
}

/// Keeps the optimiser from moving the work across the readings of the clock on either side.
#[inline(never)]
fn call_opaque<T>(work: impl FnOnce() -> T) -> T {
    black_box(black_box(work)())
}
