//! Usage records, across each way in which a shaper, a supervisor or a tenant can end.

use std::fs;
use std::net::TcpListener;

use rustix::process::Signal;
use serde_json::Value;

use crate::provider::{RUN, kill_shaper, status};
use crate::rig::{Home, Process, backend, eventually, refuses};

const USAGE: &str = "usage --config shaper.toml";
const ALICE: &str = "[tenant.alice]\naddress = '127.0.0.1'\nport = 0\n";

fn configure(home: &Home, interval: &str, tenants: &str) {
    let text = format!("usage_interval = '{interval}'\n[shaper]\nspin = false\nrealtime = false\n{tenants}");
    fs::write(home.path("shaper.toml"), text).unwrap();
}

fn json(home: &Home, line: &str) -> Value {
    let output = home.run(&format!("{line} --json"));
    assert!(output.status.success(), "{output:?}");
    serde_json::from_slice(&output.stdout).unwrap()
}

fn billed(home: &Home, counter: &str) -> u64 {
    json(home, USAGE)["tenants"][0][counter].as_u64().unwrap_or(0)
}

/// A tunnel in which cells never stop.
struct Load {
    _ends: [Process; 2],
    _backend: TcpListener,
}

impl Load {
    fn start(home: &Home) -> Self {
        let backend = backend();
        let to = backend.local_addr().unwrap();
        let serve = home.start(&format!(
            "serve --shaper run/alice.sock --to {to} --key alice.key --classes classes.toml"
        ));
        Self { _ends: [home.connect(&serve, "--key alice.key --class steady"), serve], _backend: backend }
    }
}

/// Waits until this shaper has sent alice some cells, and returns how many.
fn sent(home: &Home) -> u64 {
    let cells = || status(home)["tenants"][0]["traffic"]["cells_sent"].as_u64();
    eventually("cells flow", || cells().filter(|&cells| cells > 500))
}

/// Each life has one tunnel, so their count shows any life that is lost or counted twice.
#[test]
fn kill_9_under_load_loses_nothing_that_was_due_and_counts_nothing_twice() {
    let home = Home::new();
    configure(&home, "1s", ALICE);
    let mut supervisor = home.supervise(RUN);
    let load = Load::start(&home);
    let mut least = sent(&home);
    kill_shaper(&home);
    eventually("a new shaper serves", || (status(&home)["restarts"] == 1).then_some(()));
    least += sent(&home);
    eventually("the records catch up", || (billed(&home, "cells_sent") >= least).then_some(()));

    supervisor.signal(Signal::KILL);
    supervisor.exit();
    drop(load);
    let kept = billed(&home, "cells_sent");
    assert!(kept >= least && billed(&home, "tunnels") == 2, "{}", json(&home, USAGE));

    let mut supervisor = home.supervise(RUN);
    let _load = Load::start(&home);
    let more = sent(&home);
    supervisor.signal(Signal::TERM);
    assert!(supervisor.exit().success());
    assert!(billed(&home, "cells_sent") >= kept + more && billed(&home, "tunnels") == 3);
}

#[test]
fn a_removal_and_a_drain_under_load_do_not_wait_for_the_interval() {
    let home = Home::new();
    configure(&home, "1h", ALICE);
    let mut supervisor = home.supervise(RUN);
    let load = Load::start(&home);
    let mut least = sent(&home);
    for tenants in ["", ALICE] {
        configure(&home, "1h", tenants);
        supervisor.signal(Signal::HUP);
        supervisor.logs("reloaded");
    }
    drop(load);
    let _load = Load::start(&home);
    least += sent(&home);
    assert!(home.run("shaper drain --config shaper.toml --timeout 100ms").status.success());
    assert!(supervisor.exit().success());
    assert!(billed(&home, "cells_sent") >= least && billed(&home, "tunnels") == 2, "{}", json(&home, USAGE));
}

#[test]
fn damage_is_placed_and_the_rest_is_totalled() {
    let home = Home::new();
    configure(&home, "0s", "");
    refuses(&home, RUN, r#"from "1s" to "1h""#);
    configure(&home, "1s", "");
    refuses(&home, USAGE, "has `pacer shaper run` run");
    refuses(&home, &format!("{USAGE} --from 2027-03-01 --to 2027-03-01"), "must be later");

    let record = include_str!("../../../docs/reference/usage-records.md")
        .lines()
        .find(|line| line.contains(" [1,"))
        .unwrap();
    fs::create_dir_all(home.path("state/usage")).unwrap();
    let text = format!("{}\n{record}\n", record.replace("alice", "bob"));
    fs::write(home.path("state/usage/2027-03-01.usage"), text).unwrap();
    let output = home.run(&format!("{USAGE} --from 2027-03 --to 2027-04 --csv"));
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("2027-03-01.usage:1: the checksum is wrong"));
    assert_eq!(
        String::from_utf8_lossy(&output.stdout),
        "tenant,bytes_sent,cells_sent,cells_received,cells_lost,tunnels,exchanges\nalice,496000,400,4,0,1,1\n"
    );
}
