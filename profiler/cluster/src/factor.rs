//! The fewest clusters with a limit on how much any object grows.

use std::str::FromStr;

use crate::corpus::{Corpus, Partition};

const DECIMALS: usize = 9;
const ONE: u64 = 1_000_000_000;

/// A decimal number of at least 1, held exactly: 115 bytes are within 1.15 times 100, though not in floats.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Factor(u64);

impl Factor {
    /// Whether an object may be padded to this ceiling. An empty one counts as one byte.
    pub fn allows(self, size: u64, ceiling: u64) -> bool {
        u128::from(ceiling) * u128::from(ONE) <= u128::from(size.max(1)) * u128::from(self.0)
    }

    pub(crate) fn approximate(self) -> f64 {
        self.0 as f64 / ONE as f64
    }
}

impl FromStr for Factor {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
        let scaled = format!("{whole}{fraction:0<DECIMALS$}").parse().ok();
        scaled
            .filter(|&scaled| fraction.len() <= DECIMALS && scaled >= ONE)
            .map(Self)
            .ok_or("expected a number from 1 to 10000000000 with at most 9 decimals, such as 1.25")
    }
}

/// The fewest clusters in which no object grows by more than `factor`.
///
/// The largest object left must be a ceiling, and it never hurts to give it all that it may take.
pub fn fewest_clusters(corpus: &Corpus, factor: Factor) -> Partition<'_> {
    let sizes = corpus.sizes();
    Partition::from_top(corpus, |end| {
        sizes[..end].iter().rposition(|&size| !factor.allows(size, sizes[end - 1])).map_or(0, |i| i + 1)
    })
}
