//! Choosing schedules.

use anyhow::{Context, Result};
use pacer_abi::{Class, Exchange, MICROS, Nanos, Phases, SECONDS, Schedule};
use pacer_config::ClassSet;
use serde::Serialize;

use crate::log::Header;
use crate::sample::exchange;
use crate::{Model, Sample, Server};

/// How many delays are tried at each spacing.
const DELAYS: u64 = 96;
/// How many times the spacing is doubled, at most.
const DOUBLINGS: u32 = 10;
/// A schedule with fewer cells is preferred if it is longer than the shortest by at most 1/SLACK.
const SLACK: u64 = 100;

/// How to choose a schedule.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Recipe {
    /// The shortest schedule on which the log, replayed, keeps to the overrun rate
    Replay,
    /// The 99th percentile of the delay, the 90th of the spacing, and the most cells plus 10%
    Paper,
}

/// What schedules are fitted for.
#[derive(Clone, Copy, Debug)]
pub struct Goal {
    /// The guest.
    pub model: Model,
    /// The share of responses that may overrun, in parts per million.
    pub overruns_ppm: u64,
    /// The least spacing, from the top speed.
    pub least_spacing: Nanos,
    /// In a steady class, a longer silence ends a load.
    pub idle: Nanos,
    /// How many times as long as in the log the mean load may take.
    pub slowdown: f64,
}

impl Goal {
    /// With the command's defaults for steady classes.
    pub const fn new(model: Model, overruns_ppm: u64, least_spacing: Nanos) -> Self {
        Self { model, overruns_ppm, least_spacing, idle: SECONDS, slowdown: 2.0 }
    }

    /// The same goal for one of a server's classes, whose cells may have a size of their own.
    pub(crate) fn in_class(&self, server: &Server, number: usize) -> Self {
        if server.options(number).cell_size.is_none() {
            return *self;
        }
        let capacity = server.capacity(number);
        let least_spacing = (self.least_spacing * capacity).div_ceil(self.model.capacity);
        Self { model: Model { capacity, ..self.model }, least_spacing, ..*self }
    }

    /// How many of `count` samples may overrun. A bound that `k` of `n` samples exceed is exceeded by a new one
    /// with probability `(k + 1) / (n + 1)`. `None` if they are too few for any bound.
    pub(crate) fn allowance(&self, count: usize) -> Option<usize> {
        usize::try_from(self.overruns_ppm * (count as u64 + 1) / 1_000_000).ok()?.checked_sub(1)
    }
}

/// A response, with its client's class.
pub(crate) type Case<'a> = (&'a Sample, Exchange);

/// The recorded classes, with each that `samples` show in use fitted to them. `tick` is called for each class.
pub fn fit(
    recorded: &[Class],
    samples: &[&Sample],
    recipe: Recipe,
    goal: &Goal,
    tick: impl Fn(),
) -> Result<Vec<Class>> {
    let server = Header { capacity: goal.model.capacity, classes: recorded.to_vec() }.into();
    Ok(fit_exchanges(&server, samples, recipe, goal, tick)?.classes)
}

/// Like [`fit`], for all that is known of the server. A fitted response has no phases.
pub(crate) fn fit_exchanges(
    server: &Server,
    samples: &[&Sample],
    recipe: Recipe,
    goal: &Goal,
    tick: impl Fn(),
) -> Result<ClassSet> {
    let mut set = server.classes.clone();
    for (number, class) in set.classes.iter_mut().enumerate() {
        if let Schedule::Exchange(client) = &mut class.schedule {
            let own: Vec<_> = samples.iter().copied().filter(|sample| sample.client == number).collect();
            let has_phases = !server.options(number).up_phases.is_empty();
            fit_request(client, &own, has_phases, &goal.in_class(server, number));
        }
    }
    let mapped = server.mapped();
    let all: Vec<_> = (0..mapped.len()).map(|number| cases(&set.classes, samples, number)).collect();
    let pool: Vec<_> =
        all.iter().zip(&mapped).filter(|(_, mapped)| **mapped).flat_map(|(own, _)| own).copied().collect();
    for (number, own) in all.iter().enumerate() {
        tick();
        let Some(mut class) = exchange(&set.classes, number) else { continue };
        let goal = &goal.in_class(server, number);
        let mut least = Least { delay: earliest(server, &set.classes, number), cells: 1 };
        class.delay = class.delay.max(least.delay);
        if mapped[number] {
            least.cells = class.cells.into();
            if let Some(start) = mapped_start(own, &pool, least.cells, goal) {
                least.delay = least.delay.max(start);
                class.delay = least.delay;
            }
        }
        let fitted = match recipe {
            Recipe::Replay => shortest(own, least, goal.allowance(own.len()).unwrap_or(0), goal),
            Recipe::Paper => percentiles(own, least, goal),
        };
        let Class { name, schedule } = &mut set.classes[number];
        if let Some(Slots { delay, spacing, cells }) = fitted {
            (class.delay, class.spacing, class.cells) = (delay, spacing, saturate(cells));
            set.options.entry(*name).and_modify(|options| options.phases = Phases::NONE);
        }
        *schedule = Schedule::Exchange(class);
        let fitted = set.classes[number];
        fitted
            .validate()
            .with_context(|| format!("the traffic of class `{}` needs a steady class", fitted.name))?;
    }
    keep_alike(server, &mapped, &mut set.classes);
    Ok(set)
}

/// `pacer cluster` gives `default` the slots of its smallest class, so that an exchange in which nothing is named looks like a
/// small file. Two mapped classes that looked alike in that way get slots that suit both.
fn keep_alike(server: &Server, mapped: &[bool], fitted: &mut [Class]) {
    let slots = |classes: &[Class], number| {
        exchange(classes, number).map(|class| (class.delay, class.spacing, class.cells))
    };
    let recorded = &server.header.classes;
    let mapped = || (0..recorded.len()).filter(|&number| mapped[number]);
    for client in mapped().filter(|&number| exchange(recorded, number).is_some_and(|class| !class.nameable)) {
        let twins: Vec<_> =
            mapped().filter(|&other| slots(recorded, other) == slots(recorded, client)).collect();
        // Classes that all had one generous guess were not meant to stay alike.
        let [_, _] = twins[..] else { continue };
        let all = twins.iter().filter_map(|&twin| slots(fitted, twin));
        let Some(most) = all.reduce(|a, b| (a.0.max(b.0), a.1.max(b.1), a.2.max(b.2))) else { continue };
        for twin in twins {
            if let Schedule::Exchange(class) = &mut fitted[twin].schedule {
                (class.delay, class.spacing, class.cells) = most;
            }
        }
    }
}

/// The least delay at which each client class that could name this class still can.
pub(crate) fn earliest(server: &Server, fitted: &[Class], number: usize) -> Nanos {
    let recorded = &server.header.classes;
    let could_name = |other| {
        exchange(recorded, other).zip(exchange(recorded, number)).is_some_and(|(a, b)| a.may_name(&b))
    };
    let clients = (0..fitted.len()).filter(|&other| other == number || could_name(other));
    clients.filter_map(|other| exchange(fitted, other)?.indicator_at).max().unwrap_or(0)
}

/// The delay of a mapped class. A file that fills it can miss no slot, though the log may show only small responses.
///
/// How soon a server begins to answer depends little on the file. So a class with too few responses of its own also keeps to
/// the rate on the `pool`, which holds those of all mapped classes.
fn mapped_start(own: &[Case<'_>], pool: &[Case<'_>], cells: u64, goal: &Goal) -> Option<Nanos> {
    let quantile = |cases: &[Case<'_>]| {
        let whole = cases.iter().filter(|(sample, _)| !sample.censored);
        let mut starts: Vec<_> = whole
            .map(|(sample, client)| goal.model.start(sample, client, goal.least_spacing, cells))
            .collect();
        let allowance = goal.allowance(cases.len()).unwrap_or(0).saturating_sub(cases.len() - starts.len());
        upper_quantile(&mut starts, allowance)
    };
    let pooled = goal.allowance(own.len()).is_none().then(|| quantile(pool)).flatten();
    quantile(own).max(pooled).map(|start| start.next_multiple_of(MICROS))
}

/// The responses in a class. An exchange without one fits any schedule, and would only dilute the rate.
pub(crate) fn cases<'a>(classes: &[Class], samples: &[&'a Sample], number: usize) -> Vec<Case<'a>> {
    (samples.iter().filter(|sample| sample.class == number && (sample.censored || !sample.writes.is_empty())))
        .filter_map(|&sample| Some((sample, exchange(classes, sample.client)?)))
        .collect()
}

/// The shortest schedule on which no more of the cases overrun than on `baseline`.
pub(crate) fn as_reliable_as(baseline: Exchange, cases: &[Case<'_>], goal: &Goal) -> Option<Exchange> {
    let allowance =
        cases.iter().filter(|(sample, client)| !goal.model.carries(sample, client, &baseline)).count();
    let delay = cases.iter().filter_map(|(_, client)| client.indicator_at).max().unwrap_or(0);
    let Slots { delay, spacing, cells } = shortest(cases, Least { delay, cells: 1 }, allowance, goal)?;
    let class = Exchange { delay, spacing, cells: saturate(cells), ..baseline };
    Class { schedule: Schedule::Exchange(class), ..Class::default() }.validate().ok().map(|()| class)
}

/// Sizes a client's request slots, unless its user has given them phases. Also reads its indicator as early as half of the
/// overrun rate allows.
fn fit_request(client: &mut Exchange, samples: &[&Sample], has_phases: bool, goal: &Goal) {
    let Some(largest) = samples.iter().map(|sample| sample.request).max() else { return };
    if !has_phases {
        client.request_cells = saturate((largest + largest / 10) / goal.model.capacity + 1);
    }
    let due = |sample: &&Sample| {
        Some((sample.indicator? + goal.model.lead).saturating_sub(goal.model.anchor(sample, client)))
    };
    let mut times: Vec<_> = samples.iter().filter_map(due).collect();
    let late = goal.allowance(times.len()).unwrap_or(0) / 2;
    if let Some(time) = upper_quantile(&mut times, late) {
        client.indicator_at = Some(time.next_multiple_of(MICROS));
    }
}

/// What a schedule must have, whatever its responses need.
#[derive(Clone, Copy)]
struct Least {
    delay: Nanos,
    cells: u64,
}

#[derive(Clone, Copy)]
struct Slots {
    delay: Nanos,
    spacing: Nanos,
    cells: u64,
}

impl Slots {
    fn duration(&self) -> Nanos {
        (self.cells - 1).saturating_mul(self.spacing).saturating_add(self.delay)
    }
}

/// The recipe of the paper's section 5.4. The cells of one write have no time between them.
fn percentiles(cases: &[Case<'_>], least: Least, goal: &Goal) -> Option<Slots> {
    let model = &goal.model;
    let (mut delays, mut gaps, mut all_gaps, mut most) = (Vec::new(), Vec::new(), 0, 0);
    for (sample, client) in cases.iter().filter(|(sample, _)| !sample.censored) {
        delays.push((sample.writes.first()?.0 + model.lead).saturating_sub(model.anchor(sample, client)));
        gaps.extend(sample.writes.windows(2).map(|pair| pair[1].0.saturating_sub(pair[0].0)));
        all_gaps += sample.writes.iter().map(|&(_, bytes)| model.cells(bytes)).sum::<u64>() - 1;
        most = most.max(model.cells(sample.response()));
    }
    let late = delays.len() / 100;
    let delay = upper_quantile(&mut delays, late)?;
    let spacing = upper_quantile(&mut gaps, usize::try_from(all_gaps / 10).ok()?).unwrap_or(0);
    Some(Slots {
        delay: delay.max(least.delay).next_multiple_of(MICROS),
        spacing: spacing.max(goal.least_spacing).next_multiple_of(MICROS),
        cells: (most + most.div_ceil(10)).max(least.cells),
    })
}

/// Tries delays and spacings, each with the fewest cells that let no more than `allowance` overrun.
///
/// There is always room for the largest response: otherwise the overruns would all fall on one page, which would fail every time.
fn shortest(cases: &[Case<'_>], least: Least, allowance: usize, goal: &Goal) -> Option<Slots> {
    let (model, earliest) = (&goal.model, least.delay);
    let whole = cases.iter().filter(|(sample, _)| !sample.censored);
    let largest = whole.map(|(sample, _)| model.cells(sample.response())).max()?.max(least.cells);
    let with = |delay, spacing| {
        let mut needs: Vec<_> =
            cases.iter().filter_map(|(sample, client)| model.slots(sample, client, delay, spacing)).collect();
        let left = allowance.saturating_sub(cases.len() - needs.len());
        Some(Slots { delay, spacing, cells: upper_quantile(&mut needs, left)?.max(largest) })
    };
    let tolerable = |tried: &[Slots]| {
        tried.iter().map(Slots::duration).min().map(|least| least.saturating_add(least / SLACK))
    };

    let least_spacing = goal.least_spacing.next_multiple_of(MICROS);
    let span = with(earliest, least_spacing)?.duration() - earliest;
    let mut tried = Vec::new();
    for doubling in 0..=DOUBLINGS {
        let delays = (0..=DELAYS).map(|step| earliest + (span / DELAYS * step).next_multiple_of(MICROS));
        let row: Vec<_> = delays.filter_map(|delay| with(delay, least_spacing << doubling)).collect();
        if tolerable(&tried).is_some_and(|limit| row.iter().all(|slots| slots.duration() > limit)) {
            break;
        }
        tried.extend(row);
    }
    let limit = tolerable(&tried)?;
    let best = tried.into_iter().filter(|s| s.duration() <= limit).min_by_key(|s| (s.cells, s.duration()))?;
    // A schedule that only just carries the slowest response so far would not carry a slightly slower one.
    let headroom = if allowance == 0 { (best.duration() / 10).next_multiple_of(MICROS) } else { 0 };
    Some(Slots { delay: best.delay + headroom, ..best })
}

/// The least value that no more than `above` of them exceed, if there are more than that.
pub(crate) fn upper_quantile(values: &mut [u64], above: usize) -> Option<u64> {
    let rank = values.len().checked_sub(above + 1)?;
    Some(*values.select_nth_unstable(rank).1)
}

/// A count that is too large becomes `u32::MAX`, which the class's validation refuses.
fn saturate(count: u64) -> u32 {
    count.try_into().unwrap_or(u32::MAX)
}
