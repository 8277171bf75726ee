//! Classes, as `pacer serve` reads them.

use std::fmt::Write;

use pacer_abi::{Class, Exchange, MICROS, MILLIS, Nanos, Release, SECONDS, Schedule};

/// A classes file. It leaves out the settings that have their default.
pub fn classes_toml(classes: &[Class]) -> String {
    let mut text = String::new();
    for class in classes {
        // A dot in a bare key would open another table.
        let quote = if class.name.as_str().contains('.') { "\"" } else { "" };
        let _ = writeln!(text, "[class.{quote}{}{quote}]", class.name);
        for (name, value) in settings(&class.schedule) {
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

/// Exactly, in the largest unit that allows that.
fn duration(nanos: Nanos) -> String {
    let units = [(SECONDS, "s"), (MILLIS, "ms"), (MICROS, "us")];
    let (size, unit) = units.into_iter().find(|&(size, _)| nanos.is_multiple_of(size)).unwrap_or((1, "ns"));
    format!("\"{}{unit}\"", nanos / size)
}

#[cfg(test)]
mod tests {
    use pacer_abi::{Calls, Name, Steady};

    use super::*;

    #[test]
    fn what_is_written_is_read_back() {
        let exchange = Exchange {
            request_cells: 2,
            request_spacing: 1500,
            request_delay: 0,
            greeting_delay: 2 * SECONDS,
            release: Release::Immediate,
            indicator_at: Some(MILLIS),
            anchored: Some(Calls { count: 2, spacing: MILLIS }),
            nameable: true,
            extend: Some(500),
            ..Exchange::new(10 * MILLIS, 200 * MICROS, 7)
        };
        let steady = Steady { spacing: MILLIS, up_spacing: 2 * MILLIS, lease: Some(SECONDS), linger: MILLIS };
        let classes = [("a.b", Schedule::Exchange(exchange)), ("c", Schedule::Steady(steady))]
            .map(|(name, schedule)| Class { name: Name::new(name).unwrap(), schedule });
        let file = tempfile::NamedTempFile::new().unwrap();
        crate::write_file(file.path(), classes_toml(&classes).as_bytes()).unwrap();
        assert_eq!(pacer_user::Config::load(file.path()).unwrap().classes, classes);
    }
}
