//! Summaries of repeated measurements.

use std::fmt;

/// The middle value, or the lower of the two. Panics if there is none.
pub fn median<T: Copy + PartialOrd>(values: impl IntoIterator<Item = T>) -> T {
    let mut values: Vec<T> = values.into_iter().collect();
    values.sort_by(|a, b| a.partial_cmp(b).expect("a measurement is not NaN"));
    values[(values.len() - 1) / 2]
}

/// Prints as `median (lowest to highest)`, at the precision asked for.
pub struct Spread<'a>(pub &'a [f64]);

impl fmt::Display for Spread<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (values, digits) = (self.0.iter().copied(), f.precision().unwrap_or(2));
        let low = values.clone().fold(f64::INFINITY, f64::min);
        let high = values.clone().fold(f64::NEG_INFINITY, f64::max);
        write!(f, "{:.digits$} ({low:.digits$} to {high:.digits$})", median(values))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_spread_gives_the_median_and_the_range() {
        assert_eq!(format!("{:.1}", Spread(&[9.0, 1.0, 2.0])), "2.0 (1.0 to 9.0)");
    }
}
