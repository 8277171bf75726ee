//! One leased class for a site whose pages load other objects.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use pacer_abi::{Class, MICROS, MILLIS, Name, Nanos, Schedule, Steady};
use pacer_config::ClassSet;
use pacer_schedule::{LeaseGoal, SteadyClass, capacity_of};

use crate::command::Goal;
use crate::page_load::PageLoad;
use crate::replay::Visit;
use crate::report::Group;

/// The quickest spacing up, as a multiple of the quickest one down.
const UP_RATIO: u64 = 8;
/// How many times as long as at the top speed the mean page load may take.
const SLOWDOWN: f64 = 1.25;

/// The class `default`, fitted to the pages among the loads. Of the user's `own` classes, it heeds the cell size.
pub(crate) fn fit(loads: &[PageLoad<'_>], own: &ClassSet, goal: &Goal) -> Result<ClassSet> {
    let has_pages = loads.iter().any(PageLoad::is_page);
    let fitted = loads.iter().filter(|load| load.is_page() || !has_pages);
    let visits: Vec<_> = fitted.map(|load| Visit { load, round_trip: goal.round_trip }).collect();
    let capacity = capacity(own, goal);
    let spacing = goal.least_spacing(capacity).next_multiple_of(MICROS);
    let goal = LeaseGoal {
        fastest: SteadyClass::plain(Steady::new(spacing, UP_RATIO * spacing), capacity),
        slowdown: SLOWDOWN,
        renewals: usize::try_from(visits.len() as u64 * goal.overruns_ppm / 1_000_000)?,
    };
    let class = goal.fit(&visits.iter().collect::<Vec<_>>());
    let class = class.context("the loads outlast any lease; raise --top-speed or --overrun-rate")?;
    let mut set = ClassSet::default();
    set.push(Class { name: Name::DEFAULT, schedule: Schedule::Steady(class.schedule) }, class.options);
    Ok(set)
}

fn capacity(classes: &ClassSet, goal: &Goal) -> u64 {
    capacity_of(classes.options_of(Name::DEFAULT).cell_size.map_or(goal.cell_size, usize::from))
}

/// The class `default` as it will be served, with the user's changes.
pub(crate) struct Leased {
    class: SteadyClass,
    round_trip: Nanos,
}

impl Leased {
    pub(crate) fn new(classes: &ClassSet, goal: &Goal) -> Result<Self> {
        let default = classes.iter().find(|(class, _)| class.name == Name::DEFAULT);
        let Some((
            Class { schedule: Schedule::Steady(schedule @ Steady { lease: Some(_), .. }), .. },
            options,
        )) = default
        else {
            bail!(
                "class `default` is no longer steady with a lease; undo that change, or give another --out"
            );
        };
        Ok(Self {
            class: SteadyClass { schedule, options, capacity: capacity(classes, goal) },
            round_trip: goal.round_trip,
        })
    }

    /// What an observer learns of a load.
    pub(crate) fn group(&self, load: &PageLoad<'_>) -> Group {
        Group::Leases(self.class.leases(&Visit { load, round_trip: self.round_trip }))
    }

    /// A silence that no lease has in it.
    pub(crate) fn gap(&self) -> Duration {
        let (Steady { spacing, up_spacing, .. }, options) = (self.class.schedule, self.class.options);
        Duration::from_nanos(
            2 * options.phases.slowest(spacing).max(options.up_phases.slowest(up_spacing)) + 150 * MILLIS,
        )
    }
}
