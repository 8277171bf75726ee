//! `serve --proxy-protocol` and `--client-header`, with the test as the client and the back end.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpStream};

use crate::rig::{
    Home, Rig, SERVE, accept, backend, expect, expect_end, expect_reset, pattern, read_all, refuses,
};
use crate::socks::{expect_unvisited, open_at};

const HOLD: &str = "--hold 10ms --hold-limit 10ms";
const FORGED: &str = "GET /admin HTTP/1.1\r\nPacer-Client: root\r\nX-Forwarded-For: 192.0.2.9\r\n\r\n";
const UPGRADE: &str = "GET /ws HTTP/1.1\r\nUpgrade: websocket\r\n\r\n";
const NO_CONTENT: &[u8] = b"HTTP/1.1 204 No\r\n\r\n";

fn rig(options: &str) -> Rig {
    Rig::with(Home::new(), options, "--class steady")
}

#[track_caller]
fn expect_proxy_header(mut server: &TcpStream) {
    expect(server, b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x14\x7f\0\0\x01\0\0\0\0");
    server.read_exact(&mut [0; 2]).unwrap();
    expect(server, b"\0\0\xe0\0\x05alice");
}

/// Reads a head that has Alice's identity, and returns the rest of it.
#[track_caller]
fn identified_head(server: &TcpStream) -> String {
    let lines = BufReader::with_capacity(1, server).lines().map(Result::unwrap);
    let mut lines: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let identity: Vec<_> = lines.drain(1..4).collect();
    assert_eq!([&identity[0], &identity[2]], ["Pacer-Client: alice", "X-Forwarded-For: 127.0.0.1"]);
    assert!(identity[1].starts_with("Forwarded: for=\"127.0.0.1:"), "{identity:?}");
    lines.join("|")
}

#[test]
fn the_proxy_header_comes_first_though_the_client_is_silent() {
    for more in ["", HOLD] {
        let rig = rig(&format!("--to {{}} --proxy-protocol {more}"));
        let mut client = rig.connect.open();
        let mut server = rig.accept();
        expect_proxy_header(&server);
        client.write_all(b"hello").unwrap();
        expect(&server, b"hello");
        server.write_all(b"world").unwrap();
        expect(&client, b"world");
    }
}

#[test]
fn each_request_is_identified_even_behind_a_declined_upgrade_and_a_half_close() {
    for more in ["", HOLD] {
        let rig = rig(&format!("--to {{}} --client-header {more}"));
        let mut client = rig.connect.open();
        client.write_all([FORGED, UPGRADE, FORGED].concat().as_bytes()).unwrap();
        client.shutdown(Shutdown::Write).unwrap();
        let mut server = rig.accept();
        for head in ["GET /admin HTTP/1.1", "GET /ws HTTP/1.1|Upgrade: websocket", "GET /admin HTTP/1.1"] {
            assert_eq!(identified_head(&server), head);
            server.write_all(NO_CONTENT).unwrap();
        }
        expect_end(&server, b"");
        drop(server);
        expect_end(&client, &NO_CONTENT.repeat(3));

        // What waits behind an upgrade is never delivered if the back end leaves, so that is an error.
        let mut client = rig.connect.open();
        client.write_all([UPGRADE, FORGED].concat().as_bytes()).unwrap();
        client.shutdown(Shutdown::Write).unwrap();
        let server = rig.accept();
        identified_head(&server);
        server.shutdown(Shutdown::Write).unwrap();
        rig.serve.logs("an Upgrade that the back end never answered");
        expect_reset(&server);
    }
}

#[test]
fn bodies_and_websockets_pass_unchanged() {
    const SWITCHED: &[u8] = b"HTTP/1.1 101 Go\r\n\r\n";
    let (rig, body) = (rig("--to {} --client-header"), pattern(100_000));
    let mut client = rig.connect.open();
    client
        .write_all(
            &[b"PUT / HTTP/1.1\r\ncontent-length: 100000\r\n\r\n", &body[..], UPGRADE.as_bytes()].concat(),
        )
        .unwrap();
    let mut server = rig.accept();
    assert_eq!(identified_head(&server), "PUT / HTTP/1.1|Content-Length: 100000");
    expect(&server, &body);
    identified_head(&server);
    server.write_all(&[NO_CONTENT, SWITCHED].concat()).unwrap();
    expect(&client, &[NO_CONTENT, SWITCHED].concat());
    let frame = [b"\x81\xc6\0\0\0\0", FORGED.as_bytes()].concat();
    client.write_all(&frame).unwrap();
    client.shutdown(Shutdown::Write).unwrap();
    assert_eq!(read_all(&server).unwrap(), frame);
}

#[test]
fn an_identity_takes_no_room_in_the_tunnel() {
    let rig = Rig::with(Home::new(), "--to {} --proxy-protocol --client-header", "");
    // With any of the identity, this would not fit one cell.
    let start = format!("GET /{} HTTP/1.1", "a".repeat(1_130));
    let mut client = rig.connect.open();
    client.write_all(format!("{start}\r\n\r\n").as_bytes()).unwrap();
    let mut server = rig.accept();
    expect_proxy_header(&server);
    assert_eq!(identified_head(&server), start);
    server.write_all(NO_CONTENT).unwrap();
    expect(&client, NO_CONTENT);
    let counters = &rig.home.status("connect")["counters"];
    assert_eq!([&counters["payload_cells"], &counters["bytes_read"]], [1, NO_CONTENT.len()]);
}

#[test]
fn only_the_tenant_s_back_ends_are_told_and_no_flow_reaches_them_untold() {
    let other = backend();
    let rules = "--allow site.test:443={} --allow 127.0.0.1:* --proxy-protocol";
    let rig = Rig::with(Home::new(), rules, "--socks --class steady");
    let [own_port, other_port] = [&rig.backend, &other].map(|listener| listener.local_addr().unwrap().port());
    let _rewritten = open_at(rig.connect.address, "site.test", 443);
    expect_proxy_header(&rig.accept());

    let mut direct = open_at(rig.connect.address, "127.0.0.1", other_port);
    direct.write_all(b"hello").unwrap();
    expect(&accept(&other), b"hello");

    expect_reset(&open_at(rig.connect.address, "127.0.0.1", own_port));
    rig.serve.logs("this flow would not be identified");
    expect_unvisited(&rig.backend);
}

#[test]
fn a_socks_client_cannot_write_the_header_itself() {
    let options = "--to {} --client-header --allow site.test:80={}";
    let rig = Rig::with(Home::new(), options, "--socks --class steady");
    expect_reset(&open_at(rig.connect.address, "site.test", 80));
    rig.connect.logs("this flow would not be identified");
    expect_unvisited(&rig.backend);
    refuses(&rig.home, &format!("{SERVE} --allow a.test:1 --client-header"), "--to");
}
