//! What the profiler's commands share: reports, plots, progress bars and the files that they write.

mod classes;
mod map;
mod output;
mod page;
mod plot;

pub use classes::{cells_for, classes_toml};
pub use indicatif::ProgressBar;
pub use map::Map;
pub use output::{Output, progress, write_file};
pub use page::Page;
pub use plot::Plot;
