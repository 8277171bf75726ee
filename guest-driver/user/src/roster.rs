//! Keeps the numbers of classes and keys still while their lists change.
//!
//! The shaper, running exchanges, tunnels and the trace know a class or a key by its place in the list that was
//! installed. So what stays keeps its place, and what leaves is replaced by a stand-in that nobody can name.

use std::collections::BTreeMap;
use std::io;
use std::time::{Duration, Instant};

use pacer_abi::{Class, Key, MAX_CLASSES, MAX_KEYS, Name, Schedule};
use pacer_core::Error;

use crate::error::io_error;
use crate::key;

/// A place stays vacant until whatever held its number is long over, unless there is no other.
const REST: Duration = Duration::from_secs(60);

pub(crate) trait Member: Copy {
    const MOST: usize;
    type Identity: Ord;

    fn identity(&self) -> Self::Identity;
    fn stand_in(&self) -> io::Result<Self>;
}

impl Member for Key {
    const MOST: usize = MAX_KEYS;
    type Identity = [u8; 32];

    fn identity(&self) -> [u8; 32] {
        self.0
    }

    fn stand_in(&self) -> io::Result<Self> {
        key::generate()
    }
}

impl Member for Class {
    const MOST: usize = MAX_CLASSES;
    type Identity = Name;

    fn identity(&self) -> Name {
        self.name
    }

    /// It keeps the schedule, which the provider has already allowed.
    fn stand_in(&self) -> io::Result<Self> {
        let name = Name::new(&hex::encode(&key::generate()?.0[..16])).expect("32 digits are a name");
        let mut schedule = self.schedule;
        if let Schedule::Exchange(exchange) = &mut schedule {
            exchange.nameable = false;
        }
        Ok(Self { name, schedule })
    }
}

#[derive(Clone, Copy)]
enum Tenure {
    /// By the member with this index in the caller's list.
    Held(u32),
    Vacated(Instant),
}

#[derive(Clone)]
pub(crate) struct Roster<T>(Vec<(T, Tenure)>);

impl<T: Member> Roster<T> {
    pub(crate) fn new(members: &[T]) -> Self {
        Self((0..).zip(members).map(|(index, &member)| (member, Tenure::Held(index))).collect())
    }

    /// The list to install.
    pub(crate) fn places(&self) -> Vec<T> {
        self.0.iter().map(|&(member, _)| member).collect()
    }

    /// The index in the caller's list of the member at a place, unless it has left. A place that is not on the
    /// roster was given out by an earlier program on the same device.
    pub(crate) fn index(&self, place: u32) -> Option<u32> {
        match self.0.get(place as usize) {
            Some(&(_, Tenure::Held(index))) => Some(index),
            Some((_, Tenure::Vacated(_))) => None,
            None => ((place as usize) < T::MOST).then_some(place),
        }
    }

    /// The roster of `members` that follows this one.
    pub(crate) fn next(&self, members: &[T], now: Instant) -> io::Result<Self> {
        let mut newcomers = BTreeMap::new();
        for (index, &member) in (0..).zip(members) {
            newcomers.entry(member.identity()).or_insert((index, member));
        }
        let (mut places, mut vacancies) = (Vec::new(), Vec::new());
        for &(old, tenure) in &self.0 {
            let place = match (newcomers.remove(&old.identity()), tenure) {
                (Some((index, member)), _) => (member, Tenure::Held(index)),
                (None, Tenure::Held(_)) => (old.stand_in()?, Tenure::Vacated(now)),
                (None, Tenure::Vacated(_)) => (old, tenure),
            };
            if let Tenure::Vacated(since) = place.1 {
                vacancies.push((since, places.len()));
            }
            places.push(place);
        }

        vacancies.sort_unstable();
        let mut vacancies = vacancies.into_iter().peekable();
        let mut newcomers: Vec<_> = newcomers.into_values().collect();
        newcomers.sort_unstable_by_key(|&(index, _)| index);
        for (index, member) in newcomers {
            let is_full = places.len() >= T::MOST;
            match vacancies.next_if(|&(since, _)| is_full || now >= since + REST) {
                Some((_, place)) => places[place] = (member, Tenure::Held(index)),
                None if is_full => return Err(io_error(Error::TooMany)),
                None => places.push((member, Tenure::Held(index))),
            }
        }
        Ok(Self(places))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Member for u8 {
        const MOST: usize = 4;
        type Identity = Self;

        fn identity(&self) -> Self {
            *self
        }

        fn stand_in(&self) -> io::Result<Self> {
            Ok(b'-')
        }
    }

    #[test]
    fn members_keep_their_places_and_vacancies_rest() {
        let now = Instant::now();
        let roster = Roster::new(b"abc").next(b"cb", now).unwrap();
        assert_eq!(roster.places(), b"-bc");
        assert_eq!([0, 1, 2, u32::MAX].map(|place| roster.index(place)), [None, Some(1), Some(0), None]);
        assert_eq!(roster.next(b"dcb", now).unwrap().places(), b"-bcd");
        assert_eq!(roster.next(b"dcb", now + REST).unwrap().places(), b"dbc");
        assert_eq!(roster.next(b"dec", now).unwrap().places(), b"e-cd");
        assert!(roster.next(b"bcdef", now).is_err());
    }
}
