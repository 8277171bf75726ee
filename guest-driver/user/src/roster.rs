//! Keeps the numbers of classes still while their list changes.
//!
//! The shaper, running exchanges and the trace know a class by its place in the list that was installed. So what
//! stays keeps its place, and what leaves is replaced by a stand-in that nobody can name.

use std::collections::BTreeMap;
use std::io;
use std::time::{Duration, Instant};

use pacer_abi::{Class, MAX_CLASSES, Name, Schedule};
use pacer_core::Error;

use crate::error::io_error;
use crate::key;

/// A place stays vacant until whatever held its number is long over, unless there is no other.
const REST: Duration = Duration::from_secs(60);

/// Each place's class, and since when the place has been vacant.
pub(crate) struct Roster(Vec<(Class, Option<Instant>)>);

impl Roster {
    pub(crate) fn new(classes: &[Class]) -> Self {
        Self(classes.iter().map(|&class| (class, None)).collect())
    }

    /// The list to install.
    pub(crate) fn places(&self) -> Vec<Class> {
        self.0.iter().map(|&(class, _)| class).collect()
    }

    /// The roster of `classes` that follows this one.
    pub(crate) fn next(&self, classes: &[Class], now: Instant) -> io::Result<Self> {
        let mut newcomers = BTreeMap::new();
        for class in classes {
            newcomers.entry(class.name).or_insert(*class);
        }
        let (mut places, mut vacancies) = (Vec::new(), Vec::new());
        for &(old, vacated) in &self.0 {
            let place = match (newcomers.remove(&old.name), vacated) {
                (Some(class), _) => (class, None),
                (None, None) => (stand_in(&old)?, Some(now)),
                (None, Some(_)) => (old, vacated),
            };
            vacancies.extend(place.1.map(|since| (since, places.len())));
            places.push(place);
        }

        vacancies.sort_unstable();
        let mut vacancies = vacancies.into_iter().peekable();
        for class in classes.iter().filter_map(|class| newcomers.remove(&class.name)) {
            let is_full = places.len() >= MAX_CLASSES;
            match vacancies.next_if(|&(since, _)| is_full || now >= since + REST) {
                Some((_, place)) => places[place] = (class, None),
                None if is_full => return Err(io_error(Error::TooMany)),
                None => places.push((class, None)),
            }
        }
        Ok(Self(places))
    }
}

/// It keeps the schedule, which the provider has already allowed.
fn stand_in(class: &Class) -> io::Result<Class> {
    let name = Name::new(&hex::encode(&key::generate()?.0[..16])).expect("32 digits are a name");
    let mut schedule = class.schedule;
    if let Schedule::Exchange(exchange) = &mut schedule {
        exchange.nameable = false;
    }
    Ok(Class { name, schedule })
}

#[cfg(test)]
mod tests {
    use pacer_abi::Steady;

    use super::*;

    fn class(name: &impl ToString) -> Class {
        Class {
            name: Name::new(&name.to_string()).unwrap(),
            schedule: Schedule::Steady(Steady::new(1000, 1000)),
        }
    }

    #[test]
    fn classes_keep_their_places_and_vacancies_rest() {
        let classes = |letters: &str| letters.chars().map(|letter| class(&letter)).collect::<Vec<_>>();
        let letters = |roster: &Roster| -> String {
            let names = roster.places().into_iter().map(|class| class.name.to_string());
            names.map(|name| name.parse().unwrap_or('-')).collect()
        };
        let now = Instant::now();
        let roster = Roster::new(&classes("abc")).next(&classes("cb"), now).unwrap();
        assert_eq!(letters(&roster), "-bc");
        assert_eq!(letters(&roster.next(&classes("dcb"), now).unwrap()), "-bcd");
        assert_eq!(letters(&roster.next(&classes("dcb"), now + REST).unwrap()), "dbc");

        let many: Vec<_> = (0..=MAX_CLASSES).map(|number| class(&number)).collect();
        assert_eq!(roster.next(&many[1..], now).unwrap().places().len(), MAX_CLASSES);
        assert!(roster.next(&many, now).is_err());
    }
}
