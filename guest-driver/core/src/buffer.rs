//! The caller's storage, and byte rings that grow out of it within a budget.

use core::ops::DerefMut;

/// Where a guest gets its memory. It asks when it is made, when it attaches, when it is configured, and when
/// a flow's buffer grows; it gives memory back by dropping it.
pub trait Storage {
    /// An array that the guest owns.
    type Table<T>: DerefMut<Target = [T]>;

    /// An array of `len` default values, or `None` if there is no memory for it.
    fn table<T: Default>(&self, len: usize) -> Option<Self::Table<T>>;
}

/// The storage, and how much of it flows may still take.
pub(crate) struct Budget<S> {
    pub(crate) storage: S,
    pub(crate) limit: u64,
    pub(crate) used: u64,
}

/// The smallest ring.
const LEAST: u64 = 512;

/// A window onto an endless stream: the byte at `offset` lies at `offset` modulo the capacity.
pub(crate) struct Buffer<S: Storage>(Option<S::Table<u8>>);

impl<S: Storage> Default for Buffer<S> {
    fn default() -> Self {
        Self(None)
    }
}

impl<S: Storage> Buffer<S> {
    pub(crate) fn capacity(&self) -> u64 {
        self.0.as_ref().map_or(0, |bytes| bytes.len() as u64)
    }

    /// Makes room for the offsets from `base` to `end`, keeping the bytes from `base` on. New room is zero.
    pub(crate) fn reserve(&mut self, base: u64, end: u64, budget: &mut Budget<S>) -> Option<()> {
        let (needed, old) = (end.saturating_sub(base), self.capacity());
        if needed <= old {
            return Some(());
        }
        let capacity = needed.checked_next_power_of_two()?.max(LEAST);
        let used =
            budget.used.saturating_sub(old).checked_add(capacity).filter(|&used| used <= budget.limit)?;
        let mut grown = Self(Some(budget.storage.table(capacity.try_into().ok()?)?));
        let (first, second) = self.rotated(base);
        grown.write(base, first);
        grown.write(base.wrapping_add(first.len() as u64), second);
        (*self, budget.used) = (grown, used);
        Some(())
    }

    /// Gives the memory back.
    pub(crate) fn free(&mut self, budget: &mut Budget<S>) {
        budget.used = budget.used.saturating_sub(self.capacity());
        self.0 = None;
    }

    pub(crate) fn write(&mut self, offset: u64, bytes: &[u8]) {
        let (first, second) = self.rotated(offset);
        let done = copy(first, bytes);
        copy(second, bytes.get(done..).unwrap_or_default());
    }

    pub(crate) fn read(&mut self, offset: u64, bytes: &mut [u8]) {
        let (first, second) = self.rotated(offset);
        let done = copy(bytes, first);
        copy(bytes.get_mut(done..).unwrap_or_default(), second);
    }

    pub(crate) fn byte(&mut self, offset: u64) -> Option<&mut u8> {
        self.rotated(offset).0.first_mut()
    }

    /// The bytes from `offset` on, and then those from the start.
    #[expect(clippy::cast_possible_truncation, reason = "only the low bits count")]
    fn rotated(&mut self, offset: u64) -> (&mut [u8], &mut [u8]) {
        let bytes = self.0.as_deref_mut().unwrap_or_default();
        let at = offset as usize & bytes.len().wrapping_sub(1);
        let (before, after) = bytes.split_at_mut_checked(at).unwrap_or_default();
        (after, before)
    }
}

/// Copies as much as both slices hold, and returns how much.
pub(crate) fn copy(to: &mut [u8], from: &[u8]) -> usize {
    let len = to.len().min(from.len());
    if let (Some(to), Some(from)) = (to.get_mut(..len), from.get(..len)) {
        to.copy_from_slice(from);
    }
    len
}

/// A count of bytes that is also at most `len`.
pub(crate) fn at_most(count: u64, len: usize) -> usize {
    usize::try_from(count).map_or(len, |count| count.min(len))
}
