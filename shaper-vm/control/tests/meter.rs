//! What a supervisor's reports become, as metrics and as usage records.

use std::time::Duration;

use pacer_abi::{Class, Exchange, MICROS, MILLIS, Name, Nanos, SECONDS, Schedule, Traffic};
use pacer_control::usage::{Record, Time};
use pacer_control::{Meter, Report, TenantReport, Terms, metrics};
use pacer_sim::{Flow, Node, Setup, World};

fn tenant(name: &str, admission: Option<u64>, cells_sent: u64) -> TenantReport {
    let traffic = Traffic { cells_sent, ..Traffic::default() };
    TenantReport {
        name: name.into(),
        address: ([192, 0, 2, 1], 7443).into(),
        admission,
        traffic,
        fault: None,
        terms: Terms {
            max_rate: Some(1000),
            tunnels: 2,
            exchanges: 3,
            classes: 4,
            memory: 5,
            ..Terms::default()
        },
    }
}

fn running(tenants: Vec<TenantReport>) -> Report {
    Report { kind: Some("hosted".into()), link: true, margin: 35 * MICROS, tenants, ..Report::default() }
}

fn page(meter: &Meter) -> String {
    metrics::render(meter, Duration::from_secs(10), Duration::ZERO)
}

fn sample(meter: &Meter, series: &str) -> Option<u64> {
    page(meter).lines().find_map(|line| line.strip_prefix(series)?.trim().parse().ok())
}

#[test]
fn a_tenants_cells_count_once_whatever_befalls_it() {
    let mut meter = Meter::default();
    for (event, reading, shown) in [
        ("it is served", Some((Some(1), 5)), Some(5)),
        ("a reading is missing", Some((Some(1), 0)), Some(5)),
        ("the next is not", Some((Some(1), 7)), Some(7)),
        ("the shaper is gone", Some((None, 0)), Some(7)),
        ("a new one serves it", Some((Some(2), 3)), Some(10)),
        ("it is changed, and overtakes its last reading", Some((Some(3), 4)), Some(14)),
        ("it is removed", None, None),
        ("it comes back", Some((Some(4), 6)), Some(6)),
    ] {
        let tenants = reading.map(|(admission, cells)| tenant("a", admission, cells));
        meter.observe(&running(tenants.into_iter().collect()), Time::UNIX_EPOCH);
        assert_eq!(sample(&meter, r#"pacer_tenant_cells_sent_total{tenant="a"}"#), shown, "{event}");
    }
    let billed: Vec<_> = meter.book.unsaved().iter().map(|record| record.usage.0).collect();
    assert_eq!(billed, [[0, 20, 0, 0, 0, 0]]);
}

#[test]
fn the_shapers_counters_carry_on_across_a_restart() {
    let mut meter = Meter::default();
    for (report, shown) in [
        (Report { epochs: 50, missed: 2, ..running(Vec::new()) }, [1, 50, 2]),
        (Report::default(), [0, 50, 2]),
        (Report { restarts: 1, epochs: 60, missed: 1, ..running(Vec::new()) }, [1, 110, 3]),
    ] {
        meter.observe(&report, Time::UNIX_EPOCH);
        let names = ["pacer_shaper_up", "pacer_epochs_total", "pacer_missed_deadlines_total"];
        assert_eq!(names.map(|name| sample(&meter, name)), shown.map(Some));
    }
}

/// `cargo xtask test provider` gives the same file to `promtool` and to Prometheus.
#[test]
fn any_name_stays_one_label() {
    let names: Vec<String> = serde_json::from_str(include_str!("hostile/names.json")).unwrap();
    let mut meter = Meter::default();
    let tenants = names.iter().zip(1..).map(|(name, cells)| tenant(name, Some(1), cells)).collect();
    meter.observe(&Report { spare_regions: Some(2), ..running(tenants) }, Time::UNIX_EPOCH);
    assert!(page(&meter) == include_str!("hostile/metrics.txt"), "the page is now:\n{}<<<", page(&meter));
}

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
        let mut report = TenantReport { traffic: server.traffic(), fault, ..tenant("a", Some(1), 0) };
        plant(server, &mut report);
        let now = Time::UNIX_EPOCH + Duration::from_nanos(world.now);
        meter.observe(&running(vec![report]), now);
        let records = meter.book.unsaved();
        let lines = records.iter().map(Record::line).collect();
        meter.book.saved(records, now);
        (page(&meter), lines)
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
