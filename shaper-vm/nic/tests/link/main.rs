//! `Link` against frames built without smoltcp, over IPv4 and IPv6.

mod host;

use std::net::IpAddr;

use host::*;
use pacer_nic::{AddressError, Mac, SendError};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn inbound(family: Family, mac: Mac, from: IpAddr, payload: &[u8]) -> Vec<u8> {
    udp((mac, from, 9000), (OURS, family.tenant, 7443), payload)
}

fn outbound(family: Family, mac: Mac, to: IpAddr, payload: &[u8]) -> Vec<u8> {
    udp((OURS, family.tenant, 7443), (mac, to, 9000), payload)
}

#[test]
fn datagrams_leave_through_a_gateway_that_was_resolved_early() {
    for f in families() {
        let mut host = Host::new(f);
        let first = host.after(0);
        assert_eq!((first.len(), &first[0]), (2, &question(OURS, f.tenant, f.gateway)));
        host.hear(answer(ROUTER, f.gateway, OURS, f.tenant));
        for payload in [&b"a"[..], &[7; 1232]] {
            host.send(f.far, payload).unwrap();
            assert_eq!(host.after(0), [outbound(f, ROUTER, f.far, payload)]);
        }
    }
}

#[test]
fn only_sound_datagrams_reach_their_own_tenant() {
    for f in families() {
        let mut host = Host::settled(f);
        host.link.add_address(f.tenant, 16, 7444, 2).unwrap();
        let to = |mac, port| udp((ROUTER, f.far, 9000), (mac, f.tenant, port), b"cell");
        assert_eq!(host.hear(to(OURS, 7443)), Some((1, (f.far, 9000).into(), b"cell".to_vec())));
        assert_eq!(host.hear(to(OURS, 7444)).unwrap().0, 2);
        assert_eq!((host.hear(to(OURS, 7445)), host.hear(to(OTHER, 7443))), (None, None));
        let mut damaged = inbound(f, ROUTER, f.far, &[0; 100]);
        damaged[90] ^= 1;
        assert_eq!(host.hear(damaged), None);
        host.link.remove_address(1);
        assert_eq!(host.hear(to(OURS, 7443)), None);
        assert_eq!(host.send(f.far, b""), Err(SendError::NoRoute(f.far)));
    }
}

#[test]
fn a_checksum_that_a_veth_peer_left_unfinished_is_accepted() {
    for f in families() {
        let mut frame = inbound(f, ROUTER, f.far, &[9; 100]);
        let udp = frame.len() - 108;
        // The sum of the pseudo-header alone: both addresses, the protocol and the length.
        let addresses = frame[udp - if f.far.is_ipv4() { 8 } else { 32 }..udp].chunks(2);
        let sum =
            addresses.map(|word| u32::from(u16::from_be_bytes([word[0], word[1]]))).sum::<u32>() + 17 + 108;
        frame[udp + 6..udp + 8].copy_from_slice(&(sum % 0xffff).to_be_bytes()[2..]);
        assert_eq!(Host::settled(f).hear(frame).unwrap().2, [9; 100]);
    }
}

#[test]
fn datagrams_wait_for_a_neighbour_and_keep_their_order() {
    for f in families() {
        let mut host = Host::settled(f);
        host.send(f.near, b"1").unwrap();
        assert_eq!(host.after(0), [question(OURS, f.tenant, f.near)]);
        assert_eq!(host.after(999 * MS).len(), 0);
        assert_eq!(host.after(MS), [question(OURS, f.tenant, f.near)]);
        host.hear(answer(PEER, f.near, OURS, f.tenant));
        host.send(f.near, b"2").unwrap();
        assert_eq!(host.after(0), [b"1", b"2"].map(|payload| outbound(f, PEER, f.near, payload)));
    }
}

#[test]
fn a_datagram_that_waited_goes_ahead_of_the_next_on_that_one_s_queue() {
    for f in families() {
        let (mut host, mut queue) = (Host::settled(f), Queue::default());
        let to = (f.near, 9000).into();
        assert_eq!(host.link.route(&mut queue, 1, to, b"1", host.now), Ok(None));
        host.after(0);
        host.hear(answer(PEER, f.near, OURS, f.tenant));
        let route = host.link.route(&mut queue, 1, to, b"2", host.now).unwrap().unwrap();
        route.stage(&mut queue, b"2").unwrap();
        assert_eq!(queue.0.staged, [b"1", b"2"].map(|payload| outbound(f, PEER, f.near, payload)));
        assert!(matches!(route.stage(&mut queue, &[0; 1473]), Err(SendError::TooLarge { .. })));
        assert_eq!(host.after(0).len(), 0);
    }
}

#[test]
fn a_route_is_reused_only_for_the_same_tenant() {
    for f in families() {
        let mut host = Host::settled(f);
        host.link.add_address(f.tenant, 64 >> u8::from(f.tenant.is_ipv4()), 7444, 2).unwrap();
        for (token, port) in [(1, 9000), (1, 9000), (2, 9000), (2, 9001), (1, 9001)] {
            host.link.stage_datagram(&mut host.card, token, (f.far, port).into(), b"x", host.now).unwrap();
            let expected = udp((OURS, f.tenant, 7442 + u16::from(token)), (ROUTER, f.far, port), b"x");
            assert_eq!(host.card.staged.pop(), Some(expected));
        }
        host.link.remove_address(1);
        let sent = host.link.stage_datagram(&mut host.card, 1, (f.far, 9001).into(), b"x", host.now);
        assert_eq!(sent, Err(SendError::NoRoute(f.far)));
    }
}

#[test]
fn the_gateway_s_route_is_reused_only_for_hosts_behind_it() {
    let [v4, v6] = families();
    for (f, other, group) in [(v4, v6, "224.0.0.1"), (v6, v4, "ff02::1")] {
        let mut host = Host::settled(f);
        host.hear(inbound(f, PEER, f.near, b"hello"));
        for (to, mac) in [(f.near, Some(PEER)), (other.far, None), (group.parse().unwrap(), None)] {
            host.send(f.far, b"x").unwrap();
            assert_eq!(host.card.staged.pop(), Some(outbound(f, ROUTER, f.far, b"x")));
            assert_eq!(host.send(to, b"x").is_ok(), mac.is_some());
            assert_eq!(host.card.staged.pop(), mac.map(|mac| outbound(f, mac, to, b"x")));
        }
    }
}

/// One of these payloads makes the checksum zero, which has to be sent as all ones.
#[test]
fn every_checksum_is_right() {
    for f in families() {
        let mut host = Host::settled(f);
        for payload in (0..=u16::MAX).map(u16::to_be_bytes) {
            host.send(f.far, &payload).unwrap();
            assert_eq!(host.card.staged.pop(), Some(outbound(f, ROUTER, f.far, &payload)));
        }
    }
}

#[test]
fn waiting_is_bounded_in_count_and_time() {
    for f in families() {
        let mut host = Host::settled(f);
        (0..32).for_each(|_| host.send(f.near, b"old").unwrap());
        assert_eq!(host.send(f.near, b"old"), Err(SendError::Unresolved(f.near)));
        assert_eq!((0..10).map(|n| host.after(n.min(1) * 1000 * MS).len()).sum::<usize>(), 3);
        host.send(f.near, b"new").unwrap();
        host.after(0);
        host.hear(answer(PEER, f.near, OURS, f.tenant));
        assert_eq!(host.after(0), [outbound(f, PEER, f.near, b"new")]);
    }
}

#[test]
fn a_peer_on_the_link_is_answered_at_once_and_then_checked() {
    for f in families() {
        let mut host = Host::settled(f);
        host.hear(inbound(f, PEER, f.near, b"hello"));
        assert_eq!(host.after(MS).len(), 0, "an unauthenticated datagram starts nothing");
        host.send(f.near, b"x").unwrap();
        assert_eq!(host.after(0), [outbound(f, PEER, f.near, b"x"), question(OURS, f.tenant, f.near)]);
    }
}

#[test]
fn only_an_answer_to_a_question_moves_a_neighbour() {
    for f in families() {
        let mut host = Host::settled(f);
        host.hear(inbound(f, OTHER, f.gateway, b"x"));
        host.hear(question(OTHER, f.gateway, f.tenant));
        host.hear(answer(OTHER, f.gateway, OURS, f.tenant));
        host.send(f.far, b"x").unwrap();
        assert_eq!(host.after(0), [outbound(f, ROUTER, f.far, b"x"), question(OURS, f.tenant, f.gateway)]);
        host.hear(answer(OTHER, f.gateway, OURS, f.tenant));
        host.send(f.far, b"x").unwrap();
        assert_eq!(host.after(0), [outbound(f, OTHER, f.far, b"x")]);
    }
}

#[test]
fn a_crowd_of_senders_overflows_the_cache_but_displaces_nobody_in_use() {
    let [f, _] = families();
    let mut host = Host::settled(f);
    let crowd = || (0..2000u16).map(|n| IpAddr::from((0x0a00_0100 + u32::from(n)).to_be_bytes()));
    for ip in crowd() {
        host.hear(inbound(f, OTHER, ip, b"x")).unwrap();
    }
    host.send(f.far, b"x").unwrap();
    host.send(crowd().next().unwrap(), b"x").unwrap();
    assert_eq!(host.card.staged, [outbound(f, ROUTER, f.far, b"x")]);
}

#[test]
fn replies_wait_a_fixed_delay() {
    for f in families() {
        let mut host = Host::settled(f);
        host.hear(question(PEER, f.near, f.tenant));
        host.hear(question(PEER, f.near, f.far));
        host.hear(echo((ROUTER, f.far), (OURS, f.tenant), false));
        assert_eq!(host.after(MS - 1).len(), 0);
        let replies = [answer(OURS, f.tenant, PEER, f.near), echo((OURS, f.tenant), (ROUTER, f.far), true)];
        assert_eq!(host.after(1), replies);
    }
}

#[test]
fn a_flood_of_pings_is_limited_and_does_not_silence_discovery() {
    for f in families() {
        let mut host = Host::settled(f);
        let mut replies = Vec::new();
        for _ in 0..1000 {
            for _ in 0..10 {
                host.hear(echo((ROUTER, f.far), (OURS, f.tenant), false));
            }
            host.hear(question(PEER, f.near, f.tenant));
            replies.extend(host.after(MS));
        }
        let answers = replies.iter().filter(|frame| frame[..6] == PEER).count();
        assert_eq!((answers, replies.len() - answers), (1000, 32 + 99));
    }
}

#[test]
fn frames_past_the_limit_wait_for_the_next_batch() {
    let [f, _] = families();
    let mut host = Host::settled(f);
    for _ in 0..5 {
        host.hear(question(PEER, f.near, f.tenant));
    }
    assert_eq!(
        [2, 0, 9].map(|limit| host.link.stage_control(&mut host.card, host.now + MS, limit)),
        [2, 0, 3]
    );
}

#[test]
fn discovery_sets_the_filter_and_ignores_routed_packets() {
    let [_, f] = families();
    let mut host = Host::settled(f);
    assert_eq!(host.card.groups, [[0x33, 0x33, 0, 0, 0, 1], [0x33, 0x33, 0xff, 0, 0, 5]]);
    let mut routed = question(PEER, f.near, f.tenant);
    routed[21] = 254;
    host.hear(routed);
    assert_eq!(host.after(MS).len(), 0);
    host.link.remove_address(1);
    host.after(0);
    assert!(host.card.groups.is_empty());
}

#[test]
fn bad_addresses_and_sizes_are_refused() {
    let [f, _] = families();
    let mut host = Host::settled(f);
    let mut add = |ip, prefix, port, token| host.link.add_address(ip, prefix, port, token).unwrap_err();
    for ip in ["0.0.0.0", "224.0.0.1", "10.0.255.255", "10.0.0.1", "::1"].map(|ip| ip.parse().unwrap()) {
        assert_eq!(add(ip, 16, 1, 2), AddressError::Unusable(ip));
    }
    assert_eq!(add(f.near, 33, 1, 2), AddressError::Prefix(33));
    assert_eq!(add(f.near, 16, 0, 2), AddressError::PortZero);
    assert_eq!(add(f.near, 16, 1, 1), AddressError::SecondOfFamily);
    assert_eq!(add(f.tenant, 16, 7443, 2), AddressError::Taken((f.tenant, 7443).into()));
    assert_eq!(host.send(f.far, &[0; 1472]), Ok(()));
    assert_eq!(host.send(f.far, &[0; 1473]), Err(SendError::TooLarge { packet: 1501, mtu: 1500 }));
}

fn survives(family: Family, frame: Vec<u8>) {
    let mut host = Host::settled(family);
    host.hear(frame);
    host.send(family.far, b"x").unwrap();
    let batch = host.after(MS);
    assert_eq!(batch[0], outbound(family, ROUTER, family.far, b"x"));
    assert!(batch.len() <= 3 && batch.iter().all(|frame| (60..=1514).contains(&frame.len())));
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 20_000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn damaged_frames_do_no_harm(
        family in 0..2usize,
        kind in 0..4usize,
        edits in prop::collection::vec((0..90usize, any::<u8>()), 0..40),
        len in prop::option::of(0..200usize),
    ) {
        let f = families()[family];
        let mut frame = [
            inbound(f, PEER, f.near, b"cell"),
            question(PEER, f.near, f.tenant),
            answer(PEER, f.gateway, OURS, f.tenant),
            echo((PEER, f.near), (OURS, f.tenant), false),
        ][kind].clone();
        frame.resize(len.unwrap_or(frame.len()), 0);
        // Half the cases keep the frame nearly whole.
        for &(at, value) in &edits[..if edits.len() % 2 == 0 { edits.len() } else { 1 }] {
            if let Some(byte) = frame.get_mut(at) {
                *byte = value;
            }
        }
        survives(f, frame);
    }

    /// Arbitrary bodies under sound checksums reach the parsers that damage alone would not.
    #[test]
    fn arbitrary_messages_do_no_harm(
        family in 0..2usize,
        kind in prop_oneof![Just(8), Just(128), 133..138u8, any::<u8>()],
        rest in prop::collection::vec(prop_oneof![3 => 0..6u8, 1 => any::<u8>()], 6..120),
        is_udp in prop::bool::weighted(0.2),
    ) {
        let f = families()[family];
        let protocol = if is_udp { 17 } else { [1, 58][family] };
        survives(f, packet((PEER, f.near), (OURS, f.tenant), protocol, 255, [vec![kind, 0], rest].concat()));
    }
}
