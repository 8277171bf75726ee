//! Two real shapers and their guests, over loopback.

mod common;

use std::io::ErrorKind;
use std::net::{SocketAddr, UdpSocket};
use std::sync::atomic::Ordering::Relaxed;

use common::{MS, Pair, US, start, steady, tenant_config};
use pacer_abi::{Ending, Exchange, Schedule};
use pacer_core::Notice;
use pacer_engine::Config;
use pacer_hosted::{Mapping, Options, Settings, Shaper};
use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};

/// With a heartbeat this slow, only a closing note can end a tunnel before a test gives up.
fn unhurried(settings: Settings) -> Settings {
    Settings { engine: Config { heartbeat: 20_000 * MS, ..settings.engine }, ..settings }
}

#[test]
fn bytes_cross_both_ways_with_and_without_offload() {
    for (server_offload, client_offload) in [(true, true), (true, false), (false, false)] {
        let server = start(Settings { offload: server_offload, ..Settings::server() });
        let client = start(Settings { offload: client_offload, ..Settings::client() });
        let mut pair = Pair::connected(&server, &client, steady(50 * US, 50 * US));
        pair.converse(2 << 20, 2 << 20);
        for (status, offload) in [(server.status(), server_offload), (client.status(), client_offload)] {
            assert!(status.running && status.epochs > 0);
            assert_eq!((status.gso, status.gro, status.send_errors), (offload, offload, 0));
        }
    }
}

#[test]
fn two_cores_carry_two_tenants() {
    let mut options = Options::default();
    options.more_cores.extend(Settings::server().core.or(Some(0)));
    let server =
        Shaper::start_with(Settings { core: None, realtime: false, ..Settings::server() }, options).unwrap();
    let client = start(Settings::client());
    let mut pairs = [(); 2].map(|()| Pair::connected(&server, &client, steady(50 * US, 50 * US)));
    pairs.iter_mut().for_each(|pair| pair.converse(1 << 20, 1 << 20));
    let status = server.status();
    assert!(status.running && status.send_errors == 0, "{status:?}");
    assert!(threads_named("pacer-tx1") > 0);
}

#[test]
fn several_cores_must_exist_and_never_take_every_processor_at_real_time_priority() {
    let start = |cores: &[usize]| {
        let mut options = Options::default();
        options.more_cores.extend(&cores[1..]);
        Shaper::start_with(Settings { core: Some(cores[0]), ..Settings::server() }, options)
    };
    let own = sched_getcpu();
    for cores in [[own, 1023], [1023, own]] {
        let error = start(&cores).err().expect("a refusal").to_string();
        assert!(error.starts_with("CPU 1023 is not online"), "{error}");
    }
    let mut only = CpuSet::new();
    only.set(own);
    sched_setaffinity(None, &only).unwrap();
    let status = start(&[own, own]).unwrap().status();
    assert!(status.pinned && !status.realtime, "{status:?}");
}

fn threads_named(name: &str) -> usize {
    let tasks = std::fs::read_dir("/proc/self/task").unwrap();
    let names = tasks.filter_map(|task| std::fs::read_to_string(task.ok()?.path().join("comm")).ok());
    names.filter(|comm| comm.trim() == name).count()
}

#[test]
fn an_exchange_runs_in_full_whatever_the_response() {
    let (server, client) = (start(Settings::server()), start(Settings::client()));
    for size in [1, 40_000] {
        let class = Schedule::Exchange(Exchange::new(500 * MS, 100 * US, 40));
        let mut pair = Pair::connected(&server, &client, class);
        pair.converse(100, size);
        let cells = client.traffic(pair.client.id).unwrap().cells_received;
        assert!(cells >= 40, "only {cells} cells carried {size} bytes");
    }
}

#[test]
fn every_kind_of_bind_serves() {
    let (server, client) = (start(Settings::server()), start(Settings::client()));
    for (listen, own, dialled) in [
        ("[::1]:0", "[::1]:0", "::1"),
        ("[::]:0", "[::]:0", "::1"),
        ("0.0.0.0:0", "0.0.0.0:0", "127.0.0.9"),
        ("[::]:0", "[::]:0", "127.0.0.9"),
    ] {
        let mut pair = Pair::new(&server, listen, &client, own, steady(MS, MS));
        let address = SocketAddr::new(dialled.parse().unwrap(), pair.server.attachment.address.port());
        pair.dial(address);
        pair.converse(5000, 5000);
        assert_eq!(pair.client.guest.tunnel(pair.dial.unwrap()).unwrap().peer, address);
        server.remove_tenant(pair.server.id);
        client.remove_tenant(pair.client.id);
    }
}

#[test]
fn tenants_come_and_go_while_others_carry_on() {
    let (server, client) = (start(unhurried(Settings::server())), start(unhurried(Settings::client())));
    let mut first = Pair::connected(&server, &client, steady(500 * US, MS));
    let mut second = Pair::connected(&server, &client, steady(500 * US, MS));
    first.converse(100, 50_000);
    assert_eq!(server.status().tenants, 2);

    server.remove_tenant(first.server.id);
    assert_eq!((server.status().tenants, server.traffic(first.server.id).is_none()), (1, true));
    // Taking the port again shows that it was freed, and keeps the redials from anybody else's socket.
    let _port = UdpSocket::bind(first.server.attachment.address).unwrap();
    first.until("the client is told", |pair| pair.client.guest.tunnel(pair.dial?).is_none().then_some(()));
    second.converse(100, 50_000);

    let mut third = Pair::connected(&server, &client, steady(500 * US, MS));
    server.remove_tenant(first.server.id);
    third.converse(100, 50_000);
    second.converse(100, 50_000);
}

#[test]
fn dropping_a_shaper_closes_its_tunnels() {
    let (server, client) = (start(unhurried(Settings::server())), start(unhurried(Settings::client())));
    let mut pair = Pair::connected(&server, &client, steady(MS, MS));
    pair.converse(100, 100);
    drop(client);
    let reason = pair.until("the server is told", |pair| match pair.server.guest.poll_notice()? {
        Notice::TunnelDown { reason, .. } => Some(reason),
        _ => None,
    });
    assert_eq!(reason, Ending::PeerClosed);
}

#[test]
fn a_guest_that_ruins_its_region_does_not_stop_its_neighbour() {
    let (server, client) = (start(Settings::server()), start(Settings::client()));
    let ruined = Pair::connected(&server, &client, steady(500 * US, MS));
    let mut neighbour = Pair::connected(&server, &client, steady(500 * US, MS));
    Mapping::new(&ruined.server.attachment.region)
        .unwrap()
        .iter()
        .for_each(|word| word.store(u64::MAX, Relaxed));
    neighbour.converse(100, 500_000);
    assert!(server.status().running);
}

#[test]
fn garbage_draws_no_reply() {
    let (server, client) = (start(Settings::server()), start(Settings::client()));
    let mut pair = Pair::new(&server, "127.0.0.1:0", &client, "127.0.0.1:0", steady(MS, MS));
    let (address, stranger) = (pair.server.attachment.address, UdpSocket::bind("127.0.0.1:0").unwrap());
    for size in [0, 1, 200, 1232, 9000, 60_000] {
        for byte in 0..4 {
            stranger.send_to(&vec![byte; size], address).unwrap();
        }
    }
    pair.until("it has all been read", |_| (server.status().received == 24).then_some(()));
    pair.dial(address);
    pair.converse(100, 100);
    stranger.set_nonblocking(true).unwrap();
    assert_eq!(stranger.recv(&mut [0; 1]).unwrap_err().kind(), ErrorKind::WouldBlock);
}

#[test]
fn a_refused_core_or_tenant_leaves_the_shaper_running() {
    let shaper =
        Shaper::start(Settings { core: Some(usize::MAX), realtime: false, ..Settings::server() }).unwrap();
    let mut config = tenant_config(false);
    config.geometry.payload = 256;
    let error = shaper.add_tenant(UdpSocket::bind("127.0.0.1:0").unwrap(), config).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    let status = shaper.status();
    assert_eq!((status.running, status.pinned, status.tenants), (true, false, 0));
}
