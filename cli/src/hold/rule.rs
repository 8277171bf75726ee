//! The values of `--hold` and its companions.

use std::fmt;
use std::str::FromStr;

use pacer_abi::{Name, Nanos};
use pacer_timing::mitigation::{Penalty, Steps};

/// The requests of one type.
#[derive(Clone, PartialEq, Eq)]
pub(super) enum Scope {
    Rest,
    Class(Name),
    Prefix(String),
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rest => f.write_str("requests in general"),
            Self::Class(name) => write!(f, "the class `{name}`"),
            Self::Prefix(prefix) => write!(f, "paths under `{prefix}`"),
        }
    }
}

#[derive(Clone)]
pub(super) struct Rule {
    pub(super) scope: Scope,
    pub(super) steps: Steps,
}

impl FromStr for Rule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (scope, times) = match text.rsplit_once('=') {
            None => (Scope::Rest, text),
            Some((prefix, times)) if prefix.starts_with('/') => (Scope::Prefix(prefix.into()), times),
            Some((name, times)) => {
                (Scope::Class(Name::new(name).ok_or("put a class or a path from / before the =")?), times)
            }
        };
        let steps = Steps::table(&times.split(',').map(time).collect::<Result<Vec<_>, _>>()?);
        let steps = steps.ok_or(format!("give at most {} times, each longer than the last", Steps::MOST))?;
        Ok(Self { scope, steps })
    }
}

pub(super) fn time(text: &str) -> Result<Nanos, String> {
    let time = humantime::parse_duration(text.trim()).ok().and_then(|time| time.as_nanos().try_into().ok());
    time.filter(|time| (1_000_000..=3_600_000_000_000).contains(time))
        .ok_or(format!("`{text}` is not a time from 1ms to 1h, such as 50ms"))
}

pub(super) fn penalty(text: &str) -> Result<Penalty, &'static str> {
    match text {
        "local" => Ok(Penalty::Local),
        "global" => Ok(Penalty::Global),
        _ => (text.strip_prefix("grace:").and_then(|count| count.parse().ok()).map(Penalty::Grace))
            .ok_or("give local, global, or grace:N with a whole number N"),
    }
}
