//! Bytes and clean ends get through.

use std::io::Write;
use std::net::Shutdown;
use std::{fs, thread};

use rustix::net::sockopt::set_socket_recv_buffer_size;

use crate::rig::{Home, Rig, SERVE, SHAPER, eventually, expect, expect_end, pattern};

fn fetch(rig: &Rig, len: usize) {
    let mut client = rig.connect.open();
    client.write_all(b"request").unwrap();
    let mut server = rig.accept();
    expect(&server, b"request");
    server.write_all(&pattern(len)).unwrap();
    drop(server);
    expect_end(&client, &pattern(len));
}

#[test]
fn a_request_gets_its_response() {
    let rig = Rig::new("default");
    fetch(&rig, 30_000);
    fetch(&rig, 0);
}

#[test]
fn the_portable_shaper_does_as_well_and_is_only_for_clients() {
    let (home, portable) = (Home::new(), SHAPER.replace(" }", ", portable = true }"));
    fs::write(home.path("client.toml"), &portable).unwrap();
    let rig = Rig::with(home, "--to {}", "");
    fetch(&rig, 30_000);
    let threads = fs::read_dir(format!("/proc/{}/task", rig.home.status("connect")["pid"])).unwrap();
    let mut names = threads.filter_map(|thread| fs::read_to_string(thread.unwrap().path().join("comm")).ok());
    assert!(names.any(|name| name == "pacer-receiver\n"), "the client runs Linux's own shaper");

    fs::write(rig.home.path("classes.toml"), portable).unwrap();
    let refusal = rig.home.run(&format!("{SERVE} --to 127.0.0.1:1"));
    assert!(String::from_utf8_lossy(&refusal.stderr).contains("`portable`"), "{refusal:?}");
}

#[test]
fn a_connection_carries_several_exchanges() {
    let rig = Rig::new("default");
    let mut client = rig.connect.open();
    client.write_all(b"first").unwrap();
    let mut server = rig.accept();
    expect(&server, b"first");
    server.write_all(b"one").unwrap();
    expect(&client, b"one");
    client.write_all(b"second").unwrap();
    expect(&server, b"second");
    server.write_all(b"two").unwrap();
    expect(&client, b"two");
    drop(client);
    expect_end(&server, b"");
}

#[test]
fn the_server_may_speak_first() {
    let rig = Rig::new("default");
    let client = rig.connect.open();
    rig.accept().write_all(b"220 ready").unwrap();
    expect_end(&client, b"220 ready");
}

#[test]
fn the_client_half_closes_and_still_reads() {
    for class in ["default", "steady"] {
        let rig = Rig::new(class);
        let mut client = rig.connect.open();
        client.write_all(b"all of it").unwrap();
        client.shutdown(Shutdown::Write).unwrap();
        let mut server = rig.accept();
        expect_end(&server, b"all of it");
        server.write_all(b"got it").unwrap();
        drop(server);
        expect_end(&client, b"got it");
    }
}

#[test]
fn the_server_half_closes_and_still_reads() {
    let rig = Rig::new("steady");
    let mut client = rig.connect.open();
    let server = rig.accept();
    server.shutdown(Shutdown::Write).unwrap();
    expect_end(&client, b"");
    client.write_all(&pattern(100_000)).unwrap();
    drop(client);
    expect_end(&server, &pattern(100_000));
}

#[test]
fn ipv6_works() {
    let rig = Rig::on("[::1]", "default");
    assert!(rig.serve.address.is_ipv6());
    fetch(&rig, 30_000);
}

#[test]
fn host_names_resolve() {
    fetch(&Rig::on("localhost", "default"), 1000);
}

#[test]
fn a_named_class_carries_what_the_default_cannot() {
    fetch(&Rig::new("large"), 300_000);
}

#[test]
fn a_steady_class_carries_flows_both_ways_at_once() {
    let rig = Rig::new("steady");
    let bytes = pattern(1_000_000);
    let ends: Vec<_> = (0..3).flat_map(|_| [rig.connect.open(), rig.accept()]).collect();
    thread::scope(|scope| {
        for end in &ends {
            scope.spawn(|| {
                (&*end).write_all(&bytes).unwrap();
                end.shutdown(Shutdown::Write).unwrap();
            });
            scope.spawn(|| expect_end(end, &bytes));
        }
    });
}

#[test]
fn a_clean_close_keeps_the_bytes_that_a_slow_reader_has_yet_to_take() {
    let rig = Rig::new("steady");
    let client = rig.connect.open();
    set_socket_recv_buffer_size(&client, 64 << 10).unwrap();
    client.shutdown(Shutdown::Write).unwrap();
    let mut server = rig.accept();
    server.write_all(&pattern(400_000)).unwrap();
    drop(server);
    // The relay has closed its socket, with most of the response still in the kernel's hands.
    rig.connect.logs("ended cleanly");
    expect_end(&client, &pattern(400_000));
}

#[test]
fn a_response_outlives_a_back_end_that_refuses_further_bytes() {
    let rig = Rig::new("steady");
    let mut client = rig.connect.open();
    let mut server = rig.accept();
    server.write_all(&pattern(50_000)).unwrap();
    drop(server);
    eventually("the refusal reaches the client", || client.write_all(b"more").err());
    expect_end(&client, &pattern(50_000));
}
