//! Writes the flattened device tree from which Hermit learns about its machine.

use core::ffi::CStr;

const MAGIC: u32 = 0xd00d_feed;
const VERSION: u32 = 17;
const OLDEST_COMPATIBLE: u32 = 16;

const BEGIN_NODE: u32 = 1;
const END_NODE: u32 = 2;
const PROPERTY: u32 = 3;
const END: u32 = 9;

/// The header is followed by an empty list of reservations, the names, and the nodes.
const RESERVATIONS: u16 = 40;
const NAMES: u16 = RESERVATIONS + 16;
const NODES: u16 = 1024;
const SIZE: usize = 8192;

/// A tree being written. Writing more than fits panics.
#[repr(C, align(8))]
pub(crate) struct Tree {
    bytes: [u8; SIZE],
    names_end: u16,
    nodes_end: u16,
}

impl Tree {
    pub(crate) fn new() -> Self {
        Self { bytes: [0; SIZE], names_end: NAMES, nodes_end: NODES }
    }

    pub(crate) fn node(&mut self, name: &CStr, contents: impl FnOnce(&mut Self)) {
        self.push(&BEGIN_NODE.to_be_bytes());
        self.push(name.to_bytes_with_nul());
        contents(self);
        self.push(&END_NODE.to_be_bytes());
    }

    pub(crate) fn property(&mut self, name: &CStr, value: &[u8]) {
        for word in [PROPERTY, length(value).into(), (self.names_end - NAMES).into()] {
            self.push(&word.to_be_bytes());
        }
        self.push(value);
        let name = name.to_bytes_with_nul();
        self.bytes[self.names_end.into()..NODES.into()][..name.len()].copy_from_slice(name);
        self.names_end += length(name);
    }

    /// A node that names a range of physical memory.
    pub(crate) fn range(&mut self, name: &CStr, start: u64, len: u64) {
        self.node(name, |tree| tree.property(c"reg", [start, len].map(u64::to_be_bytes).as_flattened()));
    }

    pub(crate) fn finish(&mut self) -> &[u8] {
        self.push(&END.to_be_bytes());
        let [total, nodes, names, reservations, names_len, nodes_len] =
            [self.nodes_end, NODES, NAMES, RESERVATIONS, self.names_end - NAMES, self.nodes_end - NODES]
                .map(u32::from);
        let header =
            [MAGIC, total, nodes, names, reservations, VERSION, OLDEST_COMPATIBLE, 0, names_len, nodes_len];
        self.bytes[..RESERVATIONS.into()].copy_from_slice(header.map(u32::to_be_bytes).as_flattened());
        &self.bytes
    }

    fn push(&mut self, bytes: &[u8]) {
        self.bytes[self.nodes_end.into()..][..bytes.len()].copy_from_slice(bytes);
        self.nodes_end += length(bytes).next_multiple_of(4);
    }
}

fn length(bytes: &[u8]) -> u16 {
    bytes.len().try_into().expect("the command line is too long")
}
