//! Phases for a response that its client reads as it arrives.
//!
//! The shortest schedule waits until the slowest part is nearly written, and then runs at top speed. No phases can beat that
//! for a response that is released at its end. With `release = "immediate"`, it keeps the client waiting for what was written
//! early. So a quick phase sends that at once, and a slow one runs until the rest is due.

use pacer_abi::{Exchange, MICROS, Nanos, Phase, Phases};

use crate::fit::{Case, upper_quantile};
use crate::replay::Timetable;
use crate::{Goal, Model};

/// The phases may add one part in so many to the cells, and must take as much off the time that the mean byte waits.
const PARTS: u64 = 10;

/// The class with an early start and its phases, if that pays. No slot may leave before `earliest`.
pub(crate) fn fit(
    flat: Exchange,
    cases: &[Case<'_>],
    earliest: Nanos,
    goal: &Goal,
) -> Option<(Exchange, Phases)> {
    let allowance = goal.allowance(cases.len()).unwrap_or(0);
    let whole: Vec<_> = cases.iter().filter(|(sample, _)| !sample.censored).collect();
    let allowance_left = allowance.saturating_sub(cases.len() - whole.len());
    // The same headroom as the flat schedule has.
    let headroom = if allowance == 0 { (flat.delay + flat.spacing * u64::from(flat.cells)) / 11 } else { 0 };
    let model = Model { lead: goal.model.lead + headroom, ..goal.model };
    let judge = |slots: Timetable| {
        let runs: Vec<_> =
            whole.iter().filter_map(|(sample, client)| model.run(sample, client, slots)).collect();
        let mut needs: Vec<_> = runs.iter().map(|run| run.slots).collect();
        let waits: u128 = runs.iter().map(|run| u128::from(run.mean_departure)).sum();
        Some((upper_quantile(&mut needs, allowance_left)?, waits))
    };

    let first_write = |(sample, client): &&Case<'_>| {
        Some((sample.writes.first()?.0 + model.lead).saturating_sub(model.anchor(sample, client)))
    };
    let mut starts: Vec<_> = whole.iter().filter_map(first_write).collect();
    let delay = upper_quantile(&mut starts, allowance_left)?.max(earliest).next_multiple_of(MICROS);
    let (_, flat_waits) = judge(Timetable::flat(flat.delay, flat.spacing))?;
    let most_cells = u64::from(flat.cells) + u64::from(flat.cells).div_ceil(PARTS);

    // Each count is a tenth larger than the last.
    let counts = || {
        std::iter::successors(Some(1u32), |count| Some(count + count.div_ceil(10)))
            .take_while(|&count| count <= flat.cells)
    };
    let candidate = |quick: u32, slow: u32| {
        // The slots after the phases leave when they do in the flat schedule.
        let gap = flat.delay.checked_sub(delay)? + u64::from(slow) * flat.spacing;
        let spacing =
            Some((gap / u64::from(slow)).next_multiple_of(MICROS)).filter(|&slow| slow > flat.spacing)?;
        let list = [Phase { cells: quick, spacing: flat.spacing }, Phase { cells: slow, spacing }];
        let phases = Phases::new(list.into_iter().filter(|phase| phase.cells > 0)).ok()?;
        let (cells, waits) = judge(Timetable { delay, phases, spacing: flat.spacing })?;
        let cells = u32::try_from(cells).ok().filter(|_| cells <= most_cells)?.max(flat.cells);
        Some((waits, Exchange { delay, cells, ..flat }, phases))
    };
    let candidates = [0]
        .into_iter()
        .chain(counts())
        .flat_map(|quick| counts().step_by(2).filter_map(move |slow| candidate(quick, slow)));
    let (waits, class, phases) = candidates.min_by_key(|&(waits, class, _)| (waits, class.cells))?;
    (waits + flat_waits / u128::from(PARTS) <= flat_waits).then_some((class, phases))
}
