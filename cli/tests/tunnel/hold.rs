//! `serve --hold` in real processes. A busy machine only adds delay, so these check that nothing is early.

use std::io::Write;
use std::net::Shutdown;
use std::time::{Duration, Instant};

use crate::rig::{Home, Rig, SERVE, eventually, expect, expect_end, expect_reset, pattern, refuses};

const HELD: Duration = Duration::from_millis(400);

fn rig(options: &str) -> Rig {
    Rig::with(Home::new(), &format!("--to {{}} {options}"), "--class steady")
}

#[test]
fn an_answer_and_a_refusal_both_wait() {
    let (rig, response) = (rig("--hold 400ms"), pattern(100_000));
    let (mut client, start) = (rig.connect.open(), Instant::now());
    client.write_all(b"ask").unwrap();
    client.shutdown(Shutdown::Write).unwrap();
    let mut server = rig.accept();
    expect_end(&server, b"ask");
    server.write_all(&response).unwrap();
    drop(server);
    expect(&client, &response[..1]);
    assert!(start.elapsed() >= HELD);
    expect_end(&client, &response[1..]);

    let start = Instant::now();
    let client = rig.connect.open();
    let server = rig.accept();
    rustix::net::sockopt::set_socket_linger(&server, Some(Duration::ZERO)).unwrap();
    drop(server);
    expect_reset(&client);
    assert!(start.elapsed() >= HELD);
}

#[test]
fn a_late_response_is_in_the_ledger_before_it_comes() {
    let rig = rig("--http --hold 1h --hold /fast=10ms --hold-limit 1h");
    let (request, response) = (b"GET /fast HTTP/1.1\r\n\r\n", b"HTTP/1.1 204 No Content\r\n\r\n");
    let mut client = rig.connect.open();
    client.write_all(request).unwrap();
    let mut server = rig.accept();
    expect(&server, request);
    eventually("the ledger has it", || {
        let entry = &rig.home.status("serve")["ledger"]["misprediction"];
        (entry["count"].as_u64() > Some(0) && entry["bits"].as_u64() > Some(0)).then_some(())
    });
    server.write_all(response).unwrap();
    expect(&client, response);
}

#[test]
fn bad_settings_are_refused() {
    let home = Home::new();
    for (options, words) in [
        ("--hold 50", "such as 50ms"),
        ("--hold 50ms,20ms", "longer than the last"),
        ("--hold 1s --hold 2s", "given twice"),
        ("--hold 1m", "--hold-limit"),
        ("--hold 1s --hold /a=2s", "needs --http"),
        ("--http --hold /a=2s", "add a plain one"),
        ("--http --hold 1s --hold huge=2s", "`huge`"),
        ("--hold 1s --hold-penalty harsh", "grace:N"),
        ("--hold-limit 1s", "--hold <"),
        ("--hold 1s --allow localhost:9", "cannot be used with"),
    ] {
        refuses(&home, &format!("{SERVE} --to 127.0.0.1:9 {options}"), words);
    }
}
