//! Sizes and times, as Kubernetes writes them.

use std::fmt;
use std::str::FromStr;

use pacer_config::units;
use serde::{Deserialize, Serialize};

/// Whole mebibytes. `32M` is refused, since it is decimal to Kubernetes and binary in `shaper.toml`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub(crate) struct Memory(pub(crate) u64);

impl Memory {
    pub(crate) const PATTERN: &str = "^([1-9][0-9]{0,5}Mi|[1-9][0-9]{0,2}Gi)$";
}

impl FromStr for Memory {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mebibytes = units::size(text, &[("Mi", 1), ("Gi", 1 << 10)]).ok();
        mebibytes.filter(|size| (1..=999 << 10).contains(size)).map(Self).ok_or("a size from 1Mi to 999Gi")
    }
}

impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0 < 1_000_000 { write!(f, "{}Mi", self.0) } else { write!(f, "{}Gi", self.0 >> 10) }
    }
}

/// Nanoseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub(crate) struct Time(u64);

impl Time {
    pub(crate) const PATTERN: &str = "^([0-9]{1,9}ns|[0-9]{1,6}us|[0-9]{1,3}ms|1000ms|[01]s)$";
}

impl FromStr for Time {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        units::duration(text)
            .filter(|&nanos| nanos <= 1_000_000_000)
            .map(Self)
            .ok_or("a time up to 1s, such as 200us")
    }
}

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&units::format_duration(self.0))
    }
}

macro_rules! as_text {
    ($($unit:ty),*) => {$(
        impl TryFrom<String> for $unit {
            type Error = String;

            fn try_from(text: String) -> Result<Self, String> {
                text.parse().map_err(|expected| format!("{text:?} is not {expected}"))
            }
        }

        impl From<$unit> for String {
            fn from(value: $unit) -> Self {
                value.to_string()
            }
        }
    )*};
}

as_text!(Memory, Time);
