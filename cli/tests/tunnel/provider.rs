//! `pacer shaper run` with the hosted shaper, and tenants that join it.

use std::fs;
use std::io::Write;
use std::net::TcpListener;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::rig::{Home, Process, accept, backend, eventually, expect, expect_reset, pattern, refuses};

pub(crate) const RUN: &str = "shaper run --config shaper.toml";

pub(crate) fn configure(home: &Home, names: &[&str]) {
    let tenants = names.iter().map(|name| format!("[tenant.{name}]\naddress = '127.0.0.1'\nport = 0\n"));
    let text = format!("[shaper]\nspin = false\nrealtime = false\n{}", tenants.collect::<String>());
    fs::write(home.path("shaper.toml"), text).unwrap();
}

pub(crate) fn status(home: &Home) -> Value {
    serde_json::from_slice(&home.run("shaper status --config shaper.toml --json").stdout).unwrap()
}

pub(crate) fn kill_shaper(home: &Home) {
    let pid = status(home)["pid"].as_i64().unwrap().try_into().unwrap();
    kill_process(Pid::from_raw(pid).unwrap(), Signal::KILL).unwrap();
}

pub(crate) struct Tenant {
    pub connect: Process,
    pub serve: Process,
    pub backend: TcpListener,
}

impl Tenant {
    pub(crate) fn join(home: &Home, name: &str) -> Self {
        let backend = backend();
        let to = backend.local_addr().unwrap();
        let serve = home.start(&format!(
            "serve --shaper run/{name}.sock --to {to} --key alice.key --classes classes.toml"
        ));
        let server = serve.address;
        let connect = home.start(&format!("connect {server} --listen 127.0.0.1:0 --key alice.key"));
        connect.logs("top speed");
        Self { connect, serve, backend }
    }

    pub(crate) fn transfer(&self) {
        let mut client = self.connect.open();
        client.write_all(b"?").unwrap();
        let mut server = accept(&self.backend);
        server.write_all(&pattern(20_000)).unwrap();
        expect(&client, &pattern(20_000));
    }
}

#[test]
fn tenants_come_and_go_without_disturbing_the_rest() {
    let home = Home::new();
    configure(&home, &["alice", "bob"]);
    let supervisor = home.supervise(RUN);
    let (alice, bob) = (Tenant::join(&home, "alice"), Tenant::join(&home, "bob"));
    bob.transfer();

    configure(&home, &["alice", "carol"]);
    supervisor.signal(Signal::HUP);
    supervisor.logs("reloaded");
    bob.serve.logs("has gone");
    assert!(!home.path("run/bob.sock").exists());
    Tenant::join(&home, "carol").transfer();

    configure(&home, &["no.such"]);
    supervisor.signal(Signal::HUP);
    supervisor.logs("nothing has changed");
    alice.transfer();
    let status = status(&home);
    assert_eq!(status["restarts"], 0);
    assert_eq!(status["tenants"][0]["traffic"]["tunnels"], 1);
}

#[test]
fn a_guest_outlasts_the_shaper_and_the_supervisor() {
    let home = Home::new();
    configure(&home, &["alice"]);
    let mut supervisor = home.supervise(RUN);
    let alice = Tenant::join(&home, "alice");
    assert!(String::from_utf8_lossy(&home.run(RUN).stderr).contains("another `pacer shaper run`"));

    kill_shaper(&home);
    alice.serve.logs("joined a new shaper");
    eventually("the client is back", || {
        (status(&home)["tenants"][0]["traffic"]["tunnels"] == 1).then_some(())
    });
    assert_eq!(status(&home)["restarts"], 1);
    alice.transfer();

    supervisor.signal(Signal::KILL);
    supervisor.exit();
    let _next = home.supervise(RUN);
    alice.serve.logs("joined a new shaper");
}

#[test]
fn a_guest_dials_out_through_its_shaper_if_it_may() {
    let home = Home::new();
    configure(&home, &["back", "closed", "front"]);
    let mut config = fs::OpenOptions::new().append(true).open(home.path("shaper.toml")).unwrap();
    config.write_all(b"outward = true\n").unwrap();
    let _supervisor = home.supervise(RUN);
    let Tenant { serve, backend, .. } = Tenant::join(&home, "back");
    let line = format!("connect {} --key alice.key --stdio --shaper", serve.address);
    refuses(&home, &format!("{line} run/closed.sock"), "`outward = true`");
    refuses(&home, &format!("{line} run/back.sock"), "a guest already");
    refuses(&home, &format!("{line} run/none.sock"), "cannot reach run/none.sock");
    refuses(&home, &line.replace("--shaper", "--device none"), "cannot use none");

    let connect = home.connect(&serve, "--key alice.key --shaper run/front.sock");
    let tenant = Tenant { connect, serve, backend };
    tenant.transfer();

    let mut client = tenant.connect.open();
    client.write_all(b"?").unwrap();
    let _server = accept(&tenant.backend);
    kill_shaper(&home);
    expect_reset(&client);
    tenant.connect.logs("joined a new shaper");
    tenant.connect.logs("is up");
    tenant.transfer();
}
