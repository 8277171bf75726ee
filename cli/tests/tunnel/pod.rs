//! What a pod needs of `serve`: probes, metrics, a drain, and files that it follows.

use std::fs;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};

use rustix::process::Signal;

use crate::provider::{RUN, configure};
use crate::rig::{
    Home, Process, Rig, accept, backend, eventually, expect_end, expect_reset, patient, pattern, read_all,
};

const METRICS: &str = "--metrics 127.0.0.1:0";

fn metrics_address(serve: &Process) -> SocketAddr {
    serve.logs("metrics are at").split('/').nth(2).unwrap().parse().unwrap()
}

fn get(address: SocketAddr, path: &str) -> String {
    let mut stream = patient(TcpStream::connect(address).unwrap());
    write!(stream, "GET {path} HTTP/1.1\r\n\r\n").unwrap();
    String::from_utf8(read_all(&stream).unwrap()).unwrap()
}

#[track_caller]
fn shows(address: SocketAddr, path: &str, text: &str) -> String {
    eventually(text, || Some(get(address, path)).filter(|response| response.contains(text)))
}

/// A request that has reached the back end, at both of its ends.
fn ask(rig: &Rig) -> (TcpStream, TcpStream) {
    let mut client = rig.connect.open();
    client.write_all(b"?").unwrap();
    let mut server = rig.accept();
    server.read_exact(&mut [0]).unwrap();
    (client, server)
}

/// A home whose default class waits this long for an answer.
fn slow_home(delay: &str) -> Home {
    let home = Home::new();
    let classes = fs::read_to_string(home.path("classes.toml")).unwrap();
    fs::write(home.path("classes.toml"), classes.replacen("500ms", delay, 1)).unwrap();
    home
}

#[test]
fn metrics_tell_two_answers_apart_only_if_they_are_private() {
    for (flag, is_private) in [("", false), ("--private-metrics", true)] {
        let [short, long] = [1, 20_000].map(|length| {
            let rig = Rig::with(Home::new(), &format!("--to {{}} {METRICS} {flag}"), "");
            let (address, (client, mut server)) = (metrics_address(&rig.serve), ask(&rig));
            server.write_all(&pattern(length)).unwrap();
            drop(server);
            expect_end(&client, &pattern(length));
            let page = shows(address, "/metrics", "pacer_serve_cells_sent_total 40\n");
            assert!(
                page.contains("pacer_serve_tunnels 1\n") && page.contains("pacer_serve_exchanges_total 1\n")
            );
            // These follow the time of the reading, and the machine's load.
            let follows_time =
                |line: &&str| ["sent_bytes", "batches", "missed"].iter().any(|name| line.contains(name));
            page.lines().filter(|line| line.starts_with("pacer_") && !follows_time(line)).collect::<String>()
        });
        assert_eq!(short != long, is_private, "{short}\n{long}");
    }
}

#[test]
fn a_drain_through_a_providers_shaper_finishes_one_request_and_leaves_the_next_to_a_new_server() {
    let home = slow_home("3s");
    configure(&home, &["alice"]);
    let (_supervisor, backend) = (home.supervise(RUN), backend());
    let to = backend.local_addr().unwrap();
    let line = format!(
        "serve --shaper run/alice.sock --to {to} --key alice.key --classes classes.toml {METRICS} --drain 1h"
    );
    let serve = home.start(&line);
    let (address, connect) =
        (metrics_address(&serve), home.connect(&serve, "--key alice.key --config client.toml"));
    let mut rig = Rig { connect, serve, backend, home };
    shows(address, "/readyz", "200 OK");
    let (running, mut server) = ask(&rig);

    rig.serve.signal(Signal::TERM);
    shows(address, "/readyz", "503");
    shows(address, "/livez", "200 OK");
    // A reload neither waits for the drain nor ends it.
    assert!(rig.home.run("reload").status.success());
    let mut late = rig.connect.open();
    late.write_all(b"?").unwrap();
    server.write_all(b"first").unwrap();
    drop(server);
    expect_end(&running, b"first");
    assert!(rig.serve.exit().success());
    rig.serve.logs("every exchange finished");

    let _next = rig.home.start(&line);
    let mut server = accept(&rig.backend);
    server.read_exact(&mut [0]).and_then(|()| server.write_all(b"second")).unwrap();
    drop(server);
    expect_end(&late, b"second");
}

#[test]
fn a_drain_ends_at_its_time_limit_or_a_second_signal_and_resets_what_is_left() {
    for (time_limit, signals) in [("100ms", 1), ("1h", 2)] {
        let mut rig = Rig::with(slow_home("50s"), &format!("--to {{}} --drain {time_limit}"), "");
        let (client, server) = ask(&rig);
        rig.serve.signal(Signal::TERM);
        rig.serve.logs("draining");
        (1..signals).for_each(|_| rig.serve.signal(Signal::INT));
        assert!(rig.serve.exit().success());
        [client, server].iter().for_each(expect_reset);
    }
}

#[test]
fn watched_files_are_followed_and_a_bad_one_changes_nothing() {
    let home = Home::new();
    fs::write(home.path("revoked"), "").unwrap();
    let rig = Rig::with(home, &format!("--to {{}} --revoked revoked --watch {METRICS}"), "");
    let (address, classes) = (metrics_address(&rig.serve), fs::read(rig.home.path("classes.toml")).unwrap());
    fs::write(rig.home.path("classes.toml"), "[class.default").unwrap();
    rig.serve.logs("nothing has changed");
    let page = shows(address, "/metrics", "pacer_serve_reload_failed 1\n");
    assert!(page.contains("pacer_serve_ready 1\n") && page.contains("pacer_serve_tunnels 1\n"), "{page}");

    fs::write(rig.home.path("classes.toml"), classes).unwrap();
    shows(address, "/metrics", "pacer_serve_reload_failed 0\n");
    fs::write(rig.home.path("revoked"), "alice\n").unwrap();
    shows(address, "/metrics", "pacer_serve_tunnels 0\n");
    // That was its only key.
    shows(address, "/readyz", "503");
}

#[test]
fn a_server_is_ready_only_while_its_providers_shaper_takes_its_classes() {
    let home = Home::new();
    configure(&home, &["alice"]);
    let line = format!(
        "serve --shaper run/alice.sock --to 127.0.0.1:1 --key alice.key --classes classes.toml {METRICS}"
    );
    let (serve, _output) = home.launch(&line);
    let address = metrics_address(&serve);
    serve.logs("trying again");
    assert!(get(address, "/livez").contains("200 OK") && get(address, "/readyz").contains("503"));
    let _supervisor = home.supervise(RUN);
    shows(address, "/readyz", "200 OK");

    let settings = fs::read_to_string(home.path("shaper.toml")).unwrap();
    for (more, status) in [("min_spacing = '1s'", "503"), ("", "200 OK")] {
        fs::write(home.path("shaper.toml"), settings.clone() + more).unwrap();
        assert!(home.run("shaper reload --config shaper.toml").status.success());
        serve.logs("joined a new shaper");
        shows(address, "/readyz", status);
    }
}

#[test]
fn a_server_runs_on_without_a_place_for_its_status_socket() {
    let home = Home::new();
    fs::write(home.path("pacer"), "not a directory").unwrap();
    let serve =
        home.start("serve --listen 127.0.0.1:0 --to 127.0.0.1:1 --key alice.key --classes classes.toml");
    serve.logs("`pacer status` cannot reach this process");
    home.connect(&serve, "--key alice.key --config client.toml");
}
