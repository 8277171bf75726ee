//! Clusters videos so that each shares its sequence of segment sizes with others.
//!
//! A video is clustered whole, with all its bitrates: a player switches between them, and an observer could
//! intersect the clusters of a video that had one for each.

mod classes;
pub mod command;
mod compare;
mod corpus;
mod padding;
mod paper;
mod read;
mod report;
mod search;

use std::path::PathBuf;

use pacer_abi::Nanos;
pub use read::recognises;

/// How to cluster, and what to write.
#[derive(Clone, Debug)]
pub struct Options {
    /// The fewest videos in a cluster.
    pub min_size: usize,
    /// Where to write the classes.
    pub classes: Option<PathBuf>,
    /// Where to write the map from path to class.
    pub map: Option<PathBuf>,
    /// Each class's delay.
    pub delay: Nanos,
    /// Each class's spacing.
    pub spacing: Nanos,
    /// Room for a response's headers.
    pub header_bytes: u64,
    /// The tunnel's cell size.
    pub cell_size: usize,
}

impl Options {
    /// The slots that carry a body of this size, with its headers.
    fn cells(&self, bytes: u64) -> u32 {
        pacer_profiler::cells_for(bytes.saturating_add(self.header_bytes), self.cell_size)
    }
}
