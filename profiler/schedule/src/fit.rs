//! Choosing schedules.

use anyhow::{Context, Result};
use pacer_abi::{Class, Exchange, MICROS, Nanos, SECONDS, Schedule};
use serde::Serialize;

use crate::sample::exchange;
use crate::{Model, Sample};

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
    let mut classes = recorded.to_vec();
    for (number, class) in classes.iter_mut().enumerate() {
        if let Schedule::Exchange(client) = &mut class.schedule {
            let own: Vec<_> = samples.iter().copied().filter(|sample| sample.client == number).collect();
            fit_request(client, &own, goal);
        }
    }
    for number in 0..classes.len() {
        tick();
        let (Some(before), Some(mut class)) = (exchange(recorded, number), exchange(&classes, number)) else {
            continue;
        };
        // Each client class that could name this class must still be able to.
        let earliest = (0..classes.len())
            .filter(|&other| {
                other == number || exchange(recorded, other).is_some_and(|c| c.may_name(&before))
            })
            .filter_map(|other| exchange(&classes, other)?.indicator_at)
            .max()
            .unwrap_or(0);
        let cases = cases(&classes, samples, number);
        let fitted = match recipe {
            Recipe::Replay => shortest(&cases, earliest, goal.allowance(cases.len()).unwrap_or(0), goal),
            Recipe::Paper => percentiles(&cases, earliest, goal),
        };
        class.delay = class.delay.max(earliest);
        if let Some(Slots { delay, spacing, cells }) = fitted {
            (class.delay, class.spacing, class.cells) = (delay, spacing, saturate(cells));
        }
        let fitted = &mut classes[number];
        fitted.schedule = Schedule::Exchange(class);
        fitted
            .validate()
            .with_context(|| format!("the traffic of class `{}` needs a steady class", fitted.name))?;
    }
    Ok(classes)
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
    let earliest = cases.iter().filter_map(|(_, client)| client.indicator_at).max().unwrap_or(0);
    let Slots { delay, spacing, cells } = shortest(cases, earliest, allowance, goal)?;
    let class = Exchange { delay, spacing, cells: saturate(cells), ..baseline };
    Class { schedule: Schedule::Exchange(class), ..Class::default() }.validate().ok().map(|()| class)
}

/// Sizes a client's request slots, and reads its indicator as early as half of the overrun rate allows.
fn fit_request(client: &mut Exchange, samples: &[&Sample], goal: &Goal) {
    let Some(largest) = samples.iter().map(|sample| sample.request).max() else { return };
    client.request_cells = saturate((largest + largest / 10) / goal.model.capacity + 1);
    let due = |sample: &&Sample| {
        Some((sample.indicator? + goal.model.lead).saturating_sub(goal.model.anchor(sample, client)))
    };
    let mut times: Vec<_> = samples.iter().filter_map(due).collect();
    let late = goal.allowance(times.len()).unwrap_or(0) / 2;
    if let Some(time) = upper_quantile(&mut times, late) {
        client.indicator_at = Some(time.next_multiple_of(MICROS));
    }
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
fn percentiles(cases: &[Case<'_>], earliest: Nanos, goal: &Goal) -> Option<Slots> {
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
        delay: delay.max(earliest).next_multiple_of(MICROS),
        spacing: spacing.max(goal.least_spacing).next_multiple_of(MICROS),
        cells: most + most.div_ceil(10),
    })
}

/// Tries delays and spacings, each with the fewest cells that let no more than `allowance` overrun.
///
/// There is always room for the largest response: otherwise the overruns would all fall on one page, which would fail every time.
fn shortest(cases: &[Case<'_>], earliest: Nanos, allowance: usize, goal: &Goal) -> Option<Slots> {
    let model = &goal.model;
    let whole = cases.iter().filter(|(sample, _)| !sample.censored);
    let largest = whole.map(|(sample, _)| model.cells(sample.response())).max()?;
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
fn upper_quantile(values: &mut [u64], above: usize) -> Option<u64> {
    let rank = values.len().checked_sub(above + 1)?;
    Some(*values.select_nth_unstable(rank).1)
}

/// A count that is too large becomes `u32::MAX`, which the class's validation refuses.
fn saturate(count: u64) -> u32 {
    count.try_into().unwrap_or(u32::MAX)
}
