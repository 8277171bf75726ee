//! The log: a header that describes the server, then one line for each record of its trace.
//!
//! ```text
//! pacer-log 2
//! cell_capacity 1160
//! mapped
//! | [class.default]
//! | delay = "10ms"
//! 81000250000 1 arrival 78
//! ```
//!
//! A record is a time in nanoseconds, a flow, a step and a value. Classes are numbered from 0.
//!
//! The lines that start with `|` are the server's classes file. In their place, version 1 has a line for each class, such as
//! `class default steady spacing=500000 up_spacing=4000000`.

use std::collections::BTreeMap;
use std::fmt::{self, Write};
use std::io::BufRead;

use anyhow::{Context, Result, bail, ensure};
use pacer_abi::{Calls, Class, Exchange, MAX_CLASSES, Name, Release, Schedule, Steady};
use pacer_config::text::{self, Line, LineEnd, Lines};
use pacer_core::{Record, Step};

use crate::Server;

const VERSION: u64 = 2;
/// A classes file has at most 1 MiB, which may be one line, and may grow by half if it was in UTF-16.
const MAX_FILE: usize = 2 << 20;
const MAX_LINE: u64 = MAX_FILE as u64;
const MAX_RECORDS: u64 = 20_000_000;
/// No call moves more bytes than the largest window.
const MAX_BYTES: u64 = 1 << 30;

const STEPS: [(Step, &str); 9] = [
    (Step::Open, "open"),
    (Step::Arrival, "arrival"),
    (Step::Anchor, "anchor"),
    (Step::Write, "write"),
    (Step::Indicator, "indicator"),
    (Step::Close, "close"),
    (Step::Overrun, "overrun"),
    (Step::Dropped, "dropped"),
    (Step::Tunnel, "tunnel"),
];

/// The classes of the server that was recorded, without their options. It prints as the first lines of a log of version 1.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Header {
    /// The bytes of a flow in one cell.
    pub capacity: u64,
    /// Its classes, in the order that records number them.
    pub classes: Vec<Class>,
}

impl fmt::Display for Header {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "pacer-log 1\ncell_capacity {}", self.capacity)?;
        for class in &self.classes {
            let (kind, settings) = settings(&class.schedule);
            write!(f, "class {} {kind}", class.name)?;
            for (name, value) in settings {
                value.map_or(Ok(()), |value| write!(f, " {name}={value}"))?;
            }
            writeln!(f)?;
        }
        Ok(())
    }
}

impl fmt::Display for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(file) = &self.file else { return self.header.fmt(f) };
        writeln!(f, "pacer-log {VERSION}\ncell_capacity {}", self.header.capacity)?;
        if self.has_map {
            writeln!(f, "mapped")?;
        }
        file.lines().try_for_each(|line| writeln!(f, "| {line}"))
    }
}

/// The lines for some records.
pub fn lines(records: &[Record]) -> String {
    let mut text = String::new();
    for Record { time, flow, step, value } in records {
        let word = STEPS.iter().find(|(known, _)| known == step).map_or("?", |(_, word)| word);
        let _ = writeln!(text, "{time} {flow} {word} {value}");
    }
    text
}

/// Reads a log, and hands each record to `each`. A last line that a crash cut short is left out.
pub fn read(input: impl BufRead, mut each: impl FnMut(&Header, Record)) -> Result<Header> {
    Ok(read_with_server(input, |server, record| each(&server.header, record))?.header)
}

pub(crate) fn read_with_server(input: impl BufRead, mut each: impl FnMut(&Server, Record)) -> Result<Server> {
    let mut reader = Reader::default();
    let mut lines = Lines::new(text::decode(input), MAX_LINE);
    while let Some(Line { number, bytes, end }) = lines.next_line()? {
        ensure!(
            end != LineEnd::TooLong,
            "line {number} is over {MAX_LINE} bytes long; give a log from `pacer serve --record`"
        );
        match reader.line(&text::lossy(bytes)) {
            Ok(Some(record)) => each(&reader.server, record),
            Ok(None) => {}
            Err(_) if end == LineEnd::EndOfFile && reader.records > 0 => {}
            Err(error) => return Err(error.context(format!("line {number}"))),
        }
    }
    ensure!(reader.version.is_some(), "it is empty; record a log with `pacer serve --record`");
    if reader.records == 0 {
        reader.end_header()?;
    }
    Ok(reader.server)
}

#[derive(Default)]
struct Reader {
    version: Option<u64>,
    /// The header so far.
    header: Header,
    file: String,
    has_map: bool,
    /// What the header says, once it has ended.
    server: Server,
    records: u64,
}

impl Reader {
    fn line(&mut self, line: &str) -> Result<Option<Record>> {
        let line = line.trim_start_matches(text::is_blank);
        let in_header_of = |version| self.version == Some(version) && self.records == 0;
        if let Some(line) = line.strip_prefix('|').filter(|_| in_header_of(2)) {
            self.file.extend([line.strip_prefix(' ').unwrap_or(line).trim_end_matches(['\r', '\n']), "\n"]);
            ensure!(self.file.len() <= MAX_FILE, "the classes file in the header is over 2 MiB");
            return Ok(None);
        }
        let words: Vec<_> = line.split('#').next().unwrap_or_default().split_whitespace().collect();
        let is = str::eq_ignore_ascii_case;
        match words[..] {
            [] => {}
            [word, version] if is(word, "pacer-log") => {
                ensure!(self.version.is_none(), "a second log starts here; profile one at a time");
                let version = *self.version.insert(number(version)?);
                ensure!(
                    (1..=VERSION).contains(&version),
                    "this log has version {version}; use a newer pacer"
                );
            }
            _ if self.version.is_none() => {
                bail!("expected `pacer-log {VERSION}`; give a log from `pacer serve --record`")
            }
            [word] if is(word, "mapped") && in_header_of(2) => self.has_map = true,
            [word, bytes] if is(word, "cell_capacity") && self.records == 0 => {
                self.header.capacity = number(bytes)?;
                ensure!(
                    (1..1 << 16).contains(&self.header.capacity),
                    "cell_capacity must be from 1 to 65535"
                );
            }
            [word, name, kind, ref settings @ ..] if is(word, "class") && in_header_of(1) => {
                let (class, classes) = (class(name, kind, settings)?, &mut self.header.classes);
                ensure!(classes.len() < MAX_CLASSES, "more than {MAX_CLASSES} classes");
                ensure!(classes.iter().all(|other| other.name != class.name), "`{name}` is defined twice");
                classes.push(class);
            }
            [time, flow, step, value] => return self.record(time, flow, step, value).map(Some),
            _ => bail!("expected a time, a flow, a step and a value, such as `81000250000 1 write 512`"),
        }
        Ok(None)
    }

    fn end_header(&mut self) -> Result<()> {
        self.server = match self.version {
            Some(1) => self.header.clone().into(),
            _ => Server::new(self.file.clone(), self.header.capacity, self.has_map)?,
        };
        Ok(())
    }

    fn record(&mut self, time: &str, flow: &str, step: &str, value: &str) -> Result<Record> {
        ensure!(self.header.capacity > 0, "the header lacks a line such as `cell_capacity 1160`");
        if self.records == 0 {
            self.end_header()?;
        }
        let known = STEPS.iter().find(|(_, word)| word.eq_ignore_ascii_case(step));
        let (step, _) = *known.with_context(|| format!("{step:?} is not a step, such as `write`"))?;
        let record = Record { time: number(time)?, flow: number(flow)?, step, value: number(value)? };
        match step {
            // A flow whose class the guest does not know has the largest number.
            Step::Open | Step::Indicator if record.value != u64::MAX => {
                ensure!(
                    record.value < self.server.header.classes.len() as u64,
                    "the header has no class {value}"
                );
            }
            Step::Arrival | Step::Write => ensure!(record.value <= MAX_BYTES, "{value} is over 1 GiB"),
            _ => {}
        }
        self.records += 1;
        ensure!(self.records <= MAX_RECORDS, "over {MAX_RECORDS} records; cut the log short with `head`");
        Ok(record)
    }
}

fn number(word: &str) -> Result<u64> {
    word.parse().ok().with_context(|| format!("{word:?} is not a whole number"))
}

fn settings(schedule: &Schedule) -> (&'static str, Vec<(&'static str, Option<u64>)>) {
    match *schedule {
        Schedule::Steady(class) => (
            "steady",
            vec![
                ("spacing", Some(class.spacing)),
                ("up_spacing", Some(class.up_spacing)),
                ("lease", class.lease),
                ("linger", Some(class.linger).filter(|&linger| linger > 0)),
            ],
        ),
        Schedule::Exchange(class) => (
            "exchange",
            vec![
                ("delay", Some(class.delay)),
                ("spacing", Some(class.spacing)),
                ("cells", Some(class.cells.into())),
                ("request_delay", Some(class.request_delay)),
                ("request_spacing", Some(class.request_spacing)),
                ("request_cells", Some(class.request_cells.into())),
                ("greeting_delay", Some(class.greeting_delay)),
                ("immediate", (class.release == Release::Immediate).then_some(1)),
                ("indicator_at", class.indicator_at),
                ("nameable", class.nameable.then_some(1)),
                ("leak_budget", class.extend.map(u64::from)),
                ("calls", class.anchored.map(|calls| calls.count.into())),
                ("call_spacing", class.anchored.map(|calls| calls.spacing)),
            ],
        ),
    }
}

fn class(name: &str, kind: &str, words: &[&str]) -> Result<Class> {
    let mut settings = Settings::default();
    for word in words {
        let (key, value) = word.split_once('=').with_context(|| format!("{word:?} is not NAME=NUMBER"))?;
        ensure!(
            settings.0.insert(key.to_ascii_lowercase(), number(value)?).is_none(),
            "{key:?} is set twice"
        );
    }
    let schedule = match kind.to_ascii_lowercase().as_str() {
        "steady" => Schedule::Steady(Steady {
            spacing: settings.require("spacing")?,
            up_spacing: settings.require("up_spacing")?,
            lease: settings.take("lease")?,
            linger: settings.take("linger")?.unwrap_or(0),
        }),
        "exchange" => Schedule::Exchange(Exchange {
            delay: settings.require("delay")?,
            spacing: settings.require("spacing")?,
            cells: settings.require("cells")?,
            request_delay: settings.require("request_delay")?,
            request_spacing: settings.require("request_spacing")?,
            request_cells: settings.require("request_cells")?,
            greeting_delay: settings.require("greeting_delay")?,
            release: if settings.flag("immediate")? { Release::Immediate } else { Release::End },
            indicator_at: settings.take("indicator_at")?,
            nameable: settings.flag("nameable")?,
            extend: settings.take("leak_budget")?,
            anchored: match settings.take("calls")? {
                Some(count) => Some(Calls { count, spacing: settings.require("call_spacing")? }),
                None => None,
            },
        }),
        _ => bail!("a class is `exchange` or `steady`, not {kind:?}"),
    };
    if let Some(key) = settings.0.keys().next() {
        bail!("{key:?} is not a setting of this class");
    }
    let class =
        Class { name: Name::new(name).with_context(|| format!("{name:?} cannot name a class"))?, schedule };
    class.validate()?;
    Ok(class)
}

#[derive(Default)]
struct Settings(BTreeMap<String, u64>);

impl Settings {
    fn take<T: TryFrom<u64>>(&mut self, key: &str) -> Result<Option<T>> {
        let narrow = |value| T::try_from(value).ok().with_context(|| format!("`{key}` is too large"));
        self.0.remove(key).map(narrow).transpose()
    }

    fn require<T: TryFrom<u64>>(&mut self, key: &str) -> Result<T> {
        self.take(key)?.with_context(|| format!("the class lacks `{key}`"))
    }

    fn flag(&mut self, key: &str) -> Result<bool> {
        Ok(self.take::<u64>(key)?.is_some_and(|value| value != 0))
    }
}
