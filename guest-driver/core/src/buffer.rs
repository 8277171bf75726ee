//! The caller's storage, and the ring buffers that are allocated from it.

use core::ops::{DerefMut, RangeInclusive};

use crate::Reason;

/// Where a guest gets its memory. It asks when it is made, when it attaches, when it is configured, and when
/// a flow's buffer grows; it gives memory back by dropping it.
pub trait Storage {
    /// An array that the guest owns.
    type Table<T>: DerefMut<Target = [T]>;

    /// An array of `len` default values, or `None` if there is no memory for it.
    fn table<T: Default>(&self, len: usize) -> Option<Self::Table<T>>;

    /// A hint that the guest will soon write `memory`, which another processor has probably read. It may be ignored.
    fn prefetch_for_write<T>(&self, _memory: &[T]) {}
}

/// The storage, and how much of it flows may still take.
pub(crate) struct Budget<S: Storage> {
    pub(crate) storage: S,
    /// The most that may be in use after the next buffer has grown. It depends on whose buffer that is.
    pub(crate) limit: u64,
    pub(crate) used: u64,
    /// Large buffers that were given back since the last sweep. Clearing a new one costs as much as filling it.
    spares: S::Table<Option<S::Table<u8>>>,
}

const SPARES: usize = 32;
const SPARE_SIZES: RangeInclusive<usize> = 1 << 14..=1 << 20;
const MAX_SPARE_BYTES: u64 = (SPARES * *SPARE_SIZES.end()) as u64;

impl<S: Storage> Budget<S> {
    pub(crate) fn new(storage: S, limit: u64) -> Option<Self> {
        Some(Self { spares: storage.table(SPARES)?, storage, limit, used: 0 })
    }

    /// A buffer of this length, whose bytes may be another flow's.
    fn take(&mut self, len: usize) -> Option<S::Table<u8>> {
        let spare = self.spares.iter_mut().find_map(|spare| spare.take_if(|spare| spare.len() == len));
        spare.or_else(|| self.storage.table(len))
    }

    /// Follows each change of `used`. Spares count against the limit, so none is kept where it is near.
    fn give_back(&mut self, buffer: Option<S::Table<u8>>) {
        if self.limit.saturating_sub(self.used) < MAX_SPARE_BYTES {
            self.drop_spares();
        } else if let Some(buffer) = buffer.filter(|buffer| SPARE_SIZES.contains(&buffer.len()))
            && let Some(place) = self.spares.iter_mut().find(|spare| spare.is_none())
        {
            *place = Some(buffer);
        }
    }

    pub(crate) fn drop_spares(&mut self) {
        self.spares.fill_with(|| None);
    }
}

const MIN_CAPACITY: u64 = 512;

/// A ring buffer of a stream that grows on demand. The byte at `offset` lies at `offset` modulo the capacity.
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

    /// Makes room for the offsets from `base` to `end`, keeping the bytes from `base` on. New room holds any bytes.
    #[inline]
    pub(crate) fn reserve(&mut self, base: u64, end: u64, budget: &mut Budget<S>) -> Result<(), Reason> {
        self.grow(base, end, budget, Budget::take)
    }

    /// Like [`reserve`](Self::reserve), but new room is zero.
    pub(crate) fn reserve_zeroed(
        &mut self,
        base: u64,
        end: u64,
        budget: &mut Budget<S>,
    ) -> Result<(), Reason> {
        self.grow(base, end, budget, |budget, len| budget.storage.table(len))
    }

    #[inline]
    fn grow(
        &mut self,
        base: u64,
        end: u64,
        budget: &mut Budget<S>,
        allocate: impl FnOnce(&mut Budget<S>, usize) -> Option<S::Table<u8>>,
    ) -> Result<(), Reason> {
        let (needed, old) = (end.saturating_sub(base), self.capacity());
        if needed <= old {
            return Ok(());
        }
        let capacity = needed.checked_next_power_of_two().ok_or(Reason::NoMemory)?.max(MIN_CAPACITY);
        let used = budget.used.saturating_sub(old).saturating_add(capacity);
        let len = usize::try_from(capacity).ok().filter(|_| used <= budget.limit);
        let mut grown = Self(Some(len.and_then(|len| allocate(budget, len)).ok_or(Reason::NoMemory)?));
        let (first, second) = self.slices_mut(base);
        grown.write(base, first);
        grown.write(base.wrapping_add(first.len() as u64), second);
        budget.used = used;
        budget.give_back(core::mem::replace(self, grown).0);
        Ok(())
    }

    /// Gives the memory back.
    pub(crate) fn free(&mut self, budget: &mut Budget<S>) {
        budget.used = budget.used.saturating_sub(self.capacity());
        budget.give_back(self.0.take());
    }

    pub(crate) fn write(&mut self, offset: u64, bytes: &[u8]) {
        let (first, second) = self.slices_mut(offset);
        let done = copy(first, bytes);
        copy(second, bytes.get(done..).unwrap_or_default());
    }

    pub(crate) fn read(&self, offset: u64, bytes: &mut [u8]) {
        let (first, second) = self.slices(offset);
        let done = copy(bytes, first);
        copy(bytes.get_mut(done..).unwrap_or_default(), second);
    }

    pub(crate) fn byte(&mut self, offset: u64) -> Option<&mut u8> {
        self.slices_mut(offset).0.first_mut()
    }

    /// The bytes from `offset` on, and then those from the start.
    pub(crate) fn slices(&self, offset: u64) -> (&[u8], &[u8]) {
        let ring = self.0.as_deref().unwrap_or_default();
        let (second, first) = ring.split_at_checked(wrap(offset, ring.len())).unwrap_or_default();
        (first, second)
    }

    pub(crate) fn slices_mut(&mut self, offset: u64) -> (&mut [u8], &mut [u8]) {
        let ring = self.0.as_deref_mut().unwrap_or_default();
        let (second, first) = ring.split_at_mut_checked(wrap(offset, ring.len())).unwrap_or_default();
        (first, second)
    }
}

#[expect(clippy::cast_possible_truncation, reason = "only the low bits count")]
fn wrap(offset: u64, capacity: usize) -> usize {
    offset as usize & capacity.wrapping_sub(1)
}

/// A first-in, first-out queue of fixed capacity.
pub(crate) struct Fifo<T, S: Storage> {
    slots: S::Table<Option<T>>,
    head: usize,
    tail: usize,
}

impl<T, S: Storage> Fifo<T, S> {
    pub(crate) fn new(storage: &S, capacity: usize) -> Option<Self> {
        Some(Self { slots: storage.table(capacity)?, head: 0, tail: 0 })
    }

    /// Returns whether there was room.
    pub(crate) fn push(&mut self, item: T) -> bool {
        let Some(slot @ None) = self.slots.get_mut(self.tail) else { return false };
        *slot = Some(item);
        self.tail = self.tail.wrapping_add(1).checked_rem(self.slots.len()).unwrap_or(0);
        true
    }

    pub(crate) fn pop(&mut self) -> Option<T> {
        let item = self.slots.get_mut(self.head)?.take()?;
        self.head = self.head.wrapping_add(1).checked_rem(self.slots.len()).unwrap_or(0);
        Some(item)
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

/// The smaller of `count` and `len`.
pub(crate) fn at_most(count: u64, len: usize) -> usize {
    usize::try_from(count).map_or(len, |count| count.min(len))
}
