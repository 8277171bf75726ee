//! Rules that say how long to hold which responses.

use std::fmt;
use std::str::FromStr;

use pacer_abi::{MILLIS, Name, Nanos, SECONDS};
use pacer_config::units;
use pacer_timing::mitigation::Steps;

/// Which requests a rule covers.
#[derive(Clone, PartialEq, Eq)]
pub(super) enum Scope {
    Default,
    Class(Name),
    Prefix(String),
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default => f.write_str("requests in general"),
            Self::Class(name) => write!(f, "the class `{name}`"),
            Self::Prefix(prefix) => write!(f, "paths under `{prefix}`"),
        }
    }
}

/// The predictions for some requests, parsed from `[CLASS=|/PREFIX=]TIME[,TIME...]`. Each misprediction moves on to
/// the next time, and past the last it doubles.
#[derive(Clone)]
pub struct HoldRule {
    pub(super) scope: Scope,
    pub(super) steps: Steps,
}

impl FromStr for HoldRule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (scope, times) = match text.rsplit_once('=') {
            None => (Scope::Default, text),
            Some((prefix, times)) if prefix.starts_with('/') => (Scope::Prefix(prefix.into()), times),
            Some((name, times)) => {
                (Scope::Class(Name::new(name).ok_or("put a class or a path from / before the =")?), times)
            }
        };
        let steps = Steps::table(&times.split(',').map(Self::parse_time).collect::<Result<Vec<_>, _>>()?);
        let steps = steps.ok_or(format!("give at most {} times, each longer than the last", Steps::MOST))?;
        Ok(Self { scope, steps })
    }
}

impl HoldRule {
    /// Parses one time of a rule, or the limit of a [`Hold`](crate::Hold): from `1ms` to `1h`.
    pub fn parse_time(text: &str) -> Result<Nanos, String> {
        units::duration(text)
            .filter(|time| (MILLIS..=3600 * SECONDS).contains(time))
            .ok_or(format!("`{text}` is not a time from 1ms to 1h, such as 50ms"))
    }
}
