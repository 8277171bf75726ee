//! Doubly linked lists whose nodes live in a table and name each other by index.

/// No index.
pub(crate) const NONE: u32 = u32::MAX;

/// A node's place in one list.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Link(Option<(u32, u32)>);

/// Something that can be in several lists, one of each kind.
pub(crate) trait Node {
    fn links(&mut self) -> &mut [Link];
}

/// A queue of nodes through their link number `KIND`. Each operation takes constant time.
#[derive(Clone, Copy, Debug)]
pub(crate) struct List<const KIND: usize> {
    head: u32,
    tail: u32,
}

impl<const KIND: usize> Default for List<KIND> {
    fn default() -> Self {
        Self { head: NONE, tail: NONE }
    }
}

impl<const KIND: usize> List<KIND> {
    pub(crate) fn first(&self) -> Option<u32> {
        Some(self.head).filter(|&head| head != NONE)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.head == NONE
    }

    /// The node after `index`.
    pub(crate) fn after<T: Node>(&self, nodes: &mut [T], index: u32) -> Option<u32> {
        Self::link(nodes, index)?.map(|(_, next)| next).filter(|&next| next != NONE)
    }

    /// Adds a node at the back, unless it is in the list.
    pub(crate) fn push<T: Node>(&mut self, nodes: &mut [T], index: u32) {
        let Some(link @ None) = Self::link(nodes, index) else { return };
        *link = Some((self.tail, NONE));
        match Self::link(nodes, self.tail) {
            Some(Some((_, next))) => *next = index,
            _ => self.head = index,
        }
        self.tail = index;
    }

    /// Takes a node out, if it is in.
    pub(crate) fn remove<T: Node>(&mut self, nodes: &mut [T], index: u32) {
        let Some((before, after)) = Self::link(nodes, index).and_then(Option::take) else { return };
        match Self::link(nodes, before) {
            Some(Some((_, next))) => *next = after,
            _ => self.head = after,
        }
        match Self::link(nodes, after) {
            Some(Some((previous, _))) => *previous = before,
            _ => self.tail = before,
        }
    }

    /// Adds or removes a node.
    pub(crate) fn set<T: Node>(&mut self, nodes: &mut [T], index: u32, member: bool) {
        if member { self.push(nodes, index) } else { self.remove(nodes, index) }
    }

    pub(crate) fn pop<T: Node>(&mut self, nodes: &mut [T]) -> Option<u32> {
        let first = self.first()?;
        self.remove(nodes, first);
        Some(first)
    }

    fn link<T: Node>(nodes: &mut [T], index: u32) -> Option<&mut Option<(u32, u32)>> {
        Some(&mut nodes.get_mut(index as usize)?.links().get_mut(KIND)?.0)
    }
}
