//! What the profiler's commands share: sizing classes, reports, plots, and the files that they read and write.

mod classes;
mod map;
mod output;
mod page;
mod plot;
mod rounding;
mod webroot;
mod wire;

pub use classes::classes_toml;
pub use indicatif::ProgressBar;
pub use map::Map;
pub use output::{Output, progress, spare, write_file};
pub use page::Page;
pub use plot::Plot;
pub use rounding::Rounding;
pub use webroot::WebRoot;
pub use wire::{Wire, class_name};
