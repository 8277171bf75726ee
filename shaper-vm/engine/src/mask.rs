//! Hides one tenant's secrets from the others on the same shaper.
//!
//! A guest can time each store into its own region. Tenants take turns, so that time would show how long the turns
//! before took, and copying a payload takes longer than making a dummy. So every access to a region whose duration can
//! depend on a secret gets a public *allowance*, and a turn ends only when its allowances have passed.

use pacer_abi::Nanos;

/// Enough to fetch a few cache lines that a guest has just written on another core.
pub(crate) const WORDS: Nanos = 600;
/// The same for one line among many, whose loads overlap.
pub(crate) const LINE: Nanos = 100;
/// Enough to search a lane's receipts for a lost cell.
pub(crate) const SEARCH: Nanos = WORDS + 16 * LINE;

/// Enough to copy a packet of this size to or from memory that is in no cache.
pub(crate) const fn copy(bytes: usize) -> Nanos {
    WORDS + bytes as Nanos / 2
}

/// Times secret work, and waits out what it leaves of its allowance. The engine has no clock of its own.
pub trait Stopwatch {
    /// Secret work begins.
    fn start(&self);

    /// It has ended, and its stores are visible. It is to look as if it took `allowance`.
    fn stop(&self, allowance: Nanos);

    /// Waits until all secret work since the last call has had its allowance.
    fn settle(&self);
}

/// A [`Stopwatch`], or nothing where no guest could watch another.
#[derive(Clone, Copy)]
pub struct Mask<'a>(pub Option<&'a dyn Stopwatch>);

impl Mask<'_> {
    /// Hides nothing, and costs nothing.
    pub const NONE: Self = Self(None);

    /// Runs secret work. `allowance` must be public.
    #[inline]
    pub fn hide<T>(self, allowance: Nanos, work: impl FnOnce() -> T) -> T {
        self.0.inspect(|stopwatch| stopwatch.start());
        let result = work();
        self.0.inspect(|stopwatch| stopwatch.stop(allowance));
        result
    }

    /// Ends a tenant's turn. Call it before any store into another's region.
    #[inline]
    pub fn end_turn(self) {
        self.0.inspect(|stopwatch| stopwatch.settle());
    }
}
