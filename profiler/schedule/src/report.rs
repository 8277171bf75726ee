//! A profile as text and as a page.

use std::fmt::Write;

use pacer_abi::Nanos;
use pacer_profiler::{Page, Plot};

use crate::fit::cases;
use crate::{ClassProfile, Goal, Lease, LeaseProfile, Model, Profile, Recording, Server, Shape, Trial};

/// The most classes with plots, and the most responses in one plot.
const MAX_PLOTS: usize = 24;
const MAX_DOTS: usize = 1500;

const HEAD: [&str; 6] =
    ["schedule", "delay, ms", "spacing, ms", "cells", "duration, ms", "held-out overruns"];
const LEASE_HEAD: [&str; 8] =
    ["schedule", "spacing, ms", "up, ms", "lease, ms", "cells", "padding", "mean load, ms", "renewals"];
const METHOD: &str = "Trials are fitted to two thirds of the responses or loads and replayed on the rest. \
    Renewals are those on a busy machine.";

pub(crate) fn text(profile: &Profile) -> String {
    let mut text = String::new();
    for class in &profile.classes {
        let _ = writeln!(text, "class {}: {}", class.name, counts(class));
        for [name, delay, spacing, cells, duration, overruns] in
            [HEAD.map(String::from)].into_iter().chain(rows(class))
        {
            let line = format!("  {name:26}{delay:>11}{spacing:>13}{cells:>8}{duration:>14}  {overruns}");
            let _ = writeln!(text, "{}", line.trim_end());
        }
    }
    for class in &profile.leases {
        let _ = writeln!(text, "class {}: {}", class.name, lease_counts(class));
        for [name, spacing, up, lease, cells, padding, load, renewals] in
            [LEASE_HEAD.map(String::from)].into_iter().chain(lease_rows(class))
        {
            let line = format!(
                "  {name:9}{spacing:>12}{up:>9}{lease:>11}{cells:>8}{padding:>9}{load:>15}  {renewals}"
            );
            let _ = writeln!(text, "{}", line.trim_end());
        }
    }
    text + METHOD + "\n"
}

pub(crate) fn page(profile: &Profile, recording: &Recording, server: &Server, goal: &Goal) -> Page {
    let mut page = Page::new("Schedules fitted to recorded traffic").paragraph(format!(
        "The target is that at most {}% of responses overrun, or of loads renew. {METHOD} This page shows what Pacer hides: keep \
         it private.",
        (profile.overrun_rate * 1e6).round() / 1e4
    ));
    for warning in &profile.warnings {
        page = page.paragraph(format!("Warning: {warning}."));
    }
    for (index, class) in profile.classes.iter().enumerate() {
        page = (page.heading(format!("Class {}", class.name)).paragraph(counts(class) + "."))
            .table(&HEAD, rows(class).map(Vec::from).collect());
        if index < MAX_PLOTS {
            page = page.plot(&plot(profile, class, recording, &goal.in_class(server, class.number).model)).paragraph(
                "A dot is a response: when its last byte was written, and its size. A line is what a schedule \
                 can still carry from that time on, so a response above it overruns.",
            );
        }
    }
    for (index, class) in profile.leases.iter().enumerate() {
        page = (page.heading(format!("Class {}", class.name)).paragraph(lease_counts(class) + "."))
            .table(&LEASE_HEAD, lease_rows(class).map(Vec::from).collect());
        if index < MAX_PLOTS {
            page = page.plot(&lease_plot(class)).paragraph(
                "A dot is a page load: how long it takes in the fitted class on a busy machine, and its size. One to the right of \
                 the line renews its lease.",
            );
        }
    }
    page
}

fn lease_plot(class: &LeaseProfile) -> Plot {
    let points = class.points.iter().step_by(class.loads.div_ceil(MAX_DOTS));
    let dots: Vec<_> = points.map(|&(time, bytes)| (millis(time), bytes as f64 / 1e3)).collect();
    let top = dots.iter().map(|&(_, size)| size).fold(0.0, f64::max);
    let end = millis(class.fitted.lease_ns.unwrap_or(0).saturating_sub(class.fitted.linger_ns));
    Plot::new("The lease over the recorded loads", "ms after the first byte", "kB")
        .dots("loads", dots)
        .line("the lease, less its linger", vec![(end, 0.0), (end, top)])
}

fn lease_counts(class: &LeaseProfile) -> String {
    let (LeaseProfile { loads, left_out, .. }, size) = (class, class.mean_bytes as f64 / 1e3);
    format!("{loads} page loads, of {size:.0} kB on average; left out {left_out} one-sided or broken bursts")
}

fn lease_rows(class: &LeaseProfile) -> impl Iterator<Item = [String; 8]> {
    let row = move |(name, shape): (&str, Option<Lease>)| {
        let Lease { spacing_ns, up_spacing_ns, lease_ns, cells, load_ns, loads, renewals, .. } = shape?;
        let time = |nanos| format!("{:.3}", millis(nanos));
        let padding =
            |cells| 100.0 * (cells as f64 * class.cell_capacity as f64 / class.mean_bytes as f64 - 1.0);
        Some([
            name.into(),
            time(spacing_ns),
            time(up_spacing_ns),
            lease_ns.map_or("none".into(), |lease| format!("{:.0}", millis(lease))),
            cells.map(|cells| cells.to_string()).unwrap_or_default(),
            cells.map(|cells| format!("{:.0}%", padding(cells))).unwrap_or_default(),
            format!("{:.1}", millis(load_ns)),
            lease_ns.map(|_| format!("{renewals} of {loads}")).unwrap_or_default(),
        ])
    };
    [("recorded", Some(class.recorded)), ("fitted", Some(class.fitted)), ("trial", class.trial)]
        .into_iter()
        .filter_map(row)
}

fn plot(profile: &Profile, class: &ClassProfile, recording: &Recording, model: &Model) -> Plot {
    let samples: Vec<_> = recording.samples.iter().collect();
    let cases = cases(&profile.fitted, &samples, class.number);
    let kilobytes = |bytes: u64| bytes as f64 / 1e3;
    let whole = cases.iter().filter(|(sample, _)| !sample.censored);
    let dots = whole.step_by(cases.len().div_ceil(MAX_DOTS).max(1)).filter_map(|(sample, client)| {
        let end = sample.writes.last()?.0.saturating_sub(model.anchor(sample, client));
        Some((millis(end), kilobytes(sample.response())))
    });
    let room = |shape: Shape| {
        let all = kilobytes(u64::from(shape.cells) * model.capacity);
        vec![(0.0, all), (millis(shape.delay_ns), all), (millis(shape.duration_ns), 0.0)]
    };
    let plot = Plot::new("The schedule over the recorded responses", "ms after the request", "kB")
        .dots("responses", dots.collect())
        .line("fitted", room(class.fitted));
    match class.paper {
        Some(paper) => plot.line("trial: paper", room(paper.shape)),
        None => plot,
    }
}

fn counts(class: &ClassProfile) -> String {
    format!("{} responses, {} of them cut short by an overrun", class.responses, class.censored)
}

fn rows(class: &ClassProfile) -> impl Iterator<Item = [String; 6]> {
    let row = |name: &str, shape: Shape, overruns: String| {
        let time = |nanos| format!("{:.3}", millis(nanos));
        let (delay, spacing, duration) =
            (time(shape.delay_ns), time(shape.spacing_ns), time(shape.duration_ns));
        [name.into(), delay, spacing, shape.cells.to_string(), duration, overruns]
    };
    let trial = |name, trial: Option<Trial>| {
        let Trial { shape, held_out, overruns } = trial?;
        let percent = 100.0 * overruns as f64 / held_out as f64;
        Some(row(name, shape, format!("{overruns} of {held_out} ({percent:.2}%)")))
    };
    [
        Some(row("recorded", class.recorded, String::new())),
        Some(row("fitted", class.fitted, String::new())),
        trial("trial: replay", class.replay),
        trial("trial: paper", class.paper),
        trial("trial: replay, same rate", class.replay_at_papers_rate),
    ]
    .into_iter()
    .flatten()
}

fn millis(nanos: Nanos) -> f64 {
    nanos as f64 / 1e6
}
