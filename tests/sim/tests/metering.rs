//! No secret reaches a provider's metrics or usage records.

use std::time::Duration;

use pacer_abi::{Class, Exchange, MICROS, MILLIS, Name, Nanos, SECONDS, Schedule, Traffic};
use pacer_control::usage::{Record, Time};
use pacer_control::{Meter, Report, TenantReport, Terms, metrics};
use pacer_sim::{Flow, Node, Setup, World};

/// What the server's guest does, which is secret.
#[derive(Clone, Copy, Debug)]
enum Secret {
    /// After how long, and with how many bytes.
    Answers(Nanos, u64),
    Hangs,
    RuinsItsRegion,
}

const USUAL: Secret = Secret::Answers(0, 40_000);

/// The page and the records at each reading, while four requests cross a lossy network. `plant` edits each report.
fn published(secret: Secret, plant: fn(&Node, &mut TenantReport)) -> Vec<(String, String)> {
    let schedule = Schedule::Exchange(Exchange::new(10 * MILLIS, 500 * MICROS, 40));
    let mut setup = Setup::new(Class { name: Name::DEFAULT, schedule });
    setup.link.loss = 5;
    let (think, bytes) = if let Secret::Answers(think, bytes) = secret { (think, bytes) } else { (0, 100) };
    let request = |n: u64| {
        let mut flow = Flow::new(3 * SECONDS + n * 300 * MILLIS, 100, bytes);
        flow.rounds[0].think = think;
        flow
    };
    let (mut world, mut meter) = (World::new(&setup, (0..4).map(request).collect()), Meter::default());
    world.stop_checking();
    let reading = |tick: u32| {
        world.run_until(Nanos::from(tick) * 100 * MILLIS);
        let server = &mut world.nodes[0];
        if tick >= 32 && !matches!(secret, Secret::Answers(..)) {
            server.paused_until = Nanos::MAX;
            if matches!(secret, Secret::RuinsItsRegion) {
                server.scribble(tick.into(), 1);
            }
        }
        let fault = server.fault().map(|fault| fault.to_string());
        let mut report = TenantReport {
            name: "a".into(),
            address: ([192, 0, 2, 1], 7443).into(),
            admission: Some(1),
            traffic: server.traffic(),
            fault,
            terms: Terms::default(),
        };
        plant(server, &mut report);
        let now = Time::UNIX_EPOCH + Duration::from_nanos(world.now);
        meter.observe(
            &Report { kind: Some("hosted".into()), tenants: vec![report], ..Report::default() },
            now,
        );
        let records = meter.book.unsaved();
        let lines = records.iter().map(Record::line).collect();
        meter.book.saved(records, now);
        (metrics::render(&meter, Duration::from_secs(10), Duration::ZERO), lines)
    };
    let readings = (1..60).map(reading).collect();
    let Traffic { exchanges, cells_lost, .. } = world.nodes[0].traffic();
    assert!(exchanges == 4 && cells_lost > 0, "{secret:?}");
    readings
}

#[test]
fn no_secret_changes_the_metrics_or_the_usage_records() {
    let usual = published(USUAL, |_, _| {});
    for secret in [
        Secret::Answers(0, 0),
        Secret::Answers(0, 500_000),
        Secret::Answers(200 * MILLIS, 1000),
        Secret::Hangs,
        Secret::RuinsItsRegion,
    ] {
        assert!(published(secret, |_, _| {}) == usual, "{secret:?}");
    }
}

#[test]
fn planted_leaks_show_in_both() {
    let differs = |secret, plant: fn(&Node, &mut TenantReport)| {
        let [(pages, records), others]: [(String, String); 2] =
            [USUAL, secret].map(|secret| published(secret, plant).into_iter().unzip());
        pages != others.0 && records != others.1
    };
    assert!(differs(Secret::Answers(0, 0), |server, report| {
        report.traffic.cells_sent = server.guest.counters().payload_cells;
    }));
    assert!(differs(Secret::RuinsItsRegion, |_, report| {
        report.admission = report.admission.filter(|_| report.fault.is_none());
    }));
}
