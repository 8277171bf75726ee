//! `serve --http` and `--map`, with the test as the client and the HTTP server.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::net::{Shutdown, TcpListener, TcpStream};

use rustix::process::Signal;

use crate::rig::{Home, Rig, SERVE, SHAPER, expect, expect_end, expect_reset, pattern};

const CLASSES: &str = r#"
[class.default]
delay = "500ms"
spacing = "200us"
cells = 4
request_delay = "100ms"
indicator_at = "500ms"

[class.large]
delay = "500ms"
spacing = "200us"
cells = 40
nameable = true

[class.early]
delay = "1ms"
spacing = "200us"
cells = 40
nameable = true

[class.slow]
delay = "10ms"
spacing = "20ms"
cells = 150
request_delay = "100ms"
indicator_at = "10ms"

[class.steady]
steady = true
spacing = "1ms"
"#;
const GET: &[u8] = b"GET / HTTP/1.1\r\n\r\n";

fn home(map: &str) -> Home {
    let home = Home::new();
    fs::write(home.path("classes.toml"), [SHAPER, CLASSES].concat()).unwrap();
    fs::write(home.path("site.map"), map).unwrap();
    home
}

fn rig(class: &str) -> Rig {
    Rig::with(home("/large large\n"), "--to {} --map site.map", &format!("--class {class}"))
}

/// The client's and the server's ends of a connection, once `request` has crossed it.
fn ask(rig: &Rig, request: &[u8]) -> (TcpStream, TcpStream) {
    let mut client = rig.connect.open();
    client.write_all(request).unwrap();
    let server = rig.accept();
    expect(&server, request);
    (client, server)
}

#[test]
fn a_path_names_a_class_for_its_own_response_alone() {
    let rig = rig("default");
    let response = [b"HTTP/1.1 200 OK\r\nContent-Length: 30000\r\n\r\n", &pattern(30_000)[..]].concat();
    let (mut client, mut server) = ask(&rig, b"GET /large HTTP/1.1\r\n\r\n");
    server.write_all(&response).unwrap();
    expect(&client, &response);

    client.write_all(GET).unwrap();
    expect(&server, GET);
    server.write_all(&response).unwrap();
    expect_reset(&client);
    assert!(rig.serve.logs("at least").contains("default"));
}

#[test]
fn an_upload_of_several_exchanges_is_answered_in_its_class() {
    let rig = rig("default");
    let request = [b"PUT /large HTTP/1.1\r\nContent-Length: 7000\r\n\r\n", &pattern(7_000)[..]].concat();
    let response = [b"HTTP/1.1 200 OK\r\nContent-Length: 30000\r\n\r\n", &pattern(30_000)[..]].concat();
    let (client, mut server) = ask(&rig, &request);
    server.write_all(&response).unwrap();
    expect(&client, &response);
}

#[test]
fn a_held_response_takes_the_class_of_its_path_or_its_header() {
    let options = "--to {} --map site.map --hold 250ms --hold-limit 250ms";
    let rig = Rig::with(home("/large large\n"), options, "");
    let response = |field: &str| {
        [format!("HTTP/1.1 200 OK\r\n{field}Content-Length: 30000\r\n\r\n").into(), pattern(30_000)].concat()
    };
    let (mut client, mut server) = ask(&rig, b"GET /large HTTP/1.1\r\n\r\n");
    server.write_all(&response("")).unwrap();
    expect(&client, &response(""));

    client.write_all(GET).unwrap();
    expect(&server, GET);
    server.write_all(&response("Pacer-Class: large\r\n")).unwrap();
    expect(&client, &response(""));
}

#[test]
fn with_the_files_of_cluster_only_a_document_that_the_map_lacks_takes_the_largest_class() {
    let home = Home::new();
    fs::write(home.path("sizes.csv"), "path,bytes\n/small,1000\n/medium,10000\n/large,100000\n").unwrap();
    let cluster = "cluster sizes.csv --min-size 1 --delay 500ms --classes site.toml --map site.map";
    assert!(home.run(cluster).status.success());
    let classes = fs::read_to_string(home.path("site.toml")).unwrap();
    let classes = classes.replace("indicator_at", "request_delay = '100ms'\nindicator_at");
    fs::write(home.path("classes.toml"), [SHAPER, &classes].concat()).unwrap();
    let mut rig = Rig::with(home, "--to {} --map site.map --record log", "");

    // One connection each, so that they wait for their schedules together.
    let cases = [
        ("GET /absent", 404, 500, "c2"),
        ("GET /docs", 301, 0, "c2"),
        ("GET /absent", 404, 5_000, "c10"),
        ("GET /medium", 404, 0, "c10"),
        ("GET /new", 200, 90_000, "c88"),
        ("GET /new", 200, 1, "c88"),
        ("POST /login", 403, 0, "c88"),
    ];
    let mut answers = Vec::new();
    for (request, status, length, _) in cases {
        let (client, mut server) = ask(&rig, format!("{request} HTTP/1.1\r\n\r\n").as_bytes());
        let head = format!("HTTP/1.1 {status} \r\nContent-Length: {length}\r\n\r\n");
        let response = [head.into(), pattern(length)].concat();
        server.write_all(&response).unwrap();
        answers.push((client, server, response));
    }
    // The start of a long request names no class, so it adds nothing to the log's indicators.
    let _upload = ask(&rig, b"POST /form HTTP/1.1\r\nContent-Length: 9000\r\n\r\n");
    answers.iter().for_each(|(client, _, response)| expect(client, response));
    rig.serve.signal(Signal::TERM);
    rig.serve.exit();

    let log = fs::read_to_string(rig.home.path("log")).unwrap();
    let header = pacer_schedule::log::read(log.as_bytes(), |_, _| {}).unwrap();
    let names: Vec<_> = header.classes.iter().map(|class| class.name.as_str()).collect();
    let last_named: BTreeMap<u64, _> = (log.lines().filter_map(|line| line.split_once(" indicator ")))
        .map(|(start, class)| {
            (start.rsplit(' ').next().unwrap().parse().unwrap(), names[class.parse::<usize>().unwrap()])
        })
        .collect();
    assert_eq!(Vec::from_iter(last_named.into_values()), cases.map(|case| case.3));
}

#[test]
fn a_late_header_is_stripped() {
    let rig = rig("slow");
    let (client, mut server) = ask(&rig, GET);
    // Once cells leave, the class is settled.
    rig.home.traffic("serve", "cells_sent", 1);
    server.write_all(b"HTTP/1.1 204 None\r\nPacer-Class: large\r\n\r\n").unwrap();
    expect(&client, b"HTTP/1.1 204 None\r\n\r\n");
    rig.serve.logs("`large` came too late");
}

#[test]
fn ends_and_resets_are_passed_on() {
    let rig = rig("steady");
    let (client, mut server) = ask(&rig, GET);
    client.shutdown(Shutdown::Write).unwrap();
    expect_end(&server, b"");
    server.write_all(b"HTTP/1.0 200 OK\r\npacer-class: absent\r\n\r\nPacer-Class: body\r\n").unwrap();
    drop(server);
    expect_end(&client, b"HTTP/1.0 200 OK\r\n\r\nPacer-Class: body\r\n");
    rig.serve.logs("ignored `Pacer-Class: absent`");

    let (client, mut server) = ask(&rig, GET);
    server.write_all(b"HTTP/1.0 200 OK\r\n\r\npart").unwrap();
    expect(&client, b"HTTP/1.0 200 OK\r\n\r\npart");
    rustix::net::sockopt::set_socket_linger(&server, Some(std::time::Duration::ZERO)).unwrap();
    drop(server);
    expect_reset(&client);

    let (client, mut server) = ask(&rig, GET);
    server.write_all(b"HTTP/1.1 200 OK\r\nPacer-Class: la").unwrap();
    drop(server);
    expect_reset(&client);
    rig.serve.logs("a response ends inside a head");

    let mut client = rig.connect.open();
    client.write_all(b"SSH-2.0-client\r\n").unwrap();
    expect_reset(&client);
    rig.serve.logs("a request is not HTTP/1.x");
}

#[test]
fn a_bad_map_or_certificate_is_an_error_at_start() {
    let backend = TcpListener::bind("127.0.0.1:0").unwrap();
    let to = backend.local_addr().unwrap();
    for (map, options, complaint) in [
        ("/a absent", "--map site.map", "site.map names the class `absent`, which classes.toml lacks"),
        ("/a slow", "--map site.map", "add `nameable = true`"),
        ("/a early", "--map site.map", "no class in classes.toml has an `indicator_at` as early"),
        ("", "--map site.map", "site.map maps no path"),
        ("/a steady", "--map site.map", "which is steady"),
        ("", "--tls-cert site.map --tls-key site.map", "site.map holds no certificate"),
        ("", "--tls-cert site.map", "--tls-key"),
    ] {
        let output = home(map).run(&format!("{SERVE} --to {to} {options}"));
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && said.contains(complaint), "{said}");
    }
}
