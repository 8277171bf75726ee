//! The socket layer against the real kernel, over loopback.

use std::net::{SocketAddr, UdpSocket};
use std::os::fd::AsFd;

use pacer_epoch::Staged;
use pacer_timing::{Clock, Nanos};
use rustix::event::{PollFd, PollFlags, poll};

use super::sys::set_option;
use super::{Datagram, Inbox, Outbox, Socket};
use crate::linux::clock::{Monotonic, timespec};

fn bind(address: &str, offload: bool) -> Socket {
    Socket::new(UdpSocket::bind(address).unwrap(), offload, false, 4).unwrap()
}

fn body(index: usize, len: usize) -> Vec<u8> {
    index.to_le_bytes().into_iter().cycle().take(len).collect()
}

/// Sends one batch of numbered datagrams, and returns how many were refused.
fn send(socket: &mut Socket, batch: &[(SocketAddr, usize)]) -> usize {
    let (mut bytes, mut outbox) = (Vec::new(), Outbox::new(batch.len(), false));
    for (index, &(to, len)) in batch.iter().enumerate() {
        outbox.push(Datagram {
            socket: 0,
            route: socket.route(to, Monotonic.now()),
            offset: bytes.len(),
            len,
        });
        bytes.extend(body(index, len));
    }
    outbox.stage(std::slice::from_ref(socket), &bytes).send();
    outbox.refused.map_or(0, |refused| refused.count)
}

fn wait(socket: &Socket) {
    let ready = poll(&mut [PollFd::new(socket, PollFlags::IN)], Some(&timespec(10_000_000_000)));
    assert_eq!(ready, Ok(1), "nothing arrived");
}

fn collect(socket: &mut Socket, count: usize) -> Vec<(SocketAddr, Vec<u8>, Nanos)> {
    let (mut inbox, mut all) = (Inbox::new(), Vec::new());
    while all.len() < count {
        wait(socket);
        inbox.drain(socket, 1000, |from, data, stamp| {
            all.push((from, data.to_vec(), stamp));
            true
        });
    }
    all
}

fn assert_arrives(socket: &mut Socket, batch: &[(SocketAddr, usize)]) {
    let ours = batch.iter().enumerate().filter(|(_, (to, _))| *to == socket.address);
    let expected: Vec<_> = ours.map(|(index, &(_, len))| body(index, len)).collect();
    let got: Vec<_> = collect(socket, expected.len()).into_iter().map(|(_, data, _)| data).collect();
    assert!(got == expected, "sizes, order or contents differ");
}

#[test]
fn the_same_datagrams_arrive_with_and_without_offload() {
    for address in ["127.0.0.1:0", "[::1]:0"] {
        for (gso, gro) in [(true, true), (true, false), (false, true), (false, false)] {
            let mut sender = bind(address, gso);
            let mut peers = [bind(address, gro), bind(address, gro)];
            let sizes = [[1232; 112].as_slice(), &[200; 3], &[1232], &[8972; 4]].concat();
            let batch: Vec<_> =
                sizes.iter().enumerate().map(|(n, &len)| (peers[n % 2].address, len)).collect();
            assert_eq!(send(&mut sender, &batch), 0);
            peers.iter_mut().for_each(|peer| assert_arrives(peer, &batch));
            assert_eq!((sender.has_gso(), peers[0].gro), (gso, gro));
        }
    }
}

#[test]
fn a_socket_that_refuses_segmentation_loses_nothing() {
    let (mut sender, mut peer) = (bind("127.0.0.1:0", true), bind("127.0.0.1:0", true));
    // The kernel will not segment for a socket that sends no checksums.
    set_option(sender.as_fd(), libc::SOL_SOCKET, libc::SO_NO_CHECK, 1).unwrap();
    let batch = [(peer.address, 1232); 10];
    assert_eq!(send(&mut sender, &batch), 0);
    assert_arrives(&mut peer, &batch);
    assert!(!sender.has_gso());
}

#[test]
fn a_refused_datagram_costs_only_itself() {
    let (mut sender, mut peer) = (bind("127.0.0.1:0", true), bind("127.0.0.1:0", true));
    let (no_port, other_family) = ("127.0.0.1:0".parse().unwrap(), bind("[::1]:0", true));
    let batch = [(no_port, 200), (no_port, 200), (peer.address, 200), (other_family.address, 200)];
    assert_eq!(send(&mut sender, &batch), 3);
    assert_arrives(&mut peer, &batch);
    assert!(sender.has_gso());
}

#[test]
fn icmp_errors_about_one_peer_cost_the_others_nothing() {
    for (own, peers) in [("127.0.0.1:0", "127.0.0.1:0"), ("[::1]:0", "[::1]:0"), ("[::]:0", "127.0.0.1:0")] {
        let (mut sender, mut peer) = (bind(own, true), bind(peers, true));
        // A socket that is connected elsewhere holds its port, and the kernel still answers "port unreachable".
        let gone = UdpSocket::bind(peers).unwrap();
        gone.connect(peer.address).unwrap();
        let provoke = |sender: &mut Socket| {
            assert_eq!(send(sender, &[(gone.local_addr().unwrap(), 200)]), 0);
            let ready = poll(&mut [PollFd::new(sender, PollFlags::empty())], Some(&timespec(10_000_000_000)));
            assert_eq!(ready, Ok(1), "no error came back");
        };

        provoke(&mut sender);
        let batch = [(peer.address, 1232); 3];
        assert_eq!(send(&mut sender, &batch), 0);
        assert_arrives(&mut peer, &batch);

        sender.discard_errors();
        assert_eq!(poll(&mut [PollFd::new(&sender, PollFlags::IN)], Some(&timespec(0))), Ok(0));
        let back = SocketAddr::new(peer.address.ip(), sender.address.port());
        send(&mut peer, &[(back, 200)]);
        wait(&sender);
        provoke(&mut sender);
        assert_eq!(Inbox::new().drain(&mut sender, 10, |_, _, _| true), 1);
    }
}

#[test]
fn a_datagram_too_large_for_the_path_is_refused_and_not_fragmented() {
    let (mut sender, peer) = (bind("[::1]:0", false), bind("[::1]:0", false));
    // With its headers this is over loopback's MTU of 65,536.
    assert_eq!(send(&mut sender, &[(peer.address, 65_500)]), 1);
}

#[test]
fn a_wildcard_socket_answers_from_the_address_that_the_peer_used() {
    for (wildcard, own, used) in [
        ("0.0.0.0:0", "127.0.0.1:0", "127.0.0.9"),
        ("[::]:0", "127.0.0.1:0", "127.0.0.9"),
        ("[::]:0", "[::1]:0", "::1"),
    ] {
        let (mut server, mut client) = (bind(wildcard, true), bind(own, true));
        let used = SocketAddr::new(used.parse().unwrap(), server.address.port());
        send(&mut client, &[(used, 200)]);
        assert_eq!(collect(&mut server, 1)[0].0, client.address);
        send(&mut server, &[(client.address, 1232); 3]);
        assert!(collect(&mut client, 3).iter().all(|(from, ..)| *from == used));
    }
}

#[test]
fn a_datagram_is_stamped_when_it_arrives_and_not_when_it_is_read() {
    let (mut sender, mut peer) = (bind("127.0.0.1:0", true), bind("127.0.0.1:0", true));
    // The kernel turns stamping on in the background, so the first few may be stamped when read.
    let stamped_on_arrival = (0..1000).any(|_| {
        send(&mut sender, &[(peer.address, 200)]);
        wait(&peer);
        let queued = Monotonic.now();
        collect(&mut peer, 1)[0].2 < queued
    });
    assert!(stamped_on_arrival);
}

#[test]
fn one_drain_reads_no_more_than_its_limit() {
    let (mut sender, mut peer) = (bind("127.0.0.1:0", false), bind("127.0.0.1:0", false));
    for len in [0, 200] {
        send(&mut sender, &[(peer.address, len); 50]);
    }
    wait(&peer);
    assert!(
        (1..=40).contains(&Inbox::new().drain(&mut peer, 40, |_, _, _| panic!("read past the empty ones")))
    );
}
