//! Usage files: what a crash, a failed write, a clock or damage does to the totals.

use std::fs;
use std::path::{Path, PathBuf};

use pacer_control::usage::{self, Period, Record, Time, Totals, Usage};
use tempfile::TempDir;

fn at(text: &str) -> Time {
    format!("2027-03-{text}Z").parse().unwrap()
}

fn first_day(directory: &TempDir) -> PathBuf {
    directory.path().join("2027-03-01.usage")
}

/// Charges tenant `a`, and saves.
fn charge(totals: &mut Totals, directory: &Path, amount: u64, time: &str) -> anyhow::Result<()> {
    totals.add("a", Usage([amount; 6]), at(time));
    let records = totals.unsaved();
    usage::append(directory, &records)?;
    totals.saved(records, at(time));
    Ok(())
}

/// Tenant `a`'s total, and the damaged lines.
fn read(directory: &TempDir, period: Period) -> (u64, Vec<u64>) {
    let mut damaged = Vec::new();
    let totals =
        usage::total(directory.path(), period, |flaw| damaged.extend(flaw.damage.map(|_| flaw.line)));
    (totals.unwrap().get("a").map_or(0, |usage| usage.0[0]), damaged)
}

/// A file of three lines, with running totals of 1, 11 and 111.
fn sample() -> (TempDir, String) {
    let (directory, mut totals) = (TempDir::new().unwrap(), Totals::default());
    for (amount, time) in [(1, "01T00:00:00"), (10, "01T00:00:10"), (100, "01T00:00:20")] {
        charge(&mut totals, directory.path(), amount, time).unwrap();
    }
    let text = fs::read_to_string(first_day(&directory)).unwrap();
    (directory, text)
}

#[test]
fn the_format_is_the_documented_one() {
    let time = at("01T09:00:10");
    let usage = Usage([496_000, 400, 4, 0, 1, 1]);
    let line = Record { time, tenant: "alice".into(), series: 1_803_891_600_000_000, usage }.line();
    assert!(include_str!("../../../docs/reference/usage-records.md").contains(&line), "{line}");
}

#[test]
fn a_crash_at_any_byte_costs_only_the_unfinished_record() {
    let (directory, text) = sample();
    let whole = text.trim_end().rfind('\n').unwrap() + 1;
    for cut in whole..=text.len() {
        fs::write(first_day(&directory), &text[..cut]).unwrap();
        let kept = if cut < text.len() - 1 { 11 } else { 111 };
        assert_eq!(read(&directory, Period::default()), (kept, vec![]));
        charge(&mut Totals::default(), directory.path(), 1000, "01T00:01:00").unwrap();
        assert_eq!(read(&directory, Period::default()), (kept + 1000, vec![]));
    }
}

#[test]
fn damage_to_any_byte_is_placed_and_the_next_record_makes_up_for_it() {
    let (directory, text) = sample();
    for index in text.find('\n').unwrap() + 1..text.trim_end().rfind('\n').unwrap() {
        for flip in [0x01, 0x80] {
            let mut bytes = text.clone().into_bytes();
            bytes[index] ^= flip;
            fs::write(first_day(&directory), bytes).unwrap();
            assert_eq!(read(&directory, Period::default()), (111, vec![2]), "byte {index}");
        }
    }
    let future = format!("{:08x} [2,{{}}]", crc32fast::hash(b"[2,{}]"));
    fs::write(first_day(&directory), format!("{}\n{future}\n{text}", "x".repeat(100_000))).unwrap();
    assert_eq!(read(&directory, Period::default()), (111, vec![1, 2]));
    fs::write(first_day(&directory), text.replace('\n', "\r")).unwrap();
    assert_eq!(read(&directory, Period::default()), (0, vec![1]));
}

#[test]
fn repeats_and_an_editors_habits_change_nothing() {
    let (directory, text) = sample();
    fs::write(first_day(&directory), format!("\u{feff}{text}\n{text}").replace('\n', "\r\n")).unwrap();
    assert_eq!(read(&directory, Period::default()), (111, vec![]));
}

#[test]
fn a_failed_write_across_midnight_is_made_up_for_once() {
    let (directory, mut totals) = (TempDir::new().unwrap(), Totals::default());
    let obstacle = directory.path().join("2027-03-02.usage");
    fs::create_dir(&obstacle).unwrap();
    totals.add("a", Usage([1; 6]), at("01T23:59:59"));
    charge(&mut totals, directory.path(), 10, "02T00:00:00").unwrap_err();
    fs::remove_dir(obstacle).unwrap();
    charge(&mut totals, directory.path(), 100, "02T00:00:10").unwrap();
    // The clock is set back to a day that was settled.
    charge(&mut totals, directory.path(), 1000, "01T23:59:50").unwrap();
    assert_eq!(totals.unsaved(), []);
    let midnight = Some(at("02T00:00:00"));
    assert_eq!(read(&directory, Period { from: None, to: midnight }).0, 1001);
    assert_eq!(read(&directory, Period { from: midnight, to: None }).0, 110);
}

#[test]
fn adjacent_periods_add_up() {
    let (directory, _) = sample();
    for (cut, before) in [("01T00:00:00", 0), ("01T00:00:10", 1), ("01T00:00:11", 11), ("02T00:00:00", 111)] {
        let cut = Some(at(cut));
        assert_eq!(read(&directory, Period { from: None, to: cut }).0, before);
        assert_eq!(read(&directory, Period { from: cut, to: None }).0, 111 - before);
    }
}
