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
mod twins;

use std::path::PathBuf;

use pacer_profiler::Wire;
pub use read::{is_manifest, recognises};

/// How to cluster, and what to write.
#[derive(Clone, Debug)]
pub struct Options {
    /// The fewest videos in a cluster.
    pub min_size: usize,
    /// Where to write the classes.
    pub classes: Option<PathBuf>,
    /// Where to write the map from path to class.
    pub map: Option<PathBuf>,
    /// How a response goes on the wire.
    pub wire: Wire,
}
