//! Groups a site's objects into size classes, so that each hides among others at the least cost in padding.
//!
//! [`least_padding`] or [`fewest_clusters`] cuts a [`Corpus`] into a [`Partition`].

mod classes;
pub mod command;
mod compare;
mod corpus;
mod factor;
mod optimum;
mod report;

pub use corpus::{Cluster, Corpus, Partition};
pub use factor::{Factor, fewest_clusters};
pub use optimum::{Objective, least_padding};
pub use pacer_profiler::read::MAX_SIZE;
