//! A server's carrier on loopback, with the test as its engine, its clock and its peers.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use pacer_abi::{Nanos, SECONDS};
use pacer_carrier::{Carrier, frame};

/// Only a failing test waits this long.
const PATIENCE: Duration = Duration::from_secs(60);

/// The first is all that this engine takes for authentic.
const AUTHENTIC: [u8; 200] = [1; 200];
const FORGED: [u8; 200] = [0; 200];

struct Server {
    carrier: Carrier,
    address: SocketAddr,
    now: Nanos,
    /// The sender and the stamp of each datagram.
    received: Vec<(SocketAddr, Nanos)>,
}

impl Server {
    fn new(tunnels: usize) -> Self {
        let socket = TcpListener::bind("[::ffff:127.0.0.1]:0").unwrap();
        // The engine is to see its peers by their IPv4 addresses.
        let address = ([127, 0, 0, 1], socket.local_addr().unwrap().port()).into();
        Self {
            carrier: Carrier::listen(vec![socket], tunnels).unwrap(),
            address,
            now: 0,
            received: Vec::new(),
        }
    }

    fn receive(&mut self) {
        self.carrier.receive(256, |from, datagram, stamp| {
            self.received.push((from, stamp));
            *datagram == AUTHENTIC
        });
    }

    fn run_until(&mut self, is_done: impl Fn(&Self) -> bool) {
        let start = Instant::now();
        while !is_done(self) {
            assert!(start.elapsed() < PATIENCE);
            self.carrier.wait(Duration::from_millis(1));
            self.carrier.send();
            self.carrier.read(|| self.now);
            self.receive();
        }
    }

    fn run_until_connections(&mut self, count: u64) {
        self.run_until(|server| server.carrier.monitor().status().connections == count);
    }

    /// A new peer, whose first datagram has been delivered.
    fn connect(&mut self, datagram: &[u8]) -> TcpStream {
        let stream = TcpStream::connect(self.address).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        self.hear(&stream, datagram);
        stream
    }

    fn hear(&mut self, stream: &TcpStream, datagram: &[u8]) {
        let before = self.received.len();
        send(stream, datagram);
        self.run_until(|server| server.received.len() > before);
        assert_eq!(self.received[before].0, stream.local_addr().unwrap());
    }

    /// Returns whether a datagram for this peer goes by UDP.
    fn stage(&mut self, peer: &TcpStream, datagram: &[u8]) -> bool {
        self.carrier.stage(peer.local_addr().unwrap(), datagram, self.now)
    }
}

fn send(mut stream: &TcpStream, datagram: &[u8]) {
    let mut bytes = Vec::new();
    frame::append(&mut bytes, datagram);
    stream.write_all(&bytes).unwrap();
}

#[track_caller]
fn expect_closed(mut stream: &TcpStream) {
    let outcome = stream.read(&mut [0]).map_err(|error| error.kind());
    assert!(matches!(outcome, Ok(0) | Err(ErrorKind::ConnectionReset)), "{outcome:?}");
}

#[test]
fn between_boundaries_nothing_is_written_read_or_closed() {
    let mut server = Server::new(1);
    let mut peer = server.connect(&AUTHENTIC);
    server.stage(&peer, &AUTHENTIC);
    send(&peer, &AUTHENTIC);
    server.now = 1000 * SECONDS;
    peer.set_nonblocking(true).unwrap();
    for _ in 0..10 {
        server.carrier.wait(Duration::from_millis(1));
        server.carrier.read(|| server.now);
        server.receive();
        assert_eq!(peer.read(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
    }
    assert_eq!(server.received.len(), 1);
    assert!(server.carrier.needs_boundary(server.now));
    server.run_until(|server| server.received.len() == 2);
    peer.set_nonblocking(false).unwrap();
    peer.read_exact(&mut [0; frame::PREFIX + AUTHENTIC.len()]).unwrap();
}

#[cfg(target_os = "linux")]
#[test]
fn a_datagram_is_stamped_with_its_arrival_and_not_its_reading() {
    let mut server = Server::new(1);
    let peer = server.connect(&AUTHENTIC);
    // The kernel turns its stamps on a moment after the first socket asks for them.
    let is_stamped = |_| {
        send(&peer, &AUTHENTIC);
        std::thread::sleep(Duration::from_millis(50));
        (server.now, server.received) = (server.now + SECONDS, Vec::new());
        server.run_until(|server| !server.received.is_empty());
        server.received[0].1 <= server.now - SECONDS / 25
    };
    assert!((0..100).any(is_stamped));
}

#[test]
fn a_stranger_has_ten_seconds_and_a_silent_client_two_heartbeats() {
    let mut server = Server::new(1);
    let (stranger, client) = (server.connect(&FORGED), server.connect(&AUTHENTIC));
    server.now = 9 * SECONDS;
    server.hear(&stranger, &FORGED);
    server.now = 10 * SECONDS;
    server.run_until_connections(1);
    expect_closed(&stranger);
    server.now = 125 * SECONDS;
    server.hear(&client, &FORGED);
    server.now = 150 * SECONDS;
    server.run_until_connections(0);
    expect_closed(&client);
}

#[test]
fn another_protocol_or_a_run_of_forgeries_ends_a_connection() {
    let mut server = Server::new(1);
    let (mut browser, forger) = (server.connect(&FORGED), server.connect(&AUTHENTIC));
    browser.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    (0..256).for_each(|_| send(&forger, &FORGED));
    server.run_until_connections(0);
    expect_closed(&browser);
    expect_closed(&forger);
}

#[test]
fn strangers_neither_displace_a_client_nor_keep_one_out() {
    let mut server = Server::new(2);
    let first = server.connect(&AUTHENTIC);
    let _strangers: Vec<_> = (0..100).map(|_| server.connect(&FORGED)).collect();
    server.run_until_connections(1 + 64);
    let second = server.connect(&AUTHENTIC);
    server.hear(&first, &AUTHENTIC);
    server.hear(&second, &AUTHENTIC);

    let beyond_its_share = server.connect(&AUTHENTIC);
    server.run_until_connections(2 + 63);
    expect_closed(&beyond_its_share);
}

#[test]
fn a_connection_takes_no_datagrams_from_a_udp_peer_with_its_address() {
    let mut server = Server::new(1);
    let peer = server.connect(&FORGED);
    assert!(server.stage(&peer, &AUTHENTIC));
    server.hear(&peer, &AUTHENTIC);
    for is_authentic in [false, true] {
        server.carrier.on_udp(peer.local_addr().unwrap(), is_authentic, 0);
        assert_eq!(server.stage(&peer, &AUTHENTIC), is_authentic);
    }
}

#[test]
fn a_peer_that_stops_reading_loses_whole_datagrams_and_then_goes_on() {
    const CELL: usize = 1232;
    const SENT: u64 = 20_000;
    let mut server = Server::new(1);
    let mut peer = server.connect(&AUTHENTIC);
    for _ in 0..SENT {
        server.stage(&peer, &[7; CELL]);
        server.carrier.send();
        server.receive();
    }
    let kept = SENT - server.carrier.monitor().status().dropped;
    assert!(kept < SENT / 2, "{kept} cells were queued");

    let reader = std::thread::spawn(move || {
        for _ in 0..kept {
            let mut frame = [0; frame::PREFIX + CELL];
            peer.read_exact(&mut frame).unwrap();
            assert!(frame[..2] == [4, 208] && frame[2..] == [7; CELL]);
        }
    });
    server.run_until(|_| reader.is_finished());
    reader.join().unwrap();
}
