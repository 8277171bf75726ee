//! Tables, each with its own type of index, so that an index into one cannot be used in another.

use core::fmt;
use core::marker::PhantomData;

use crate::Storage;

/// A position in one kind of [`Table`].
pub(crate) trait Index: Copy + Default + Eq {
    fn new(position: u32) -> Self;
    fn position(self) -> usize;
}

macro_rules! index_types {
    ($($name:ident),+) => {$(
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub(crate) struct $name(pub(crate) u32);

        impl Index for $name {
            fn new(position: u32) -> Self {
                Self(position)
            }

            fn position(self) -> usize {
                self.0 as usize
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    )+};
}

index_types!(FlowIndex, LaneIndex, TunnelIndex, DialIndex, ClientIndex, CellIndex, BucketIndex, QueueIndex);

pub(crate) struct Table<I, T, S: Storage>(S::Table<T>, PhantomData<I>);

impl<I: Index, T: Default, S: Storage> Table<I, T, S> {
    /// `None` means that the storage ran out, here and in every other constructor that takes a [`Storage`].
    pub(crate) fn new(storage: &S, len: u32) -> Option<Self> {
        Some(Self(storage.table(len as usize)?, PhantomData))
    }

    pub(crate) fn get(&self, index: I) -> Option<&T> {
        self.0.get(index.position())
    }

    pub(crate) fn get_mut(&mut self, index: I) -> Option<&mut T> {
        self.0.get_mut(index.position())
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        self.0.iter()
    }

    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.0.iter_mut()
    }

    /// Every index. The iterator does not borrow the table.
    pub(crate) fn indices(&self) -> impl Iterator<Item = I> + use<I, T, S> {
        (0..).take(self.0.len()).map(I::new)
    }
}
