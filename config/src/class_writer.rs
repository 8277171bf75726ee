//! Writes the `[class.NAME]` tables.

use std::fmt::Write;

use pacer_abi::{Class, ClassOptions, Exchange, Nanos, Phase, Phases, Release, Schedule};

use crate::units::format_duration;

/// A classes file. It leaves out the settings that have their default.
pub fn classes_toml(classes: &[Class]) -> String {
    tables(classes.iter().map(|&class| (class, ClassOptions::NONE)))
}

pub(crate) fn tables(classes: impl Iterator<Item = (Class, ClassOptions)>) -> String {
    let mut text = String::new();
    for (class, options) in classes {
        // A dot in a bare key would open another table.
        let quote = if class.name.as_str().contains('.') { "\"" } else { "" };
        let _ = writeln!(text, "[class.{quote}{}{quote}]", class.name);
        for (name, value) in settings(&class.schedule).into_iter().chain(option_settings(&class, &options)) {
            text.extend(value.map(|value| format!("{name} = {value}\n")));
        }
        text.push('\n');
    }
    text.pop();
    text
}

fn settings(schedule: &Schedule) -> Vec<(&'static str, Option<String>)> {
    let unless = |default: Nanos, value: Nanos| (value != default).then(|| duration(value));
    match *schedule {
        Schedule::Steady(steady) => vec![
            ("steady", Some("true".into())),
            ("spacing", Some(duration(steady.spacing))),
            ("up_spacing", Some(duration(steady.up_spacing))),
            ("lease", steady.lease.map(duration)),
            ("linger", (steady.linger > 0).then(|| duration(steady.linger))),
        ],
        Schedule::Exchange(class) => {
            let plain = Exchange::new(class.delay, class.spacing, class.cells);
            vec![
                ("delay", Some(duration(class.delay))),
                ("spacing", Some(duration(class.spacing))),
                ("cells", Some(class.cells.to_string())),
                (
                    "request_cells",
                    (class.request_cells != plain.request_cells).then(|| class.request_cells.to_string()),
                ),
                ("request_spacing", unless(plain.request_spacing, class.request_spacing)),
                ("request_delay", unless(plain.request_delay, class.request_delay)),
                ("greeting_delay", unless(plain.greeting_delay, class.greeting_delay)),
                ("release", (class.release == Release::Immediate).then(|| "\"immediate\"".into())),
                ("indicator_at", class.indicator_at.map(duration)),
                ("nameable", class.nameable.then(|| "true".into())),
                ("overrun", class.extend.map(|_| "\"extend\"".into())),
                ("leak_budget", class.extend.map(|bits| bits.to_string())),
                ("anchored", class.anchored.map(|_| "true".into())),
                ("calls", class.anchored.map(|calls| calls.count.to_string())),
                ("call_spacing", class.anchored.map(|calls| duration(calls.spacing))),
            ]
        }
    }
}

fn option_settings(class: &Class, options: &ClassOptions) -> [(&'static str, Option<String>); 4] {
    let list = |phases: &Phases| {
        let phase =
            |Phase { cells, spacing }| format!("{{ cells = {cells}, spacing = {} }}", duration(spacing));
        (!phases.is_empty()).then(|| format!("[{}]", phases.iter().map(phase).collect::<Vec<_>>().join(", ")))
    };
    let up_name = if matches!(class.schedule, Schedule::Steady(_)) { "up_phases" } else { "request_phases" };
    [
        ("phases", list(&options.phases)),
        (up_name, list(&options.up_phases)),
        ("poll", options.poll.map(duration)),
        ("cell_size", options.cell_size.map(|size| size.to_string())),
    ]
}

fn duration(nanos: Nanos) -> String {
    format!("\"{}\"", format_duration(nanos))
}
