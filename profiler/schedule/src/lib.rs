//! Fits classes to recorded traffic: `pacer profile`.
//!
//! [`log`] is the file that `pacer serve --record` writes. [`Recording`] cuts it into exchanges, [`Model`]
//! replays one on a schedule, [`fit`] chooses schedules, and [`Profile`] judges them on exchanges that they
//! were not fitted to. Steady classes have no exchanges: their [`Traffic`] is cut into page loads, which size a
//! [`Lease`]. [`LeaseGoal`] sizes one for any loads that can [`Replay`] themselves, and [`ClassesFile`] puts the results
//! into a user's file.

mod classes_file;
pub mod command;
mod early_start;
mod fit;
mod lease;
mod lease_fit;
mod link;
mod load;
pub mod log;
mod pace;
mod profile;
mod replay;
mod report;
mod sample;
mod server;

pub use classes_file::ClassesFile;
pub use fit::{Goal, Recipe, fit};
pub use lease::{Lease, LeaseProfile};
pub use lease_fit::LeaseGoal;
pub use link::{Direction, Link, Machine, Replay, SteadyClass};
pub use load::{Load, Traffic, Transfer};
pub use profile::{ClassProfile, Profile, Shape, Trial};
pub use replay::Model;
pub use sample::{Recording, Sample};
pub use server::{Server, capacity_of};
