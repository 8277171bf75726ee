//! Classes, commands, events and payloads cross a real region unchanged.

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV6};
use std::sync::atomic::AtomicU64;

use pacer_abi::{
    Class, Command, DialError, Ending, Event, Exchange, Geometry, GuestEnd, Handle, Incoming, Key, Name,
    Rejection, Release, SECONDS, Schedule, ShaperEnd, Steady, TunnelUp,
};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use proptest::{collection, option};

const GEOMETRY: Geometry = Geometry {
    payload: 2048,
    tunnels: 1,
    lanes: 1,
    depth: 4,
    cells: 16,
    event_words: 8192,
    command_words: 64,
};

fn with_ends(test: impl FnOnce(ShaperEnd<&[AtomicU64]>, GuestEnd<&[AtomicU64]>)) {
    let region: Vec<_> = (0..GEOMETRY.words().unwrap()).map(|_| AtomicU64::new(0)).collect();
    let mut shaper = ShaperEnd::format(&region[..], GEOMETRY, 1).unwrap();
    let mut guest = GuestEnd::new(&region[..]);
    assert!(guest.greet().is_ok() && shaper.poll_attach());
    test(shaper, guest);
}

fn name() -> impl Strategy<Value = Name> {
    let letters = prop::sample::select(&b"azAZ09._-"[..]);
    collection::vec(letters, 1..=32).prop_map(|name| Name::new(str::from_utf8(&name).unwrap()).unwrap())
}

prop_compose! {
    fn class()(
        name in name(),
        [spacing, up_spacing] in [100..=60 * SECONDS, 100..=60 * SECONDS],
        [delay, request_delay, greeting_delay] in prop::array::uniform3(0..=3600 * SECONDS),
        (cells, request_cells) in (1..=1u32 << 24, 1..=1u32 << 16),
        [steady, optional, immediate, nameable] in any::<[bool; 4]>(),
    ) -> Class {
        let schedule = if steady {
            let linger = if optional { request_delay } else { 0 };
            Schedule::Steady(Steady { spacing, up_spacing, lease: optional.then_some(delay.max(60 * SECONDS)), linger })
        } else {
            Schedule::Exchange(Exchange {
                delay, spacing, cells, request_delay, request_cells, greeting_delay, nameable, extend: (optional != nameable).then_some(cells),
                request_spacing: up_spacing,
                release: if immediate { Release::Immediate } else { Release::End },
                indicator_at: optional.then_some(delay / 2),
                anchored: (immediate != nameable).then_some(pacer_abi::Calls { count: cells % 64 + 1, spacing }),
            })
        };
        Class { name, schedule }
    }
}

fn address() -> impl Strategy<Value = SocketAddr> {
    prop_oneof![
        any::<(u32, u16)>().prop_map(|(ip, port)| (Ipv4Addr::from(ip), port).into()),
        any::<(u128, u16, u32)>().prop_map(|(ip, port, scope)| SocketAddrV6::new(
            (ip | 1 << 125).into(),
            port,
            0,
            scope
        )
        .into()),
    ]
}

prop_compose! {
    /// One of each kind.
    fn commands()(
        (class, server, key) in (class(), address(), any::<[u8; 32]>().prop_map(Key)),
        (dial, index, serial, token) in any::<(u32, u32, u32, u64)>(),
    ) -> Vec<Command> {
        vec![
            Command::Class(class),
            Command::Key(key),
            Command::Commit,
            Command::Dial { dial, server, key, class: class.name },
            Command::HangUp { dial },
            Command::Open { tunnel: Handle { index, serial }, token },
        ]
    }
}

prop_compose! {
    /// One of each kind.
    fn events()(
        (class, peer, dial, code) in (class(), address(), option::of(0..u32::MAX), 0..30u64),
        ([lane, tunnel, serial, n], [a, b], running) in any::<([u32; 4], [u64; 2], bool)>(),
    ) -> Vec<Event> {
        let handle = Handle { index: lane, serial };
        let key = running.then_some(Key([n.to_le_bytes()[0]; 32]));
        let up = TunnelUp { tunnel: handle, dial, key, peer, payload: tunnel, guest_delay: a, heartbeat: b, class };
        vec![
            Event::TunnelUp(up),
            Event::TunnelDown { tunnel, ending: Ending::from_code(code % 6 + 1).unwrap() },
            Event::DialFailed { dial: n, error: DialError::from_code(code % 5 + 1).unwrap() },
            Event::Opened { lane: handle, tunnel, token: a },
            Event::Anchored { lane },
            Event::Scheduled { lane, class },
            Event::Lost { lane, repair: n, slot: b },
            Event::Spent { lane, taken: n },
            Event::Arrived { lane },
            Event::Ended { lane },
            Event::Lease { lane, running },
            Event::Rejected(Rejection::from_code(code % 3 + 1).unwrap()),
        ]
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn a_class_has_exactly_one_encoding(class in class(), word in 0..Class::WORDS, bit in 0..64u32) {
        let mut words = class.encode();
        prop_assert_eq!(Class::decode(words), Some(class));
        words[word] ^= 1u64 << bit;
        prop_assert!(Class::decode(words).is_none_or(|other| other != class && other.validate().is_ok()));
    }

    #[test]
    fn commands_arrive_in_order_across_the_wrap(batches in collection::vec(commands(), 1..8)) {
        with_ends(|mut shaper, mut guest| {
            let (sent, mut received) = (batches.concat(), Vec::new());
            for command in &sent {
                while !guest.send(command) {
                    received.push(shaper.poll_command().expect("a full ring holds a command"));
                }
            }
            assert!(!guest.is_drained());
            received.extend(std::iter::from_fn(|| shaper.poll_command()));
            assert_eq!((received, guest.is_drained()), (sent, true));
        });
    }

    #[test]
    fn events_and_payloads_arrive_in_order_across_the_wrap(
        events in events(),
        (tunnel, lane) in (any::<u32>(), option::of(0..u32::MAX)),
        words in collection::vec(any::<[u8; 8]>(), 0..=256),
    ) {
        with_ends(|mut shaper, mut guest| {
            let (payload, mut buffer) = (words.as_flattened(), [0; 2048]);
            for event in events.iter().cycle().take(200) {
                shaper.send(event);
                assert_eq!(shaper.deliver(tunnel, lane, payload), Ok(()));
                assert_eq!(guest.receive(&mut buffer), Ok(None), "nothing is published yet");
                shaper.publish();
                assert_eq!(guest.receive(&mut buffer), Ok(Some(Incoming::Event(*event))));
                let expected = Incoming::Payload { tunnel, lane, len: payload.len() };
                assert_eq!(guest.receive(&mut buffer), Ok(Some(expected)));
                assert_eq!(&buffer[..payload.len()], payload);
                buffer.fill(0);
                guest.release();
            }
        });
    }
}
