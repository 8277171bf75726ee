//! Fitting a whole log, and judging the result on exchanges that it was not fitted to.

use anyhow::{Context, Result, bail};
use pacer_abi::{Class, ClassOptions, Exchange, Nanos, Phases, Release, Schedule};
use pacer_config::ClassSet;
use pacer_profiler::progress;
use serde::Serialize;

use crate::fit::{Case, as_reliable_as, cases, earliest, fit_exchanges};
use crate::load::steady;
use crate::log::Header;
use crate::replay::Timetable;
use crate::sample::exchange;
use crate::{Goal, LeaseProfile, Recipe, Recording, Server, SteadyClass, early_start};

/// The fitted classes, and how well each does.
#[derive(Debug, Serialize)]
pub struct Profile {
    /// The recipe that made the classes.
    pub recipe: Recipe,
    /// The share of responses that may overrun.
    pub overrun_rate: f64,
    /// The bytes of a flow in one cell.
    pub cell_capacity: u64,
    /// Records that the server dropped.
    pub dropped_records: u64,
    /// Exchanges that the log shows only in part, which were left out.
    pub incomplete: u64,
    /// The classes that had responses.
    pub classes: Vec<ClassProfile>,
    /// The steady classes that had page loads.
    pub leases: Vec<LeaseProfile>,
    /// What the user should know before relying on them.
    pub warnings: Vec<String>,
    /// Every class, fitted or not, [without its options](ClassOptions::flatten).
    #[serde(skip)]
    pub fitted: Vec<Class>,
}

/// One class that had responses.
#[derive(Debug, Serialize)]
pub struct ClassProfile {
    /// Its number in the log.
    #[serde(skip)]
    pub number: usize,
    /// Its name.
    pub name: String,
    /// Its responses.
    pub responses: usize,
    /// Those that an overrun cut short. They count as overruns of every schedule.
    pub censored: usize,
    /// The schedule that it had.
    pub recorded: Shape,
    /// The schedule fitted to all of its responses.
    pub fitted: Shape,
    /// The default recipe on the responses that were held out, if there are enough to divide.
    pub replay: Option<Trial>,
    /// The paper's recipe on the same.
    pub paper: Option<Trial>,
    /// The default recipe, allowed only the overruns that the paper's has on the responses that both are fitted to.
    pub replay_at_papers_rate: Option<Trial>,
}

/// A schedule's figures.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Shape {
    /// From the anchor to the first slot.
    pub delay_ns: Nanos,
    /// Between slots.
    pub spacing_ns: Nanos,
    /// Response slots.
    pub cells: u32,
    /// Request slots.
    pub request_cells: u32,
    /// From the anchor to the last slot.
    pub duration_ns: Nanos,
}

impl Shape {
    fn new(Exchange { delay, spacing, cells, request_cells, .. }: Exchange, phases: Phases) -> Self {
        let duration_ns = Timetable { delay, phases, spacing }.time_of(cells.saturating_sub(1).into());
        Self { delay_ns: delay, spacing_ns: spacing, cells, request_cells, duration_ns }
    }
}

impl From<Exchange> for Shape {
    fn from(class: Exchange) -> Self {
        Self::new(class, Phases::NONE)
    }
}

/// A schedule that was fitted to two thirds of the responses, replayed on the rest.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Trial {
    /// The schedule.
    #[serde(flatten)]
    pub shape: Shape,
    /// The responses that it was judged on.
    pub held_out: usize,
    /// Those that overran.
    pub overruns: usize,
}

impl Profile {
    /// Fits and judges. [`with_classes`](Self::with_classes) also gives the phases, with which a lease costs less.
    pub fn new(recording: &Recording, recipe: Recipe, goal: &Goal) -> Result<Self> {
        Ok(Self::fit(recording, &recording.header.clone().into(), recipe, goal)?.0)
    }

    /// Fits and judges, and also returns all of the server's classes, fitted or not, with their options.
    pub fn with_classes(
        recording: &Recording,
        server: &Server,
        recipe: Recipe,
        goal: &Goal,
    ) -> Result<(Self, ClassSet)> {
        let (mut profile, mut set) = Self::fit(recording, server, recipe, goal)?;
        let samples: Vec<_> = recording.samples.iter().collect();
        for ClassProfile { number, fitted, .. } in
            profile.classes.iter_mut().filter(|_| recipe == Recipe::Replay)
        {
            let (own, goal) = (cases(&set.classes, &samples, *number), goal.in_class(server, *number));
            if own.iter().all(|(_, client)| client.release == Release::Immediate)
                && let Some(flat) = exchange(&set.classes, *number)
                && let Some((class, phases)) =
                    early_start::fit(flat, &own, earliest(server, &set.classes, *number), &goal)
            {
                let mut options = server.options(*number);
                options.phases = phases;
                replace(&mut set, *number, Schedule::Exchange(class), options);
                *fitted = Shape::new(class, phases);
            }
        }
        Ok((profile, set))
    }

    fn fit(recording: &Recording, server: &Server, recipe: Recipe, goal: &Goal) -> Result<(Self, ClassSet)> {
        let recorded = &server.classes.classes;
        let all: Vec<_> = recording.samples.iter().collect();
        let (held_out, training) = divide(&all);
        let bar = progress("fitting", 3 * recorded.len() as u64);
        let fit = |samples, recipe| fit_exchanges(server, samples, recipe, goal, || bar.inc(1));
        let mut set = fit(&all, recipe)?;
        let leases = fit_leases(recording, server, goal, &mut set)?;
        let fitted = set.flatten();
        // A recipe that finds no valid class has no trial.
        let [by_replay, by_paper] = [Recipe::Replay, Recipe::Paper]
            .map(|recipe| fit(&training, recipe).ok().map(|set| set.flatten()));

        let describe = |number: usize| {
            let goal = &goal.in_class(server, number);
            let own = Some(cases(&fitted, &all, number)).filter(|own| !own.is_empty())?;
            let was_fitted = cases(recorded, &training, number).iter().any(|(sample, _)| !sample.censored);
            let entry = |classes: &Option<Vec<Class>>| {
                let classes = classes.as_ref().filter(|_| was_fitted)?;
                let unseen = Some(cases(classes, &held_out, number)).filter(|unseen| !unseen.is_empty())?;
                Some((exchange(classes, number)?, unseen))
            };
            let replay = entry(&by_replay).map(|(class, unseen)| judge(class, &unseen, goal));
            let paper = entry(&by_paper);
            Some(ClassProfile {
                number,
                name: recorded[number].name.to_string(),
                responses: own.len(),
                censored: own.iter().filter(|(sample, _)| sample.censored).count(),
                recorded: Shape::new(exchange(recorded, number)?, server.options(number).phases),
                fitted: exchange(&fitted, number)?.into(),
                replay,
                paper: paper.as_ref().map(|(class, unseen)| judge(*class, unseen, goal)),
                replay_at_papers_rate: paper.and_then(|(baseline, unseen)| {
                    let seen = cases(by_paper.as_ref()?, &training, number);
                    Some(judge(as_reliable_as(baseline, &seen, goal)?, &unseen, goal))
                }),
            })
        };
        let classes: Vec<_> = (0..recorded.len()).filter_map(describe).collect();
        if leases.is_empty() && classes.iter().all(|class| class.censored == class.responses) {
            bail!("{}", explain_no_samples(recording));
        }
        let mut profile = Self {
            recipe,
            overrun_rate: goal.overruns_ppm as f64 / 1e6,
            cell_capacity: goal.model.capacity,
            dropped_records: recording.dropped_records,
            incomplete: recording.incomplete,
            classes,
            leases,
            warnings: Vec::new(),
            fitted,
        };
        profile.warnings = profile.fit_warnings(&server.mapped(), goal);
        Ok((profile, set))
    }

    fn fit_warnings(&self, mapped: &[bool], goal: &Goal) -> Vec<String> {
        let mut fit_warnings = Vec::new();
        if self.dropped_records > 0 || self.incomplete > 0 {
            fit_warnings.push(format!(
                "left out {} exchanges that the log shows only in part; the server dropped {} records",
                self.incomplete, self.dropped_records
            ));
        }
        let enough = 1_000_000u64.div_ceil(goal.overruns_ppm.max(1)) - 1;
        for LeaseProfile { name, loads, recorded, .. } in &self.leases {
            if goal.allowance(*loads).is_none() {
                fit_warnings.push(format!(
                    "class `{name}` had {loads} page loads; record {enough} or more, each after a pause longer than \
                     --idle, to vouch for the overrun rate"
                ));
            }
            if recorded.lease_ns.is_none() {
                fit_warnings
                    .push(format!("class `{name}` now has a lease, which shows when each page load starts"));
            }
        }
        let pooled: usize =
            self.classes.iter().filter(|class| mapped[class.number]).map(|class| class.responses).sum();
        if mapped.contains(&true) && goal.allowance(pooled).is_none() {
            fit_warnings.push(format!(
                "the mapped classes had {pooled} responses in all; record {enough} or more to vouch for the overrun rate"
            ));
        }
        for (number, class) in self.fitted.iter().enumerate() {
            let (Some(schedule), name) = (exchange(&self.fitted, number), class.name) else { continue };
            match self.classes.iter().find(|class| class.number == number) {
                None if mapped[number] => {}
                None => fit_warnings
                    .push(format!("class `{name}` had no responses, so it keeps its response slots")),
                Some(class) if class.censored > goal.allowance(class.responses).unwrap_or(0) => {
                    fit_warnings.push(format!(
                        "class `{name}` will miss the overrun rate: {} of its {} responses overran while they \
                         were recorded, so their needs are unknown; {EXTEND}",
                        class.censored, class.responses
                    ));
                }
                Some(class) if !mapped[number] && goal.allowance(class.responses).is_none() => fit_warnings.push(format!(
                    "class `{name}` had {} responses; record {enough} or more to vouch for the overrun rate",
                    class.responses
                )),
                Some(_) => {}
            }
            if schedule.extend > Some(Exchange::SMALL_LEAK_BUDGET) {
                fit_warnings.push(format!(
                    "class `{name}` still has overrun = \"extend\" with a large budget, which shows each overrun on \
                     the wire; lower `leak_budget` when profiling is over"
                ));
            }
        }
        fit_warnings
    }
}

/// Fits each steady class that had loads.
fn fit_leases(
    recording: &Recording,
    server: &Server,
    goal: &Goal,
    set: &mut ClassSet,
) -> Result<Vec<LeaseProfile>> {
    let mut leases = Vec::new();
    for (number, &Class { name, .. }) in server.classes.classes.iter().enumerate() {
        let Some(schedule) = steady(&server.classes.classes, number) else { continue };
        let goal = &goal.in_class(server, number);
        let recorded =
            SteadyClass { schedule, options: server.options(number), capacity: goal.model.capacity };
        let header = Header { capacity: server.capacity(number), classes: recording.header.classes.clone() };
        let loads = recording.steady.loads(&header, number, goal.idle);
        if !loads.0.is_empty() {
            let (fitted, profile) = LeaseProfile::new(name, &recorded, loads, goal)
                .with_context(|| format!("the loads of class `{name}` outlast any lease; lower --idle"))?;
            replace(set, number, Schedule::Steady(fitted.schedule), fitted.options);
            leases.push(profile);
        }
    }
    Ok(leases)
}

fn replace(set: &mut ClassSet, number: usize, schedule: Schedule, options: ClassOptions) {
    set.classes[number].schedule = schedule;
    set.options.insert(set.classes[number].name, options);
}

const EXTEND: &str = "record again with more `cells` and a longer `delay`, or with overrun = \"extend\"";

fn explain_no_samples(recording: &Recording) -> String {
    if recording.samples.iter().any(|sample| sample.censored) {
        format!("every response overran, so none shows what it needs; {EXTEND}")
    } else if !recording.steady.is_empty() {
        "it holds no whole page load, with bytes in both directions; load pages while `pacer serve --record` runs"
            .into()
    } else {
        "it holds no whole response; send requests through the tunnel while `pacer serve --record` runs"
            .into()
    }
}

/// A third of the samples, and the rest. The golden ratio keeps the choice out of step with any cycle of pages.
pub(crate) fn divide<'a, T>(samples: &[&'a T]) -> (Vec<&'a T>, Vec<&'a T>) {
    let (mut third, mut rest) = (Vec::new(), Vec::new());
    for (place, &sample) in (1u64..).zip(samples) {
        let is_held_out = place.wrapping_mul(0x9e37_79b9_7f4a_7c15) < u64::MAX / 3;
        if is_held_out { &mut third } else { &mut rest }.push(sample);
    }
    (third, rest)
}

fn judge(class: Exchange, cases: &[Case<'_>], goal: &Goal) -> Trial {
    let overruns =
        cases.iter().filter(|(sample, client)| !goal.model.carries(sample, client, &class)).count();
    Trial { shape: class.into(), held_out: cases.len(), overruns }
}
