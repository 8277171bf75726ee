//! A profile as text and as a page.

use std::fmt::Write;

use pacer_abi::Nanos;
use pacer_profiler::{Page, Plot};

use crate::fit::cases;
use crate::{ClassProfile, Model, Profile, Recording, Shape, Trial};

/// The most classes with plots, and the most responses in one plot.
const MOST_PLOTS: usize = 24;
const MOST_DOTS: usize = 1500;

const HEAD: [&str; 6] =
    ["schedule", "delay, ms", "spacing, ms", "cells", "duration, ms", "held-out overruns"];
const METHOD: &str = "Trials are fitted to two thirds of the responses and replayed on the rest.";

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
    text + METHOD + "\n"
}

pub(crate) fn page(profile: &Profile, recording: &Recording, model: &Model) -> Page {
    let mut page = Page::new("Schedules fitted to recorded traffic").paragraph(format!(
        "The target is that at most {}% of responses overrun. {METHOD} This page shows what Pacer hides: keep \
         it private.",
        (profile.overrun_rate * 1e6).round() / 1e4
    ));
    for warning in &profile.warnings {
        page = page.paragraph(format!("Warning: {warning}."));
    }
    for (place, class) in profile.classes.iter().enumerate() {
        page = (page.heading(format!("Class {}", class.name)).paragraph(counts(class) + "."))
            .table(&HEAD, rows(class).map(Vec::from).collect());
        if place < MOST_PLOTS {
            page = page.plot(&plot(profile, class, recording, model)).paragraph(
                "A dot is a response: when its last byte was written, and its size. A line is what a schedule \
                 can still carry from that time on, so a response above it overruns.",
            );
        }
    }
    page
}

fn plot(profile: &Profile, class: &ClassProfile, recording: &Recording, model: &Model) -> Plot {
    let samples: Vec<_> = recording.samples.iter().collect();
    let cases = cases(&profile.fitted, &samples, class.number);
    let kilobytes = |bytes: u64| bytes as f64 / 1e3;
    let whole = cases.iter().filter(|(sample, _)| !sample.censored);
    let dots = whole.step_by(cases.len().div_ceil(MOST_DOTS).max(1)).filter_map(|(sample, client)| {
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
