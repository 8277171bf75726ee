//! Totals the records of a period.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::fs::{self, File};
use std::io::{self, BufReader};
use std::path::Path;

use anyhow::{Context, Result};
use chrono::{NaiveDate, NaiveTime};
use pacer_config::text::{self, Line, LineEnd, Lines};

use super::store::TORN;
use super::{EXTENSION, Record, Time, Usage};

/// Many times the longest record. The rest of a longer line is skipped unread.
const MAX_LINE: u64 = 4096;

/// A span of time, which may be open at either end.
#[derive(Clone, Copy, Debug, Default)]
pub struct Period {
    /// Its first moment.
    pub from: Option<Time>,
    /// The first moment after it.
    pub to: Option<Time>,
}

impl Period {
    fn contains(self, time: Time) -> bool {
        self.from.is_none_or(|from| from <= time) && self.to.is_none_or(|to| time < to)
    }

    fn touches(self, day: NaiveDate) -> bool {
        self.from.is_none_or(|from| from.date_naive() <= day)
            && self.to.is_none_or(|to| day.and_time(NaiveTime::MIN).and_utc() < to)
    }
}

/// A line that was not counted.
#[derive(Debug)]
pub struct Flaw<'a> {
    /// Its file.
    pub path: &'a Path,
    /// Its number, from 1.
    pub line: u64,
    /// What is wrong, or `None` if its write never finished, which is no damage.
    pub damage: Option<&'static str>,
}

impl fmt::Display for Flaw<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let why = self.damage.unwrap_or("a write did not finish here");
        write!(f, "{}:{}: {why}", self.path.display(), self.line)
    }
}

/// What each tenant used in a period. A bad line goes to `report_flaw`, and the rest are still read.
pub fn total(
    directory: &Path,
    period: Period,
    mut report_flaw: impl FnMut(Flaw<'_>),
) -> Result<BTreeMap<String, Usage>> {
    let mut days = days(directory).with_context(|| {
        format!("cannot read {}; has `pacer shaper run` run with this file?", directory.display())
    })?;
    days.retain(|&day| period.touches(day));
    let mut totals = BTreeMap::<_, Usage>::new();
    for day in days {
        let path = super::file(directory, day);
        let mut series = HashMap::<_, Usage>::new();
        let count = |record: Record| {
            let added =
                series.entry((record.tenant.clone(), record.series)).or_default().advance_to(record.usage);
            if period.contains(record.time) {
                *totals.entry(record.tenant).or_default() += added;
            }
        };
        read(&path, count, &mut report_flaw).with_context(|| format!("cannot read {}", path.display()))?;
    }
    Ok(totals)
}

fn days(directory: &Path) -> io::Result<Vec<NaiveDate>> {
    let mut days = Vec::new();
    for entry in fs::read_dir(directory)? {
        let name = entry?.file_name();
        days.extend(name.to_str().and_then(|name| name.strip_suffix(EXTENSION)?.parse::<NaiveDate>().ok()));
    }
    days.sort_unstable();
    days.dedup();
    Ok(days)
}

fn read(
    path: &Path,
    mut count: impl FnMut(Record),
    report_flaw: &mut impl FnMut(Flaw<'_>),
) -> io::Result<()> {
    // Records are checksummed bytes, so they are not decoded first.
    let mut lines = Lines::new(BufReader::new(File::open(path)?), MAX_LINE);
    while let Some(Line { number: line, bytes, end }) = lines.next_line()? {
        if end == LineEnd::TooLong {
            report_flaw(Flaw { path, line, damage: Some("this line is too long for a usage record") });
            continue;
        }
        let text = text::lossy(bytes);
        let text = text.trim_matches(text::is_blank);
        // Lines that end in a bare CR run together, and must not pass for one unfinished write.
        let torn = (end == LineEnd::EndOfFile || text.ends_with(TORN)) && !text.contains('\r');
        match Record::parse(text.trim_end_matches(TORN)) {
            Ok(record) => count(record),
            Err(_) if text.is_empty() => {}
            Err(why) => report_flaw(Flaw { path, line, damage: (!torn).then_some(why) }),
        }
    }
    Ok(())
}
