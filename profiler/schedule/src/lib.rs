//! Fits classes to recorded traffic: `pacer profile`.
//!
//! [`log`] is the file that `pacer serve --record` writes. [`Recording`] cuts it into exchanges, [`Model`]
//! replays one on a schedule, [`fit`] chooses schedules, and [`Profile`] judges them on exchanges that they
//! were not fitted to. Steady classes have no exchanges: their [`Traffic`] is cut into page loads, which size a
//! [`Lease`].

pub mod command;
mod fit;
mod lease;
mod load;
pub mod log;
mod pace;
mod profile;
mod replay;
mod report;
mod sample;

pub use fit::{Goal, Recipe, fit};
pub use lease::{Lease, LeaseProfile};
pub use load::{Load, Traffic, Transfer};
pub use profile::{ClassProfile, Profile, Shape, Trial};
pub use replay::Model;
pub use sample::{Recording, Sample};
