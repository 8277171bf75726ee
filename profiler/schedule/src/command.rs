//! `pacer profile`.

use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::value_parser;
use pacer_abi::{Exchange, MICROS, MILLIS, Schedule};
use pacer_config::ClassSet;
use pacer_config::units::format_duration;
use pacer_profiler::{Output, progress, refuse_overwrite, write_file};

use crate::pace::{BusyTimes, MIN_OVERLAPS, Pace};
use crate::{ClassesFile, Goal, Model, Profile, Recipe, Recording, Server, report};

/// The command's arguments.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// A log from `pacer serve --record`
    log: PathBuf,
    /// Write the classes here [default: standard output]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// How to choose each schedule
    #[arg(long, value_enum, default_value = "replay")]
    recipe: Recipe,
    /// The share of responses that may overrun, or of page loads that may need a second lease, such as 0.1% or 0.001
    #[arg(long, value_name = "RATE", default_value = "1%", value_parser = parts_per_million)]
    overrun_rate: u64,
    /// The most that a response may send, in Mbit/s of payload
    #[arg(long, value_name = "MBIT", default_value_t = 100, value_parser = value_parser!(u64).range(1..=100_000))]
    top_speed: u64,
    /// How many microseconds before its slot a cell must be written
    #[arg(long, value_name = "MICROS", default_value_t = 2000, value_parser = value_parser!(u64).range(..=10_000_000))]
    lead: u64,
    /// In a steady class, the milliseconds of silence that separate one page load from the next
    #[arg(long, value_name = "MILLIS", default_value_t = 1000, value_parser = value_parser!(u64).range(1..=3_600_000))]
    idle: u64,
    /// In a steady class, how many times as long as in the log the mean page load may take
    #[arg(long, value_name = "FACTOR", default_value = "2", value_parser = factor)]
    slowdown: f64,
    #[command(flatten)]
    output: Output,
}

/// What `--json` prints.
#[derive(serde::Serialize)]
struct Document<'a> {
    #[serde(flatten)]
    profile: &'a Profile,
    queue: Option<Pace>,
}

/// Runs the command.
pub fn run(args: Args) -> Result<ExitCode> {
    refuse_overwrite(&args.log, [&args.out, &args.output.report])?;
    let place = || format!("cannot profile {}", args.log.display());
    let mut busy = BusyTimes::default();
    let (recording, server) = read(&args.log, &mut busy).with_context(place)?;
    let model = Model { capacity: recording.header.capacity, lead: args.lead * MICROS };
    let least_spacing = (8 * model.capacity * MICROS).div_ceil(args.top_speed);
    let goal = Goal {
        idle: args.idle * MILLIS,
        slowdown: args.slowdown,
        ..Goal::new(model, args.overrun_rate, least_spacing)
    };
    let (profile, fitted) =
        Profile::with_classes(&recording, &server, args.recipe, &goal).with_context(place)?;
    let pace = busy.fit(&profile);
    for warning in &profile.warnings {
        eprintln!("warning: {warning}");
    }

    let mut classes = classes_file(&server, fitted, pace).with_context(place)?;
    if !profile.classes.is_empty() {
        classes += &pace_comment(pace);
    }
    if let Some(path) = &args.out {
        write_file(path, classes.as_bytes())?;
    }
    let text = || match &args.out {
        Some(path) => format!("{}wrote {}", report::text(&profile), path.display()),
        None => {
            report::text(&profile).lines().flat_map(|line| ["# ", line, "\n"]).chain([&*classes]).collect()
        }
    };
    args.output.emit(&Document { profile: &profile, queue: pace }, text, || {
        report::page(&profile, &recording, &server, &goal)
    })?;
    Ok(ExitCode::SUCCESS)
}

/// The server's classes file, with the fitted classes and pace.
fn classes_file(server: &Server, mut fitted: ClassSet, pace: Option<Pace>) -> Result<String> {
    let text = server.file.clone().unwrap_or_else(|| {
        format!(
            "# For cells that carry {} bytes. If the recorded server had a [shaper], [client] or [path] table, add it.\n\n{}",
            server.header.capacity,
            server.classes.classes_toml()
        )
    });
    let text: String =
        text.lines().filter(|line| !line.starts_with(PACE_COMMENT)).flat_map(|line| [line, "\n"]).collect();
    let mut file = ClassesFile::parse(&format!("{}\n", text.trim_end()), "the fitted classes")?;
    for class in &mut fitted.classes {
        if let Schedule::Exchange(schedule) = &mut class.schedule
            && !file.states(class.name, "overrun")
        {
            schedule.extend = Some(Exchange::SMALL_LEAK_BUDGET);
        }
    }
    file.update(&server.classes, &fitted)?;
    if let Some(policy) = pace.map(Pace::policy) {
        file.set("queue", "per_response", format_duration(policy.per_response));
        file.set("queue", "per_cell", format_duration(policy.per_cell));
    }
    file.classes().and(Ok(file.to_string()))
}

/// How the comment on the pace begins, so that the next fit can replace it.
const PACE_COMMENT: &str = "# pacer profile:";

/// What the `[queue]` table is worth.
fn pace_comment(pace: Option<Pace>) -> String {
    let Some(pace) = pace else {
        return format!(
            "\n{PACE_COMMENT} to fit a [queue] too, record under load: {MIN_OVERLAPS} or more responses must overlap.\n"
        );
    };
    let caveat =
        if pace.is_recorded_rate { " That is the recorded load; the server may manage more." } else { "" };
    format!(
        "\n{PACE_COMMENT} the [queue] passes about {} responses a second.{caveat}\n",
        pace.responses_per_second
    )
}

fn read(path: &Path, busy: &mut BusyTimes) -> Result<(Recording, Server)> {
    let file = File::open(path)?;
    let bar = progress("reading", file.metadata()?.len());
    Recording::read_with_server(BufReader::new(bar.wrap_read(file)), |record| busy.take(record))
}

fn factor(text: &str) -> Result<f64, &'static str> {
    let factor = text.parse().ok().filter(|factor| (1.0..=100.0).contains(factor));
    factor.ok_or("give a factor from 1 to 100, such as 1.5")
}

/// Reads the value of `--overrun-rate`.
#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "the range is checked")]
pub fn parts_per_million(text: &str) -> Result<u64, &'static str> {
    let (number, scale) = text.strip_suffix('%').map_or((text, 1e6), |percent| (percent, 1e4));
    let parts = number.trim().parse().map(|number: f64| (number * scale).round()).ok();
    let parts = parts.filter(|parts| (1.0..=250_000.0).contains(parts));
    parts.map(|parts| parts as u64).ok_or("give a rate from 0.0001% to 25%, such as 1% or 0.01")
}
