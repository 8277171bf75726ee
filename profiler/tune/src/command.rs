//! `pacer tune`.

use std::io::{self, Write};
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, ensure};
use clap::builder::RangedU64ValueParser;
use clap::value_parser;
use pacer_abi::{MICROS, Nanos, SECONDS};
use pacer_config::units;
use pacer_profiler::ignore_broken_pipe;
use pacer_schedule::command::parts_per_million;

use crate::folder::{CLASSES, Folder, MAP, REPORT};
use crate::http::TIMEOUT;
use crate::input::Input;
use crate::page_load::PageLoad;
use crate::report;
use crate::run::{Kind, Run};
use crate::site::Site;
use crate::tunnel::Launcher;

/// The command's arguments.
#[derive(Debug, clap::Args)]
#[command(
    after_help = "Exit status: 0 if the audit passes, 3 for a leak, 4 if it is inconclusive, 1 or 2 for an error."
)]
#[command(group = clap::ArgGroup::new("site").required(true))]
pub struct Args {
    /// The running back end, in plain HTTP; nothing else is connected to
    #[arg(long, value_name = "HOST:PORT")]
    to: String,
    /// The directory that it serves
    #[arg(long, value_name = "DIR", group = "site")]
    root: Option<PathBuf>,
    /// In place of --root, a list of the site's URLs
    #[arg(long, value_name = "FILE", group = "site")]
    urls: Option<PathBuf>,
    /// In place of --root, page loads that a browser has saved
    #[arg(long, value_name = "FILE", num_args = 1.., group = "site")]
    har: Vec<PathBuf>,
    /// The directory for the classes, the map and the report; a later run keeps your changes to them
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// With --root, the site's name in requests and in links [default: that of --to]
    #[arg(long, value_name = "NAME", conflicts_with_all = ["urls", "har"])]
    host: Option<String>,
    /// The kind of class [default: steady if a tenth of the site is pages that load other objects]
    #[arg(long, value_enum)]
    kind: Option<Kind>,
    /// The most that a client's path carries, in Mbit/s of payload
    #[arg(long, value_name = "MBIT", default_value_t = 20, value_parser = value_parser!(u64).range(1..=10_000))]
    top_speed: u64,
    /// The round trip to a client, which a lease must allow for
    #[arg(long, value_name = "TIME", default_value = "30ms", value_parser = round_trip)]
    round_trip: Nanos,
    /// The share of pages that may need a second lease, or of responses that may overrun, such as 0.1% or 0.001
    #[arg(long, value_name = "RATE", default_value = "1%", value_parser = parts_per_million)]
    overrun_rate: u64,
    /// With exchange classes, the fewest files in one
    #[arg(long, value_name = "K", default_value_t = 8, value_parser = RangedU64ValueParser::<usize>::new().range(1..))]
    min_size: usize,
    /// How often the audit loads each of its pages [default: 120 loads in all]
    #[arg(long, value_parser = RangedU64ValueParser::<usize>::new().range(5..=1000))]
    rounds: Option<usize>,
}

/// What the classes are fitted for.
pub(crate) struct Goal {
    /// In Mbit/s.
    top_speed: u64,
    pub(crate) round_trip: Nanos,
    pub(crate) overruns_ppm: u64,
    pub(crate) min_size: usize,
    /// The shaper's.
    pub(crate) cell_size: usize,
}

impl Goal {
    /// The spacing at which cells of this capacity reach the top speed.
    pub(crate) fn least_spacing(&self, capacity: u64) -> Nanos {
        (8 * capacity * MICROS).div_ceil(self.top_speed)
    }
}

/// Runs the command. `program` is the `pacer` that serves the private tunnel. The exit status is the audit's.
pub fn run(args: &Args, program: &Path) -> Result<ExitCode> {
    let folder = Folder::open(&args.out)?;
    if let Some(root) = args.root.as_ref().and_then(|root| root.canonicalize().ok()) {
        ensure!(
            !folder.nearest.starts_with(root),
            "{} is within --root, so the back end would publish the report; give another --out",
            args.out.display()
        );
    }
    let back_end = find(&args.to)?;
    let input = match (&args.root, &args.urls) {
        (Some(root), _) => Input::from_root(root, args.host.as_ref().unwrap_or(&args.to))?,
        (_, Some(list)) => Input::from_list(list)?,
        _ => Input::from_archives(&args.har)?,
    };
    eprintln!("Fetching {} URLs from {back_end}", input.urls.len());
    let site = Site::survey(&input, back_end)?;
    let goal = Goal {
        top_speed: args.top_speed,
        round_trip: args.round_trip,
        overruns_ppm: args.overrun_rate,
        min_size: args.min_size,
        cell_size: folder.cell_size,
    };
    let launcher = Launcher { program, back_end };
    let run = Run { site: &site, folder: &folder, launcher, goal, rounds: args.rounds };
    let (draft, mut report) =
        run.tune(&PageLoad::all(&site, &input), args.kind).context("nothing was written")?;

    report.warnings.extend(input.notes.iter().chain(&site.notes).map(|note| sentence(note)));
    let entries = report.entries();
    if let Some(last) = folder.last_entries() {
        report.changes = report::changes(last, &entries);
        let (before, after) = (&folder.own_classes, draft.classes.classes()?);
        let refitted: Vec<_> = after
            .iter()
            .filter(|new| !before.iter().any(|old| old == *new))
            .map(|(class, _)| class.name)
            .collect();
        report.changes.extend(
            (!refitted.is_empty()).then(|| format!("Classes fitted anew: {}.", report::some_of(&refitted))),
        );
        report.changes.extend(
            (!draft.kept.is_empty())
                .then(|| format!("Kept as you set them: {}.", report::some_of(&draft.kept))),
        );
    }
    report.commands = commands(&args.to, &folder, draft.map.is_some())?;
    let page = report.page(&draft.classes.to_string());
    folder.write(draft, entries, &page.html())?;
    eprintln!("Wrote {}, with the report in {}\n", args.out.display(), folder.path(REPORT).display());
    ignore_broken_pipe(io::stdout().write_all(report.text().as_bytes()))?;
    Ok(report.verdict().into())
}

/// The first of the back end's addresses that takes a connection.
fn find(to: &str) -> Result<SocketAddr> {
    let addresses = to
        .to_socket_addrs()
        .with_context(|| format!("--to {to:?} is no HOST:PORT, such as 127.0.0.1:8080"))?;
    let mut error = anyhow!("it has no address");
    for address in addresses {
        match TcpStream::connect_timeout(&address, TIMEOUT) {
            Ok(_) => return Ok(address),
            Err(cause) => error = cause.into(),
        }
    }
    Err(error.context(format!("cannot connect to {to}; start the back end, or correct --to")))
}

/// What serves the files of this run.
fn commands(to: &str, folder: &Folder, has_map: bool) -> Result<Vec<String>> {
    let word =
        |name| Ok::<_, anyhow::Error>(shlex::try_quote(&folder.path(name).to_string_lossy())?.into_owned());
    let map = if has_map { format!(" --map {}", word(MAP)?) } else { String::new() };
    let (to, classes) = (shlex::try_quote(to)?, word(CLASSES)?);
    Ok(vec![
        "pacer keygen --out alice.key    # once for each client".into(),
        format!("pacer serve --listen 0.0.0.0:7443 --to {to} --key alice.key --classes {classes}{map}"),
    ])
}

/// A note, with a capital letter and a full stop.
fn sentence(note: &str) -> String {
    let mut letters = note.chars();
    letters.next().into_iter().flat_map(char::to_uppercase).chain(letters).chain(['.']).collect()
}

fn round_trip(text: &str) -> Result<Nanos, &'static str> {
    units::duration(text)
        .filter(|&time| time <= 10 * SECONDS)
        .ok_or("give a time with its unit, from 0ms to 10s")
}
