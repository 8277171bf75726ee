//! Reading logs, and cutting them into exchanges.

use pacer_abi::{Class, Exchange, MILLIS, Name, Release, Schedule, Steady};
use pacer_core::{Record, Step};
use pacer_schedule::log::{self, Header};
use pacer_schedule::{Goal, Model, Profile, Recipe, Recording, Sample};

const GOAL: Goal = Goal::new(Model { capacity: 1000, lead: MILLIS }, 10_000, MILLIS);

fn header() -> Header {
    let plain = Exchange { request_cells: 2, ..Exchange::new(50 * MILLIS, MILLIS, 100) };
    let classes = [
        ("default", Schedule::Exchange(Exchange { indicator_at: Some(20 * MILLIS), ..plain })),
        (
            "big",
            Schedule::Exchange(Exchange {
                nameable: true,
                extend: Some(9),
                release: Release::Immediate,
                ..plain
            }),
        ),
        (
            "browse",
            Schedule::Steady(Steady {
                spacing: MILLIS,
                up_spacing: 2 * MILLIS,
                lease: Some(9 * MILLIS),
                linger: 0,
            }),
        ),
    ];
    let classes = classes.map(|(name, schedule)| Class { name: Name::new(name).unwrap(), schedule });
    Header { capacity: 1000, classes: classes.into() }
}

/// A log from records that are parted by commas, and timed in milliseconds.
fn text(records: &str) -> String {
    let lines = records.split(',').map(|record| record.trim().replacen(' ', "000000 ", 1) + "\n");
    header().to_string() + &lines.collect::<String>()
}

fn read(records: &str) -> Recording {
    Recording::read(text(records).as_bytes()).unwrap()
}

fn refusal(text: &str) -> String {
    let profile = Recording::read(text.as_bytes()).and_then(|log| Profile::new(&log, Recipe::Replay, &GOAL));
    format!("{:#}", profile.unwrap_err())
}

const ONE: &str = "10 1 open 0, 10 1 arrival 80, 11 1 anchor 0, 15 1 write 5000, 15 1 close 0";

#[test]
fn what_is_written_is_read_back() {
    let records: Vec<_> = (1..=9).map(|code| Record::decode([u64::MAX, 7, code, 1]).unwrap()).collect();
    assert_eq!(records[7].step, Step::Dropped);
    let (text, mut found) = (header().to_string() + &log::lines(&records), Vec::new());
    assert_eq!(log::read(text.as_bytes(), |_, record| found.push(record)).unwrap(), header());
    assert_eq!(found, records);
}

#[test]
fn a_log_that_was_edited_or_cut_off_reads_the_same() {
    let clean = text(ONE);
    let windows =
        format!("\u{feff}# a note\r\n\r\n{}", clean.replace('\n', " \r\n").replace("write", "WRITE"));
    for variant in [windows, clean.replace(' ', "\t"), clean.trim_end().into(), clean + "16000000 2 op"] {
        assert_eq!(Recording::read(variant.as_bytes()).unwrap(), read(ONE), "{variant}");
    }
}

#[test]
fn bad_logs_are_refused_with_the_place_and_the_cause() {
    for (text, expected) in [
        (String::new(), "it is empty"),
        ("GET /\n".into(), "line 1: expected `pacer-log 1`"),
        ("pacer-log 2\n".into(), "version 2"),
        ("x".repeat(5000), "line 1 is over 1024 bytes"),
        (text("1 1 open 3"), "line 6: the header has no class 3"),
        (text("1 1 write 1.5"), "line 6: \"1.5\" is not a whole number"),
        (text(ONE).repeat(2), "line 11: a second log"),
        (text(ONE).replace("cells=100", "cells=100 colour=1"), "line 3: \"colour\" is not a setting"),
        (header().to_string(), "no whole response"),
        (text("1 1 open 2, 1 1 arrival 80, 2 1 close 0"), "no whole page load"),
        (
            text(&format!("1 1 open 2, 1 1 arrival 80{}", ", 2 1 write 1073741824".repeat(9))),
            "outlast any lease",
        ),
        (text("1 1 open 0, 1 1 anchor 0, 2 1 write 9, 2 1 overrun 0"), "every response overran"),
    ] {
        assert!(refusal(&text).contains(expected), "{}", refusal(&text));
    }
}

#[test]
fn a_flow_is_cut_at_each_request() {
    let recording = read(
        "10 1 open 0, 10 1 arrival 80, 10 1 write 700, 11 1 anchor 0, \
         200 1 arrival 2000, 200 1 anchor 0, 400 1 arrival 1500, 400 1 anchor 0, 403 1 indicator 1, \
         404 1 write 9000, 9000 1 write 24, 9000 1 close 0",
    );
    let quick = Sample { request: 80, writes: vec![(0, 700)], ..Sample::default() };
    let (indicator, writes) = (Some(3 * MILLIS), vec![(4 * MILLIS, 9000)]);
    let spilt = Sample { class: 1, request: 3500, indicator, writes, tail: 24, ..Sample::default() };
    assert_eq!(recording.samples, [quick, spilt]);
}

#[test]
fn exchanges_that_were_cut_short_are_not_trusted() {
    let recording = read(&format!(
        "{ONE}, 20 2 open 0, 21 2 anchor 0, 22 2 write 10, 23 0 dropped 6, 24 2 write 10, 24 2 close 0, \
         30 3 open 0, 31 3 anchor 0, 32 3 write 900000, 32 3 close 0, 99 3 overrun 0, \
         100 4 open 0, 101 4 anchor 0, 102 4 write 70000"
    ));
    assert_eq!((recording.incomplete, recording.dropped_records), (2, 6));
    let profile = Profile::new(&recording, Recipe::Replay, &GOAL).unwrap();
    let class = &profile.classes[0];
    assert_eq!((class.responses, class.censored, class.fitted.cells), (2, 1, 5));
    assert!(profile.warnings.iter().any(|warning| warning.contains("will miss the overrun rate")));
}

#[test]
fn steady_traffic_is_cut_into_loads_by_tunnel_and_by_silence() {
    // Flows 1 and 2 share a tunnel. Flow 1's large write keeps it busy for 2 s.
    let recording = read(
        "10 1 open 2, 10 1 tunnel 5, 11 1 arrival 80, 12 3 open 2, 12 3 tunnel 6, 13 3 arrival 30, \
         14 1 write 2000000, 15 3 write 300, 2500 2 open 2, 2500 2 tunnel 5, 2501 2 arrival 20, 2502 2 write 7, \
         4000 1 arrival 50, 4001 1 write 500, 6000 1 write 24, \
         8000 1 arrival 60, 8001 1 write 600, 8002 0 dropped 4, 8003 1 write 600",
    );
    let (loads, others) = recording.steady.loads(&recording.header, 2, GOAL.idle);
    let sizes: Vec<_> = loads.iter().map(|load| (load.bytes(false), load.bytes(true))).collect();
    assert_eq!((sizes, others), (vec![(100, 2_000_007), (50, 500), (30, 300)], 2));
}

#[test]
fn the_papers_recipe_takes_its_percentiles() {
    // Flow n starts its response after n ms, and sends its other two cells n ms apart.
    let flow = |n: u64| {
        let writes = [1, 2, 3].map(|k| format!("{} {n} write 1000", 1000 + k * n)).join(",");
        format!("1000 {n} open 1, 1000 {n} arrival 1500, 1000 {n} anchor 0, {writes}, 2000 {n} close 0")
    };
    let recording = read(&(1..=200).map(flow).collect::<Vec<_>>().join(","));
    let fitted = Profile::new(&recording, Recipe::Paper, &GOAL).unwrap().classes[0].fitted;
    assert_eq!((fitted.delay_ns, fitted.spacing_ns, fitted.cells), (199 * MILLIS, 180 * MILLIS, 4));
}
