//! Keeps each class's index stable across reconfigurations.
//!
//! The shaper, running exchanges and the trace know a class by its index in the installed list. So a class that
//! stays keeps its index, and one that is removed is replaced by a tombstone that nobody can name.

use std::collections::BTreeMap;
use std::io;
use std::time::{Duration, Instant};

use pacer_abi::{Class, MAX_CLASSES, Name, Schedule};
use pacer_config::{ClassSet, key};
use pacer_core::Error;

use crate::error::io_error;

/// A freed index is not reused for this long, so that its exchanges can end, unless the table is full.
const REUSE_DELAY: Duration = Duration::from_secs(60);

/// The class at each index and, for a tombstone, when the index was freed.
pub(crate) struct ClassTable(Vec<(Class, Option<Instant>)>);

impl ClassTable {
    pub(crate) fn new(classes: &[Class]) -> Self {
        Self(classes.iter().map(|&class| (class, None)).collect())
    }

    /// `set`, with its classes in this table's order and the tombstones among them.
    pub(crate) fn arrange(&self, set: &ClassSet) -> ClassSet {
        let mut arranged = set.clone();
        arranged.classes = self.classes();
        arranged
    }

    fn classes(&self) -> Vec<Class> {
        self.0.iter().map(|&(class, _)| class).collect()
    }

    /// The table that holds `classes`, each at the index that it has in this one.
    pub(crate) fn next(&self, classes: &[Class], now: Instant) -> io::Result<Self> {
        let mut unplaced = BTreeMap::new();
        for class in classes {
            unplaced.entry(class.name).or_insert(*class);
        }
        let (mut entries, mut free) = (Vec::new(), Vec::new());
        for &(old, freed) in &self.0 {
            let entry = match (unplaced.remove(&old.name), freed) {
                (Some(class), _) => (class, None),
                (None, None) => (tombstone(&old)?, Some(now)),
                (None, Some(_)) => (old, freed),
            };
            free.extend(entry.1.map(|since| (since, entries.len())));
            entries.push(entry);
        }

        free.sort_unstable();
        let mut free = free.into_iter().peekable();
        for class in classes.iter().filter_map(|class| unplaced.remove(&class.name)) {
            let is_full = entries.len() >= MAX_CLASSES;
            match free.next_if(|&(since, _)| is_full || now >= since + REUSE_DELAY) {
                Some((_, index)) => entries[index] = (class, None),
                None if is_full => return Err(io_error(Error::TooMany)),
                None => entries.push((class, None)),
            }
        }
        Ok(Self(entries))
    }
}

/// A class with a random name. It keeps the old schedule, which the provider has already allowed.
fn tombstone(class: &Class) -> io::Result<Class> {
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
    fn classes_keep_their_indices_and_a_freed_index_waits() {
        let classes = |letters: &str| letters.chars().map(|letter| class(&letter)).collect::<Vec<_>>();
        let letters = |table: &ClassTable| -> String {
            let names = table.classes().into_iter().map(|class| class.name.to_string());
            names.map(|name| name.parse().unwrap_or('-')).collect()
        };
        let now = Instant::now();
        let table = ClassTable::new(&classes("abc")).next(&classes("cb"), now).unwrap();
        assert_eq!(letters(&table), "-bc");
        assert_eq!(letters(&table.next(&classes("dcb"), now).unwrap()), "-bcd");
        assert_eq!(letters(&table.next(&classes("dcb"), now + REUSE_DELAY).unwrap()), "dbc");

        let many: Vec<_> = (0..=MAX_CLASSES).map(|number| class(&number)).collect();
        assert_eq!(table.next(&many[1..], now).unwrap().classes().len(), MAX_CLASSES);
        assert!(table.next(&many, now).is_err());
    }
}
