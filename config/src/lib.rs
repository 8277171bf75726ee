//! Pacer's text files: one decoder, and one parser for each kind of value.
//!
//! The feature `hosted` adds the `[shaper]` table, and with it the hosted shaper.

mod class;
mod class_set;
mod class_writer;
mod classes_file;
#[cfg(feature = "hosted")]
mod client_file;
mod error;
pub mod key;
mod key_text;
mod keyring;
mod map;
mod policy;
pub mod private;
mod revocations;
#[cfg(feature = "hosted")]
mod shaper;
pub mod table;
pub mod text;
pub mod units;

pub use class_set::ClassSet;
pub use class_writer::classes_toml;
pub use classes_file::load_classes;
#[cfg(feature = "hosted")]
pub use client_file::ClientFile;
pub use error::FileError;
pub use keyring::Keyring;
pub use map::Map;
pub use revocations::RevocationList;
#[cfg(feature = "hosted")]
pub use shaper::{Config, ShaperConfig};
