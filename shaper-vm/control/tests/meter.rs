//! What a supervisor's reports become, as metrics and as usage records.

use std::time::Duration;

use pacer_abi::{MICROS, Traffic};
use pacer_control::usage::Time;
use pacer_control::{Meter, Report, TenantReport, Terms, metrics};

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
