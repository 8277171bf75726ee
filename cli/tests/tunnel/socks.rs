//! `connect --socks` and `serve --allow`, with the test as the browser and as each destination.

use std::io::Write;
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};

use crate::rig::{
    Home, Process, Rig, SERVE, accept, backend, expect, expect_end, expect_reset, patient, pattern, read_all,
    refuses,
};

const GRANTED: &[u8] = &[5, 0, 0, 1, 0, 0, 0, 0, 0, 0];

fn rig(routes: &str, options: &str) -> Rig {
    Rig::with(Home::new(), routes, options)
}

fn greet(proxy: SocketAddr) -> TcpStream {
    let mut client = patient(TcpStream::connect(proxy).unwrap());
    client.write_all(&[5, 2, 2, 0]).unwrap();
    expect(&client, &[5, 0]);
    client
}

fn counted(host: &str) -> Vec<u8> {
    [&[host.len().try_into().unwrap()], host.as_bytes()].concat()
}

fn open(connect: &Process, host: &str, port: u16) -> TcpStream {
    open_at(connect.address, host, port)
}

pub(crate) fn open_at(proxy: SocketAddr, host: &str, port: u16) -> TcpStream {
    let mut client = greet(proxy);
    client.write_all(&[&[5, 1, 0, 3][..], &counted(host), &port.to_be_bytes()].concat()).unwrap();
    expect(&client, GRANTED);
    client
}

#[track_caller]
pub(crate) fn expect_unvisited(backend: &TcpListener) {
    backend.set_nonblocking(true).unwrap();
    assert!(backend.accept().is_err());
    backend.set_nonblocking(false).unwrap();
}

#[test]
fn the_destination_and_the_status_share_cells_with_the_first_bytes() {
    let rig = rig("--allow *.site.test:443={}", "--socks");
    let mut client = open(&rig.connect, "WWW.site.test", 443);
    client.write_all(b"hello").unwrap();
    let mut server = rig.accept();
    expect(&server, b"hello");
    server.write_all(&pattern(46_399)).unwrap();
    drop(server);
    expect_end(&client, &pattern(46_399));
    assert_eq!(rig.home.status("connect")["counters"]["payload_cells"], 1);
}

#[test]
fn http_connect_is_served_on_the_same_port() {
    const HEAD: &str = "CONNECT www.site.test:443 HTTP/1.1\r\nHost: www.site.test:443\r\n\r\n";
    let rig = rig("--allow *.site.test:*={}", "--socks");
    for (early, late) in [("", "hello"), ("hello", "")] {
        let mut client = rig.connect.open();
        client.write_all([HEAD, early].concat().as_bytes()).unwrap();
        expect(&client, b"HTTP/1.1 200 Connection established\r\n\r\n");
        client.write_all(late.as_bytes()).unwrap();
        let mut server = rig.accept();
        expect(&server, b"hello");
        server.write_all(b"world").unwrap();
        drop(server);
        expect_end(&client, b"world");
    }
    assert_eq!(rig.home.status("connect")["counters"]["payload_cells"], 2);
}

#[test]
fn a_wildcard_reaches_loopback_only_where_a_network_says_so() {
    let (opened, hidden) = (backend(), backend());
    let [open_port, hidden_port] = [&opened, &hidden].map(|listener| listener.local_addr().unwrap().port());
    let rules = format!("--allow *:* --allow 0.0.0.0/0:* --allow 127.0.0.0/8:{open_port}");
    let rig = rig(&rules, "--socks --class steady");
    for host in ["localhost", "127.0.0.1", "::ffff:127.0.0.1"] {
        expect_reset(&open(&rig.connect, host, hidden_port));
        rig.connect.logs("its address is private or the server's own");
        let mut client = open(&rig.connect, host, open_port);
        client.write_all(b"hello").unwrap();
        expect(&accept(&opened), b"hello");
    }
    expect_unvisited(&hidden);
}

#[test]
fn a_destination_may_speak_first_or_not_at_all() {
    for class in ["default", "steady"] {
        let rig = rig("--allow {}", &format!("--socks --class {class}"));
        for greeting in [&b"220 ready"[..], b""] {
            let mut client = greet(rig.connect.address);
            let port = rig.backend.local_addr().unwrap().port().to_be_bytes();
            client.write_all(&[&[5, 1, 0, 1, 127, 0, 0, 1][..], &port].concat()).unwrap();
            expect(&client, GRANTED);
            let mut server = rig.accept();
            server.write_all(greeting).unwrap();
            server.shutdown(Shutdown::Write).unwrap();
            expect_end(&client, greeting);
            drop(client);
            expect_end(&server, b"");
        }
    }
}

#[test]
fn the_server_resolves_what_it_allows_and_explains_the_rest() {
    for class in ["default", "steady"] {
        let (named, closed) = (backend(), tokio::net::TcpSocket::new_v4().unwrap());
        closed.bind(([127, 0, 0, 1], 0).into()).unwrap();
        let (port, closed_at) = (named.local_addr().unwrap().port(), closed.local_addr().unwrap());
        let routes =
            format!("--allow localhost:{port} --allow site.test:443={{}} --allow down.test:443={closed_at}");
        let rig = rig(&routes, &format!("--socks --class {class}"));
        let hidden = rig.backend.local_addr().unwrap().port();
        for (host, port, why) in [
            ("other.test", 443, "no --allow of `pacer serve` covers it"),
            ("127.0.0.1", hidden, "no --allow of `pacer serve` covers it"),
            ("down.test", 443, "the server cannot connect to it"),
        ] {
            let mut client = open(&rig.connect, host, port);
            client.write_all(b"hello").unwrap();
            expect_reset(&client);
            rig.connect.logs(&format!("the server refused {host}:{port}: {why}"));
            rig.serve.logs(why);
        }
        expect_unvisited(&rig.backend);
        let mut client = open(&rig.connect, "localhost", port);
        client.write_all(b"hello").unwrap();
        expect(&accept(&named), b"hello");
    }
}

#[test]
fn a_plain_clients_bytes_never_name_a_destination() {
    let named = backend();
    let rig =
        rig(&format!("--to {{}} --allow site.test:443={}", named.local_addr().unwrap()), "--class steady");
    let preamble = [&[1][..], &443u16.to_be_bytes(), &counted("site.test")].concat();
    let mut client = rig.connect.open();
    client.write_all(&preamble).unwrap();
    expect(&rig.accept(), &preamble);
    expect_unvisited(&named);

    let socks = rig.home.connect(&rig.serve, "--key alice.key --class steady --socks");
    let mut client = open(&socks, "site.test", 443);
    client.write_all(&preamble).unwrap();
    expect(&accept(&named), &preamble);
}

#[test]
fn mismatched_ends_say_so() {
    let plain_server = rig("--to {}", "--socks --class steady");
    expect_reset(&open(&plain_server.connect, "site.test", 443));
    plain_server.connect.logs("`pacer serve` has no --allow");
    expect_unvisited(&plain_server.backend);

    let plain_client = rig("--allow {}", "--class steady");
    expect_reset(&plain_client.connect.open());
    plain_client.serve.logs("give `pacer connect` --socks");
    plain_client.connect.logs("takes only `connect --socks`");
    expect_unvisited(&plain_client.backend);
}

#[test]
fn bad_requests_are_refused_before_the_tunnel() {
    let rig = rig("--allow {}", "--socks");
    let mut client = rig.connect.open();
    client.write_all(&[4, 1, 0, 80]).unwrap();
    expect_reset(&client);
    rig.connect.logs("speaks neither SOCKS5 nor HTTP");

    for (request, status, why) in [
        ("POST http://site.test/ HTTP/1.1\r\nContent-Length: 2\r\n\r\nab", "501", "serves only CONNECT"),
        ("CONNECT site.test HTTP/1.1\r\n\r\n", "400", "names no HOST:PORT"),
        ("SSH-2.0-client\r\n", "400", "speaks neither"),
    ] {
        let mut client = rig.connect.open();
        client.write_all(request.as_bytes()).unwrap();
        let response = String::from_utf8(read_all(&client).unwrap()).unwrap();
        assert!(response.starts_with(&format!("HTTP/1.1 {status}")) && response.contains(why), "{response}");
        drop(client);
        rig.connect.logs(why);
    }

    let mut client = rig.connect.open();
    client.write_all(&[5, 1, 2]).unwrap();
    expect_end(&client, &[5, 0xff]);
    for (request, code) in [
        (&[5, 2, 0, 1, 127, 0, 0, 1, 0, 80][..], 7),
        (&[5, 1, 0, 9], 8),
        (b"\x05\x01\0\x03\x03a\nb\0\x50", 4),
        (b"\x05\x01\0\x03\0\0\x50", 4),
    ] {
        let mut client = greet(rig.connect.address);
        client.write_all(request).unwrap();
        expect_end(&client, &[5, code, 0, 1, 0, 0, 0, 0, 0, 0]);
    }
    assert_eq!(rig.home.status("connect")["counters"]["flows"], 0);
}

#[test]
fn bad_options_are_named() {
    let home = Home::new();
    refuses(&home, SERVE, "--to");
    refuses(&home, &format!("{SERVE} --allow site.test"), "expected HOST:PORT");
    refuses(&home, &format!("{SERVE} --allow *.0.0.1:80"), "covers names, not addresses");
    refuses(&home, &format!("{SERVE} --allow a.test:1 --allow A.test.:1"), "a.test:1 twice");
    refuses(&home, &format!("{SERVE} --allow a.test:1 --http"), "--to");
}
