//! Doubly linked lists of indices, which need no allocation once they are made.

use crate::table::{Index, QueueIndex};
use crate::{Storage, Table};

#[derive(Clone, Copy)]
struct Link<K, I> {
    key: K,
    previous: Option<I>,
    next: Option<I>,
}

/// One first-in, first-out list for each key `K`. An item `I` is in at most one of them. Each operation takes
/// constant time.
pub(crate) struct Lists<K, I, S: Storage> {
    /// The first and the last item of each list.
    ends: Table<K, (Option<I>, Option<I>), S>,
    links: Table<I, Option<Link<K, I>>, S>,
}

/// A single list, whose key is [`ALL`].
pub(crate) type Queue<I, S> = Lists<QueueIndex, I, S>;
pub(crate) const ALL: QueueIndex = QueueIndex(0);

impl<K: Index, I: Index, S: Storage> Lists<K, I, S> {
    pub(crate) fn new(storage: &S, keys: u32, items: u32) -> Option<Self> {
        Some(Self { ends: Table::new(storage, keys)?, links: Table::new(storage, items)? })
    }

    pub(crate) fn first(&self, key: K) -> Option<I> {
        self.ends.get(key)?.0
    }

    pub(crate) fn after(&self, item: I) -> Option<I> {
        self.links.get(item)?.as_ref()?.next
    }

    pub(crate) fn iter(&self, key: K) -> impl Iterator<Item = I> {
        core::iter::successors(self.first(key), |&item| self.after(item))
    }

    /// The list that an item is in.
    pub(crate) fn key_of(&self, item: I) -> Option<K> {
        Some(self.links.get(item)?.as_ref()?.key)
    }

    /// Adds an item at the back, unless it is in a list.
    pub(crate) fn push(&mut self, key: K, item: I) {
        let (Some(link @ None), Some(ends)) = (self.links.get_mut(item), self.ends.get_mut(key)) else {
            return;
        };
        let previous = ends.1.replace(item);
        *link = Some(Link { key, previous, next: None });
        match previous.and_then(|previous| self.links.get_mut(previous)?.as_mut()) {
            Some(link) => link.next = Some(item),
            None => ends.0 = Some(item),
        }
    }

    /// Takes an item out of its list, if it is in one.
    pub(crate) fn remove(&mut self, item: I) {
        let Some(Link { key, previous, next }) = self.links.get_mut(item).and_then(Option::take) else {
            return;
        };
        let Some(ends) = self.ends.get_mut(key) else { return };
        match previous.and_then(|previous| self.links.get_mut(previous)?.as_mut()) {
            Some(link) => link.next = next,
            None => ends.0 = next,
        }
        match next.and_then(|next| self.links.get_mut(next)?.as_mut()) {
            Some(link) => link.previous = previous,
            None => ends.1 = previous,
        }
    }

    /// Adds or removes an item.
    pub(crate) fn set(&mut self, key: K, item: I, member: bool) {
        if member { self.push(key, item) } else { self.remove(item) }
    }

    pub(crate) fn pop(&mut self, key: K) -> Option<I> {
        self.first(key).inspect(|&first| self.remove(first))
    }
}
