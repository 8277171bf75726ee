//! Classes and quantities in words.

use pacer_abi::{Class, ClassOptions, Exchange, Nanos, Phase, Phases, Schedule, Steady};
use pacer_core::cell_capacity;
use pacer_engine::{Config, DEFAULT_CELL_SIZE, payload_size};

const SECOND: f64 = 1e9;

/// What a class carries and what it costs, for cells with `payload` bytes of plaintext unless it has its own size.
///
/// Data use counts UDP payload, before losses, notes and IP headers. If the settings of the server's shaper are known,
/// the figures allow for its `batch_limit`.
pub(crate) fn class(
    class: &Class,
    options: &ClassOptions,
    payload: usize,
    shaper: Option<&Config>,
) -> String {
    let size = options.cell_size.map_or(cell_size(payload), usize::from);
    let cell = Cell { capacity: cell_capacity(payload_size(size)) as f64, wire_size: size as f64 };
    let least = shaper.map_or(0, |shaper| shaper.epoch.div_ceil(shaper.batch_limit as u64));
    let (Schedule::Exchange(Exchange { spacing: rest, .. }) | Schedule::Steady(Steady { spacing: rest, .. })) =
        class.schedule;
    let limited = options.phases.iter().map(|phase| Phase { spacing: phase.spacing.max(least), ..phase });
    let (down, up) = (Phases::new(limited).unwrap_or(options.phases), options.up_phases);
    let (own, spacing) = (options.phases.quickest(rest), rest.max(least));
    let figures = match class.schedule {
        Schedule::Exchange(schedule) => exchange(&Exchange { spacing, ..schedule }, [down, up], &cell),
        Schedule::Steady(schedule) => steady(&Steady { spacing, ..schedule }, [down, up], &cell),
    };
    let limit = match shaper {
        Some(_) if least > own => "; `batch_limit` holds it below its `spacing`",
        None if own < Config::default().epoch / Config::default().batch_limit as u64 => {
            "; that is if the server has raised its `batch_limit`"
        }
        _ => "",
    };
    format!("class {}: {figures}{limit}", class.name.as_str())
}

/// The size on the wire of a cell with `payload` bytes of plaintext.
pub(crate) fn cell_size(payload: usize) -> usize {
    payload + DEFAULT_CELL_SIZE - payload_size(DEFAULT_CELL_SIZE)
}

/// Bytes of a flow that fit in a cell, and bytes that it takes on the wire.
struct Cell {
    capacity: f64,
    wire_size: f64,
}

impl Cell {
    fn speed(&self, spacing: Nanos) -> String {
        scaled(8.0 * self.capacity * SECOND / spacing as f64, &["bit/s", "kbit/s", "Mbit/s", "Gbit/s"])
    }
}

fn exchange(schedule: &Exchange, [phases, request_phases]: [Phases; 2], cell: &Cell) -> String {
    let (down, up) = (f64::from(schedule.cells), f64::from(schedule.request_cells));
    let last_slot =
        |phases: Phases, cells: u32, spacing| phases.time_of(u64::from(cells) - 1, spacing) as f64;
    let request = schedule.request_delay as f64
        + last_slot(request_phases, schedule.request_cells, schedule.request_spacing);
    let response = schedule.delay as f64 + last_slot(phases, schedule.cells, schedule.spacing);
    format!(
        "capacity {} down and {} up; duration {} and a round trip; top speed {}; data use {} per exchange",
        bytes(down * cell.capacity),
        bytes(up * cell.capacity),
        time(request + response),
        cell.speed(phases.quickest(schedule.spacing)),
        bytes((down + up) * cell.wire_size),
    )
}

fn steady(schedule: &Steady, [phases, up_phases]: [Phases; 2], cell: &Cell) -> String {
    let per_nanosecond =
        cell.wire_size / schedule.spacing as f64 + cell.wire_size / schedule.up_spacing as f64;
    let (duration, data_use) = match schedule.lease {
        Some(lease) => {
            let cells = phases.slots_within(0, lease, schedule.spacing)
                + up_phases.slots_within(0, lease, schedule.up_spacing);
            (
                format!("{} a lease", time(lease as f64)),
                format!("{} per lease", bytes(cells as f64 * cell.wire_size)),
            )
        }
        None => {
            let hourly = bytes(per_nanosecond * 3600.0 * SECOND);
            ("as long as the tunnel".to_owned(), format!("{hourly} per hour, busy or idle"))
        }
    };
    format!(
        "steady; capacity unlimited; duration {duration}; top speed {} down and {} up; data use {data_use}",
        cell.speed(phases.quickest(schedule.spacing)),
        cell.speed(up_phases.quickest(schedule.up_spacing)),
    )
}

pub(crate) fn bytes(count: f64) -> String {
    scaled(count, &["bytes", "kB", "MB", "GB", "TB", "PB"])
}

pub(crate) fn time(nanos: f64) -> String {
    scaled(nanos, &["ns", "us", "ms", "s"])
}

/// Three significant digits, in units that grow by thousands.
fn scaled(mut value: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while value >= 999.5 && unit + 1 < units.len() {
        value /= 1000.0;
        unit += 1;
    }
    let digits = match value {
        ..10.0 => format!("{value:.2}"),
        ..100.0 => format!("{value:.1}"),
        _ => format!("{value:.0}."),
    };
    format!("{} {}", digits.trim_end_matches('0').trim_end_matches('.'), units[unit])
}

/// What a client's user can do about a refused credential.
pub(crate) fn denial_fix(denial: pacer_abi::Denial) -> &'static str {
    match denial {
        pacer_abi::Denial::OldShaper => "ask the provider to upgrade it, or use a shared key",
        _ => "ask the server's operator for a new one",
    }
}

#[cfg(test)]
mod tests {
    use pacer_abi::Name;

    use super::*;

    fn describe(schedule: Schedule) -> String {
        class(
            &Class { name: Name::DEFAULT, schedule },
            &ClassOptions::NONE,
            payload_size(DEFAULT_CELL_SIZE),
            Some(&Config::default()),
        )
    }

    #[test]
    fn an_exchange_class() {
        assert_eq!(
            describe(Schedule::Exchange(Exchange::new(10_000_000, 200_000, 400))),
            "class default: capacity 464 kB down and 4.64 kB up; duration 95.4 ms and a round trip; \
             top speed 46.4 Mbit/s; data use 498 kB per exchange"
        );
    }

    #[test]
    fn a_steady_class() {
        let steady = Steady::new(500_000, 10_000_000);
        assert!(describe(Schedule::Steady(steady)).ends_with("data use 9.31 GB per hour, busy or idle"));
        assert_eq!(
            describe(Schedule::Steady(Steady { lease: Some(2_000_000_000), ..steady })),
            "class default: steady; capacity unlimited; duration 2 s a lease; \
             top speed 18.6 Mbit/s down and 928 kbit/s up; data use 5.17 MB per lease"
        );
    }

    #[test]
    fn phases_and_a_class_s_own_cells_count() {
        let text = "[class.default]\nsteady = true\nspacing = '100ms'\nlease = '2s'\ncell_size = 400\n\
                    phases = [{ cells = 1000, spacing = '1ms' }]";
        let (own, options) = pacer_config::ClassSet::parse(text, "c.toml").unwrap().iter().next().unwrap();
        assert_eq!(
            class(&own, &options, payload_size(DEFAULT_CELL_SIZE), None),
            "class default: steady; capacity unlimited; duration 2 s a lease; \
             top speed 2.62 Mbit/s down and 26.2 kbit/s up; data use 412 kB per lease"
        );
    }

    #[test]
    fn the_top_speed_is_no_more_than_full_batches_carry() {
        let text = describe(Schedule::Exchange(Exchange::new(0, 100, 400)));
        assert!(text.contains("top speed 4.75 Gbit/s") && text.contains("`batch_limit`"), "{text}");
    }

    #[test]
    fn quantities_keep_three_digits() {
        assert_eq!(
            [0.0, 10.0, 100.0, 999.0, 999.6, 1_234_567.0].map(bytes),
            ["0 bytes", "10 bytes", "100 bytes", "999 bytes", "1 kB", "1.23 MB"]
        );
    }
}
