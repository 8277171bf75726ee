//! `pacer usage`: each tenant's totals for a period, from the records on the disk.

use std::collections::BTreeMap;
use std::iter::once;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use chrono::{DateTime, NaiveDate, NaiveTime, SecondsFormat};
use pacer_control::config::{DEFAULT_PATH, Directories};
use pacer_control::usage::{self, Period, Time, Usage};
use serde_json::{Map, json};

/// Rises when a field of the JSON changes its meaning or goes away.
const VERSION: u32 = 1;
/// Bad lines past this many are only counted.
const MAX_WARNINGS: u64 = 100;

type Totals = BTreeMap<String, Usage>;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The file that `pacer shaper run` was given
    #[arg(long, value_name = "FILE", default_value = DEFAULT_PATH)]
    config: PathBuf,
    /// The period's start: 2027-03 or 2027-03-01, in UTC, or 2027-03-01T09:00:00+01:00
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    from: Option<Time>,
    /// The period's end, which is not part of it
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    to: Option<Time>,
    /// Print CSV
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let period = Period { from: args.from, to: args.to };
    ensure!(
        period.from.zip(period.to).is_none_or(|(from, to)| from < to),
        "--to must be later than --from; it is not part of the period, so for one day give the next"
    );
    let directory = usage::directory(&Directories::load(&args.config)?.state_dir);
    let (mut flaws, mut damaged) = (0, 0);
    let totals = usage::total(&directory, period, |flaw| {
        flaws += 1;
        damaged += u64::from(flaw.damage.is_some());
        if flaws <= MAX_WARNINGS {
            eprintln!("warning: {flaw}");
        }
    })?;
    crate::output::print(&match args {
        Args { json: true, .. } => json(&totals, period, damaged)?,
        Args { csv: true, .. } => csv(&totals)?,
        _ => table(&totals),
    })?;
    ensure!(damaged == 0, "the totals may be too low; damaged lines: {damaged}");
    Ok(())
}

fn parse_time(text: &str) -> Result<Time, &'static str> {
    let day = text.parse().or_else(|_| format!("{text}-01").parse::<NaiveDate>()).ok();
    // A year of two digits would be taken for one in antiquity.
    let day = day.filter(|_| text.find('-') == Some(4)).map(|day| day.and_time(NaiveTime::MIN).and_utc());
    day.or_else(|| Some(DateTime::parse_from_rfc3339(text).ok()?.to_utc()))
        .ok_or("write 2027-03, 2027-03-01, or a time with its zone, such as 2027-03-01T09:00:00Z")
}

/// The heading, and a row for each tenant.
fn rows(totals: &Totals, name: impl Fn(&str) -> String) -> Vec<Vec<String>> {
    let heading = once("tenant").chain(Usage::NAMES).map(String::from).collect();
    let row = |(tenant, usage): (&String, &Usage)| {
        once(name(tenant)).chain(usage.0.map(|n| n.to_string())).collect()
    };
    once(heading).chain(totals.iter().map(row)).collect()
}

fn table(totals: &Totals) -> String {
    let rows = rows(totals, |name| name.escape_debug().to_string());
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<_> = (0..=Usage::NAMES.len()).map(width).collect();
    let mut text = String::new();
    for row in &rows {
        text += &format!("{:<1$}", row[0], widths[0]);
        text.extend(row.iter().zip(&widths).skip(1).map(|(cell, width)| format!("  {cell:>width$}")));
        text.push('\n');
    }
    text
}

fn csv(totals: &Totals) -> Result<String> {
    // Quotes do not stop a spreadsheet from running a formula, or from reading `007` and `1-2` as values.
    let as_text =
        |name: &str| if name.starts_with(char::is_alphabetic) { name.into() } else { format!("'{name}") };
    let mut writer = csv::Writer::from_writer(Vec::new());
    rows(totals, as_text).iter().try_for_each(|row| writer.write_record(row))?;
    Ok(String::from_utf8(writer.into_inner()?)?)
}

fn json(totals: &Totals, period: Period, damaged: u64) -> Result<String> {
    let tenant = |(name, usage): (&String, &Usage)| {
        let counters = Usage::NAMES.into_iter().zip(usage.0).map(|(key, count)| (key.into(), json!(count)));
        once(("name".into(), json!(name))).chain(counters).collect::<Map<_, _>>()
    };
    let [from, to] =
        [period.from, period.to].map(|end| end.map(|time| time.to_rfc3339_opts(SecondsFormat::AutoSi, true)));
    let tenants: Vec<_> = totals.iter().map(tenant).collect();
    let document =
        json!({ "version": VERSION, "from": from, "to": to, "damaged_lines": damaged, "tenants": tenants });
    Ok(serde_json::to_string_pretty(&document)? + "\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_stay_text() {
        let names = ["007", "=1+1", "a,\"b\"\n\x1b[2J"];
        let totals = names.map(|name| (name.to_owned(), Usage([1, 2, 3, 4, 5, 6]))).into();
        let text = csv(&totals).unwrap();
        let read: Vec<_> = csv::Reader::from_reader(text.as_bytes()).records().map(Result::unwrap).collect();
        assert_eq!(read.iter().map(|row| &row[0]).collect::<Vec<_>>(), ["'007", "'=1+1", names[2]]);
        assert_eq!(&read[2][6], "6");
        let table = table(&totals);
        assert!(table.lines().count() == 4 && !table.contains('\x1b'), "{table}");
    }

    #[test]
    fn a_time_is_read_only_if_it_has_one_meaning() {
        for text in ["2027-03", "2027-03-01", "2027-03-01T01:00:00+01:00", "2027-03-01 00:00:00Z"] {
            assert_eq!(parse_time(text).unwrap().to_string(), "2027-03-01 00:00:00 UTC");
        }
        for text in ["01/03/2027", "27-03-01", "2027-03-01T00:00:00", "2027-02-30", ""] {
            assert!(parse_time(text).is_err(), "{text}");
        }
    }
}
