//! Durable usage records for billing. `docs/reference/usage-records.md` gives the format.
//!
//! A record holds a running total, not an increment. So writing one twice counts nothing twice, a failed write
//! can simply be tried again, and the next record makes up for a damaged one.

mod read;
mod record;
mod store;
mod totals;

use std::ops::AddAssign;
use std::path::{Path, PathBuf};

use chrono::{DateTime, NaiveDate, Utc};
use pacer_abi::Traffic;

pub use self::read::{Flaw, Period, total};
pub use self::record::Record;
pub use self::store::{append, prepare};
pub use self::totals::{Totals, Totals as Book};

/// A moment by the host's clock.
pub type Time = DateTime<Utc>;

const EXTENSION: &str = ".usage";

/// What a tenant used, in the order of [`Self::NAMES`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage(pub [u64; 6]);

impl Usage {
    /// The counters. Their order is part of the stored format.
    pub const NAMES: [&str; 6] =
        ["bytes_sent", "cells_sent", "cells_received", "cells_lost", "tunnels", "exchanges"];

    /// Takes a reading of the same counters, and returns what it adds. A lower reading changes nothing.
    pub(crate) fn advance_to(&mut self, reading: Self) -> Self {
        let added = Self(std::array::from_fn(|index| reading.0[index].saturating_sub(self.0[index])));
        *self += added;
        added
    }
}

impl From<Traffic> for Usage {
    fn from(traffic: Traffic) -> Self {
        let Traffic { bytes_sent, cells_sent, cells_received, cells_lost, tunnels, exchanges, .. } = traffic;
        Self([bytes_sent, cells_sent, cells_received, cells_lost, tunnels, exchanges])
    }
}

impl AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        self.0.iter_mut().zip(other.0).for_each(|(sum, more)| *sum = sum.saturating_add(more));
    }
}

/// Where the records of a state directory are.
pub fn directory(state_dir: &Path) -> PathBuf {
    state_dir.join("usage")
}

fn file(directory: &Path, day: NaiveDate) -> PathBuf {
    directory.join(format!("{day}{EXTENSION}"))
}
