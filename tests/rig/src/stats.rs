//! Summaries of repeated measurements.

use std::fmt;

/// The middle value, or the lower of the two. Panics if there is none.
pub fn median<T: Copy + PartialOrd>(values: impl IntoIterator<Item = T>) -> T {
    let mut values: Vec<T> = values.into_iter().collect();
    values.sort_by(|a, b| a.partial_cmp(b).expect("a measurement is not NaN"));
    values[(values.len() - 1) / 2]
}

/// How far `others` lie above `values`: the median of the differences of all pairs, after Hodges and Lehmann. Times on a grid can fall
/// about evenly on two points of it. Two medians then differ by a whole step by chance, and this does not.
pub fn shift(values: &[f64], others: &[f64]) -> f64 {
    median(values.iter().flat_map(|value| others.iter().map(move |other| other - value)))
}

/// Measurements, which print as `median (lowest to highest)` at the formatter's precision and width. The default
/// precision is two digits.
pub struct Spread(pub Vec<f64>);

impl Spread {
    /// As [`median`] gives it.
    pub fn median(&self) -> f64 {
        median(self.0.iter().copied())
    }
}

impl FromIterator<f64> for Spread {
    fn from_iter<T: IntoIterator<Item = f64>>(values: T) -> Self {
        Self(values.into_iter().collect())
    }
}

impl fmt::Display for Spread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (digits, width) = (f.precision().unwrap_or(2), f.width().unwrap_or(0));
        let low = self.0.iter().copied().fold(f64::INFINITY, f64::min);
        let high = self.0.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        write!(f, "{:width$}", format!("{:.digits$} ({low:.digits$} to {high:.digits$})", self.median()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shift_is_a_move_of_all_values_and_not_of_the_middle_one() {
        let (low, high) = ([0.0, 0.0, 0.0, 1.0, 1.0], [0.0, 0.0, 1.0, 1.0, 1.0]);
        assert_eq!(median(high) - median(low), 1.0);
        assert_eq!([shift(&low, &high), shift(&low, &low.map(|value| value + 1.0))], [0.0, 1.0]);
    }

    #[test]
    fn a_spread_gives_the_median_and_the_range() {
        let spread = Spread(vec![9.0, 1.0, 2.0]);
        assert_eq!(format!("{spread:.1}"), "2.0 (1.0 to 9.0)");
        assert_eq!(format!("{spread:<12.0}|"), "2 (1 to 9)  |");
    }
}
