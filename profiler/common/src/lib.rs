//! What the profiler's commands share: sizing classes, reports, plots, and the files that they read and write.

mod alone;
mod output;
mod page;
mod plot;
pub mod read;
mod rounding;
mod webroot;
mod wire;

pub use alone::warn_if_alone;
pub use indicatif::ProgressBar;
pub use output::{
    Output, ignore_broken_pipe, progress, refuse_overwrite, refuse_overwrite as spare, refuse_same_file,
    write_file,
};
pub use pacer_config::{Map, classes_toml};
pub use page::Page;
pub use plot::Plot;
pub use read::har;
pub use rounding::Rounding;
pub use webroot::WebRoot;
pub use wire::{Wire, class_name, shrink_default};
