//! Reading logs, and cutting them into exchanges.

use pacer_abi::{Class, Exchange, MILLIS, Name, Release, Schedule, Steady};
use pacer_core::{Record, Step};
use pacer_schedule::log::{self, Header};
use pacer_schedule::{Goal, Model, Profile, Recipe, Recording, Sample, Server};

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
fn a_log_keeps_its_servers_classes_file() {
    let file = "# Mine.\n\n[shaper]\n  spin = false\n[class.small]\ndelay = '9ms'\nspacing = '1ms'\ncells = 3\ncell_size = 304\n";
    let server = Server::new(file.into(), 1160, true).unwrap();
    // With 232 bytes in a cell, this request fills three of its four, so the anchor comes 1 ms after it.
    let log = server.to_string()
        + "0 1 open 0\n0 1 arrival 600\n5000000 1 anchor 0\n6000000 1 write 9\n6000000 1 close 0\n";
    for text in [log.clone(), format!("\u{feff}{}", log.replace('\n', "\r\n"))] {
        let (recording, read) = Recording::read_with_server(text.as_bytes(), |_| {}).unwrap();
        assert_eq!((&read, &recording.samples[0].writes[..]), (&server, &[(2 * MILLIS, 9)][..]));
    }
}

/// `default` and three classes that it may name, with a 304 for each of `responses`: its class, and its time in milliseconds.
fn fit_revalidations(
    names: [&str; 3],
    has_map: bool,
    responses: &[(u64, u64)],
) -> (Vec<Exchange>, Vec<String>) {
    let class =
        |name, more| format!("[class.{name}]\ndelay = '900ms'\nspacing = '1ms'\ncells = 300\n{more}\n");
    let file = class("default", "indicator_at = '900ms'")
        + &names.map(|name| class(name, "nameable = true")).concat();
    let flow = |(flow, (class, wait)): (u64, &(u64, u64))| {
        let steps = [
            (0, "open", 0),
            (0, "arrival", 4000),
            (0, "anchor", 0),
            (0, "indicator", *class),
            (*wait, "write", 200),
            (*wait, "close", 0),
        ];
        steps
            .map(|(time, step, value)| format!("{} {flow} {step} {value}\n", (flow * 2000 + time) * MILLIS))
            .concat()
    };
    let log = Server::new(file, 1000, has_map).unwrap().to_string()
        + &(1..).zip(responses).map(flow).collect::<String>();
    let (recording, server) = Recording::read_with_server(log.as_bytes(), |_| {}).unwrap();
    let (profile, _) = Profile::with_classes(&recording, &server, Recipe::Replay, &GOAL).unwrap();
    let exchange = |class: &Class| match class.schedule {
        Schedule::Exchange(exchange) => exchange,
        Schedule::Steady(_) => panic!("{class:?}"),
    };
    (profile.fitted.iter().map(exchange).collect(), profile.warnings)
}

#[test]
fn a_mapped_class_keeps_its_cells_however_small_its_responses_were() {
    let cells = |names, has_map| {
        let (classes, _) = fit_revalidations(names, has_map, &[[(0, 1)].as_slice(), &[(1, 1); 120]].concat());
        classes.iter().map(|class| class.cells).collect::<Vec<_>>()
    };
    assert_eq!(cells(["a", "b", "c"], true), [300; 4]);
    assert_eq!(cells(["c300", "c301", "c302"], false), [300; 4]);
    assert_eq!(cells(["a", "b", "c"], false), [1, 1, 300, 300]);
}

#[test]
fn mapped_classes_share_their_times_but_a_slow_one_keeps_its_own() {
    let (classes, warnings) =
        fit_revalidations(["a", "b", "c"], true, &[[(1, 10); 300].as_slice(), &[(2, 500)]].concat());
    let [_, quick, slow, unused] = classes[..] else { panic!("{classes:?}") };
    // The lead adds 1 ms, and a fifth request slot takes it off.
    assert_eq!([quick.delay, unused.delay], [10 * MILLIS; 2]);
    assert!(slow.delay > 500 * MILLIS && warnings.is_empty(), "{slow:?} {warnings:?}");
    let (_, warnings) = fit_revalidations(["a", "b", "c"], true, &[(1, 10), (2, 10)]);
    assert!(matches!(&warnings[..], [only] if only.contains("2 responses in all")), "{warnings:?}");
}

#[test]
fn a_response_that_is_read_as_it_arrives_starts_early_with_phases() {
    // A head of 20 cells is ready after 2 ms, and 5 more after 300 ms.
    let flow = |n: u64| {
        let steps = [
            (0, "open", 0),
            (0, "arrival", 900),
            (0, "anchor", 0),
            (2, "write", 20_000),
            (300, "write", 5000),
            (300, "close", 0),
        ];
        steps
            .map(|(time, step, value)| format!("{} {n} {step} {value}\n", (n * 1000 + time) * MILLIS))
            .concat()
    };
    let fit = |release| {
        let file = format!(
            "[class.default]\ndelay = '1s'\nspacing = '1ms'\ncells = 99\nrequest_cells = 1\nrelease = '{release}'\n"
        );
        let log =
            Server::new(file, 1000, false).unwrap().to_string() + &(1..=200).map(flow).collect::<String>();
        let (recording, server) = Recording::read_with_server(log.as_bytes(), |_| {}).unwrap();
        let (profile, classes) = Profile::with_classes(&recording, &server, Recipe::Replay, &GOAL).unwrap();
        (profile.classes[0].fitted, classes.options_of(Name::DEFAULT).phases)
    };
    let ((flat, none), (early, phases)) = (fit("end"), fit("immediate"));
    assert!(none.is_empty() && flat.delay_ns > 250 * MILLIS, "{flat:?}");
    assert!(phases.time_of(19, early.spacing_ns) + early.delay_ns < 25 * MILLIS, "{early:?} {phases:?}");
    assert!(
        early.cells <= 28 && (305 * MILLIS..320 * MILLIS).contains(&early.duration_ns),
        "{early:?} {phases:?}"
    );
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
        ("GET /\n".into(), "line 1: expected `pacer-log 2`"),
        ("pacer-log 3\n".into(), "version 3"),
        ("pacer-log 2\n| [class.a]\n| colour = 1\n".into(), "classes file:2"),
        ("x".repeat(3 << 20), "line 1 is over 2097152 bytes"),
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
