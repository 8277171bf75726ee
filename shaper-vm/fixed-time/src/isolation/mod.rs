//! Keeps other code from watching a thread's sections through its core (Braun, Jana and Boneh, section IV).
//!
//! The paper's kernel cleanses a core when it next runs another user's process. A stock kernel does that only for the
//! L1 data cache and the indirect branch predictors. So the thread holds the core at real-time priority for a run of
//! sections, and cleanses the rest itself before it lets go.

mod cleanser;
mod instructions;
mod kernel;
mod prctl;
mod sysfs;

use std::cell::Cell;
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::{fmt, io};

use pacer_resctrl::Resctrl;

use self::cleanser::Cleanser;
pub use self::instructions::Table;
use self::sysfs::Sysfs;
use crate::call_opaque;
use crate::linux::{CANNOT_PIN, CANNOT_RAISE, CurrentThread, RealTime};

/// One thing that an [`Isolation`] provides where the machine and the caller's rights allow it.
// The C header's bits are in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Protection {
    /// No other process shares the core's L1 or L2 cache while the thread runs. A VM knows only its own siblings.
    Siblings,
    /// No ordinary thread preempts a run.
    RealTime,
    /// A run ends by flushing the tables from every cache, and overwriting the core's L1 and L2 caches.
    Caches,
    /// The kernel flushes the L1 data cache before another process runs on the core, if the process's other threads stay off it.
    L1dFlush,
    /// The kernel clears the indirect branch predictors before then too, on the same condition.
    Predictors,
    /// No other process can fill the thread's ways of the last-level cache.
    CacheShare,
}

impl Protection {
    pub(crate) const ALL: [Self; 6] =
        [Self::Siblings, Self::RealTime, Self::Caches, Self::L1dFlush, Self::Predictors, Self::CacheShare];
}

/// How a protection is provided, or why it is not.
type Status = Result<String, String>;

/// What a run may have shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use = "after an exposure, other code may have seen the caches"]
#[non_exhaustive]
pub struct Cleansed {
    /// How often the thread was preempted or waited before the core was cleansed. Whatever ran there then may have
    /// found the caches as the work had left them.
    pub exposures: u64,
    /// Steps by which the cleansing overran its padding, as in [`Padded`](crate::Padded).
    pub overtimes: u64,
}

/// A thread's hold on its core. It prints as a line for each protection.
///
/// ```no_run
/// use pacer_fixed_time::{Isolation, Protection, Table, fixed_time};
///
/// # fn serve(budget: pacer_fixed_time::Budget, table: [u8; 256], keys: [u8; 4]) -> std::io::Result<()> {
/// let isolation = Isolation::new(3, &[Table::new(&table)], None)?.require(&[Protection::Caches])?;
/// let (values, cleansed) = isolation.run(|| keys.map(|key| fixed_time(budget, || table[usize::from(key)])))?;
/// if cleansed.exposures > 0 {
///     eprintln!("other code may have run before the core was cleansed");
/// }
/// # Ok(())
/// # }
/// ```
pub struct Isolation<'a> {
    core: usize,
    statuses: [Status; Protection::ALL.len()],
    cleanser: Option<Cleanser<'a>>,
    _claim: ThreadClaim,
}

impl<'a> Isolation<'a> {
    /// Pins the calling thread to `core`, and turns on each protection that it can. A missing one is no error: see
    /// [`require`](Self::require).
    ///
    /// `tables` is the memory that the work touches at secret places. `cache_group` is a resctrl group to join, or
    /// `None` to stay in the present one.
    ///
    /// The thread keeps its core, its core scheduling cookie, its predictor setting and its group for life, and threads
    /// and processes that it starts inherit them. It can have one isolation at a time.
    pub fn new(core: usize, tables: &[Table<'a>], cache_group: Option<&str>) -> io::Result<Self> {
        let claim = ThreadClaim::take()?;
        CurrentThread.pin(core).map_err(|error| advise(CANNOT_PIN, &error))?;
        let sysfs = Sysfs::system(core);
        // The group comes first, since a smaller share of the cache can slow the cleansing that is timed next.
        let cache_share = kernel::cache_share(&Resctrl::system(), core, cache_group);
        let predictors = kernel::predictors(&sysfs);
        let cleanser = Cleanser::new(&sysfs, tables, predictors.is_ok());
        let statuses = [
            kernel::siblings(&sysfs, prctl::create_core_cookie()),
            kernel::real_time(),
            cleanser
                .as_ref()
                .map(Cleanser::to_string)
                .map_err(|error| format!("cannot cleanse the caches: {error}")),
            kernel::l1d_flush(&sysfs),
            predictors,
            cache_share,
        ];
        Ok(Self { core, statuses, cleanser: cleanser.ok(), _claim: claim })
    }

    /// Whether `protection` was in force when the isolation was made.
    pub fn in_force(&self, protection: Protection) -> bool {
        self.statuses[protection as usize].is_ok()
    }

    /// How `protection` is provided, or why it is not and what would provide it.
    pub fn explain(&self, protection: Protection) -> &str {
        let (Ok(text) | Err(text)) = &self.statuses[protection as usize];
        text
    }

    /// Fails with [`io::ErrorKind::Unsupported`], and the reason for each, unless all of `protections` are in force.
    pub fn require(self, protections: &[Protection]) -> io::Result<Self> {
        let missing: Vec<_> = protections
            .iter()
            .filter(|&&protection| !self.in_force(protection))
            .map(|&protection| {
                format!("{protection:?} is required, but not in force: {}", self.explain(protection))
            })
            .collect();
        if missing.is_empty() {
            Ok(self)
        } else {
            Err(io::Error::new(io::ErrorKind::Unsupported, missing.join("\n")))
        }
    }

    /// Runs `work` at real-time priority, and then cleanses the core, in a public time. A panic is resumed only then.
    ///
    /// `work` is not padded: it calls [`fixed_time`](crate::fixed_time), as often as it likes for the one cleansing.
    /// It should not sleep or wait. After a failure, it has not run.
    pub fn run<T>(&self, work: impl FnOnce() -> T) -> io::Result<(T, Cleansed)> {
        if CurrentThread.core() != Some(self.core) {
            let message = format!("the thread was moved off core {}: make a new isolation", self.core);
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        let noise = getrandom::u64()?.into();
        let priority = self.in_force(Protection::RealTime).then(RealTime::enter).transpose();
        let priority = priority.map_err(|error| advise(CANNOT_RAISE, &error))?;

        let switches = CurrentThread.context_switches();
        let result = catch_unwind(AssertUnwindSafe(|| call_opaque(work)));
        let overtimes = self.cleanser.as_ref().map_or(0, |cleanser| cleanser.cleanse(noise).overtimes);
        // After the padding, or the count would show when the cleansing ended.
        let exposures = CurrentThread.context_switches() - switches;

        drop(priority);
        Ok((result.unwrap_or_else(|panic| resume_unwind(panic)), Cleansed { exposures, overtimes }))
    }
}

impl Drop for Isolation<'_> {
    fn drop(&mut self) {
        // Left on, it would kill the thread if that later moved to a core with siblings.
        if self.in_force(Protection::L1dFlush) {
            let _ = prctl::set_l1d_flush(false);
        }
    }
}

impl fmt::Display for Isolation<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        Protection::ALL.into_iter().try_for_each(|protection| {
            let (name, state) =
                (format!("{protection:?}"), if self.in_force(protection) { "on" } else { "off" });
            writeln!(formatter, "{name:<12}{state:<5}{}", self.explain(protection))
        })
    }
}

fn advise(advice: &str, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{advice}: {error}"))
}

/// The settings are the thread's, so an isolation must stay on it, and a second would undo those of the first.
struct ThreadClaim(PhantomData<*const ()>);

thread_local!(static CLAIMED: Cell<bool> = const { Cell::new(false) });

impl ThreadClaim {
    fn take() -> io::Result<Self> {
        if CLAIMED.replace(true) {
            let message = "this thread has an isolation already: use that one, or drop it first";
            return Err(io::Error::new(io::ErrorKind::ResourceBusy, message));
        }
        Ok(Self(PhantomData))
    }
}

impl Drop for ThreadClaim {
    fn drop(&mut self) {
        CLAIMED.set(false);
    }
}
