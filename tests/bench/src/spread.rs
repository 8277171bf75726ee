//! A median with its range.

use std::fmt;

/// It displays with the formatter's precision.
pub(crate) struct Spread(Vec<f64>);

impl FromIterator<f64> for Spread {
    fn from_iter<T: IntoIterator<Item = f64>>(values: T) -> Self {
        let mut values: Vec<_> = values.into_iter().collect();
        values.sort_by(f64::total_cmp);
        Self(values)
    }
}

impl Spread {
    pub(crate) fn median(&self) -> f64 {
        self.0[self.0.len() / 2]
    }
}

impl fmt::Display for Spread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (digits, width) = (f.precision().unwrap_or(0), f.width().unwrap_or(0));
        let (least, most) = (self.0[0], self.0[self.0.len() - 1]);
        write!(f, "{:width$}", format!("{:.digits$} ({least:.digits$} to {most:.digits$})", self.median()))
    }
}
