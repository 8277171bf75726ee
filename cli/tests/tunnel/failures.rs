//! Every failure is a reset and a clear message, never a clean end of stream.

use std::io::Write;
use std::net::TcpStream;
use std::time::Duration;

use rustix::net::sockopt::set_socket_linger;
use rustix::process::{Pid, Signal, kill_process};

use crate::rig::{Rig, eventually, expect, expect_reset, pattern};

/// A connection in the middle of a transfer each way: the client's end and the back end's.
fn midway(rig: &Rig) -> (TcpStream, TcpStream) {
    let (mut client, mut server) = (rig.connect.open(), rig.accept());
    client.write_all(b"half a request").unwrap();
    server.write_all(b"half a response").unwrap();
    expect(&server, b"half a request");
    expect(&client, b"half a response");
    (client, server)
}

fn shaper_pid(rig: &Rig) -> i32 {
    rig.home.status("serve")["shaper_pid"].as_i64().unwrap().try_into().unwrap()
}

#[test]
fn a_response_too_large_for_its_class_is_reset() {
    let rig = Rig::new("default");
    let mut client = rig.connect.open();
    client.write_all(b"request").unwrap();
    let mut server = rig.accept();
    expect(&server, b"request");
    server.write_all(&pattern(50_000)).unwrap();
    drop(server);
    expect_reset(&client);
    let line = rig.serve.logs("overrun");
    assert!(line.contains("`default`") && line.contains("at least"), "{line}");
    assert_eq!(rig.home.status("serve")["ledger"]["reset"]["count"], 1);
}

#[test]
fn a_response_after_its_exchange_is_reset() {
    let rig = Rig::new("default");
    let mut client = rig.connect.open();
    client.write_all(b"request").unwrap();
    let mut server = rig.accept();
    rig.home.traffic("connect", "cells_received", 40);
    server.write_all(b"too late").unwrap();
    expect_reset(&client);
    let line = rig.serve.logs("overrun");
    assert!(line.contains("`default`") && line.contains("late by"), "{line}");
}

#[test]
fn a_reset_crosses_the_tunnel_in_each_direction() {
    let rig = Rig::new("steady");
    for swap in [false, true] {
        let (client, server) = midway(&rig);
        let (failing, other) = if swap { (server, client) } else { (client, server) };
        set_socket_linger(&failing, Some(Duration::ZERO)).unwrap();
        drop(failing);
        expect_reset(&other);
    }
}

/// By then the flow has a large buffer, so the relay reads the reset in a splice.
#[test]
fn a_reset_after_much_data_crosses_the_tunnel_too() {
    let (rig, bytes) = (Rig::new("steady"), pattern(150_000));
    let (client, mut server) = midway(&rig);
    server.write_all(&bytes).unwrap();
    expect(&client, &bytes);
    set_socket_linger(&server, Some(Duration::ZERO)).unwrap();
    drop(server);
    expect_reset(&client);
}

#[test]
fn a_back_end_that_is_down_gives_a_reset() {
    let rig = Rig::new("steady");
    // This refuses connections, and keeps the port from going to another test.
    rustix::net::shutdown(&rig.backend, rustix::net::Shutdown::Read).unwrap();
    expect_reset(&rig.connect.open());
    rig.serve.logs("check --to");
}

#[test]
fn stopping_either_end_resets_both_connections() {
    for signal in [Signal::TERM, Signal::KILL] {
        for stop_serve in [false, true] {
            let mut rig = Rig::impatient("steady");
            let (client, server) = midway(&rig);
            let process = if stop_serve { &mut rig.serve } else { &mut rig.connect };
            process.signal(signal);
            assert_eq!(process.exit().success(), signal == Signal::TERM);
            expect_reset(&client);
            expect_reset(&server);
        }
    }
}

#[test]
fn the_shaper_does_not_outlive_serve() {
    let rig = Rig::new("default");
    let stat = format!("/proc/{}/stat", shaper_pid(&rig));
    let running = || std::fs::read_to_string(&stat).is_ok_and(|stat| !stat.contains(") Z "));
    assert!(running());
    rig.serve.signal(Signal::KILL);
    eventually("the shaper exits", || (!running()).then_some(()));
}

#[test]
fn serve_replaces_a_shaper_that_dies() {
    let rig = Rig::impatient("steady");
    let (client, server) = midway(&rig);
    let first = shaper_pid(&rig);
    kill_process(Pid::from_raw(first).unwrap(), Signal::KILL).unwrap();
    expect_reset(&server);
    expect_reset(&client);
    rig.connect.logs("is up");
    midway(&rig);
    assert_ne!(shaper_pid(&rig), first);
}

#[test]
fn an_unknown_class_ends_connect() {
    let rig = Rig::new("default");
    let server = rig.serve.address;
    let mut connect =
        rig.home.start(&format!("connect {server} --listen 127.0.0.1:0 --key alice.key --class nope"));
    assert!(connect.logs("error:").contains("has no class `nope`"));
    assert!(!connect.exit().success());
}

#[test]
fn a_wrong_key_is_explained() {
    let rig = Rig::new("default");
    assert!(rig.home.run("keygen --out other.key").status.success());
    let connect =
        rig.home.start(&format!("connect {} --listen 127.0.0.1:0 --key other.key", rig.serve.address));
    let client = connect.open();
    let line = connect.logs("does not answer");
    for cause in ["key", "address", "firewall", "path MTU"] {
        assert!(line.contains(cause), "{line}");
    }
    expect_reset(&client);
    assert_eq!(rig.home.traffic("serve", "tunnels", 1), 1);
}
