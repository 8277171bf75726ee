//! The interface cannot change without a new version.
//!
//! A fixed session touches every part of a region and sends every kind of record. The words that it leaves
//! behind, with the numbers of the ioctls, have one fingerprint for each version.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use pacer_abi::ioctl::{self, Dial, TunnelInfo};
use pacer_abi::{
    AnyCommand, Claims, Class, ClassOptions, ClientName, Command, Credential, Denial, DialError, Ending,
    Event, Exchange, Fault, Geometry, GuestEnd, Handle, Holder, Key, Leak, Ledger, Limit, MEMO_BYTES,
    NEWEST_VERSION, Name, Phase, Phases, Policy, Received, Refusal, Rejection, Release, Report, Revocation,
    Revocations, Schedule, ServerKey, ShaperEnd, Steady, Traffic, TunnelUp, uapi,
};

/// A released version's line never changes. Add a line, and raise `NEWEST_VERSION`.
const FINGERPRINTS: [(u32, u64); 2] = [(1, 0x19a9_ce44_7766_3c98), (2, 0xd7cc_8aa0_6289_91f1)];

const GEOMETRY: Geometry = Geometry {
    payload: 256,
    tunnels: 3,
    lanes: 5,
    depth: 4,
    cells: 17,
    event_words: 1 << 13,
    command_words: 1 << 8,
};
const LANE: Handle = Handle { index: 3, serial: 11 };
const TUNNEL: Handle = Handle { index: 2, serial: 12 };

fn classes() -> [Class; 2] {
    let exchange = Exchange {
        request_spacing: 300,
        release: Release::Immediate,
        indicator_at: Some(50),
        nameable: true,
        extend: Some(9),
        anchored: Some(pacer_abi::Calls { count: 2, spacing: 10 }),
        ..Exchange::new(100, 200, 7)
    };
    let steady = Steady { spacing: 400, up_spacing: 500, lease: Some(6_000_000), linger: 7 };
    [Schedule::Exchange(exchange), Schedule::Steady(steady)]
        .map(|schedule| Class { name: Name::DEFAULT, schedule })
}

fn dial() -> Dial {
    Dial {
        server: "[2001:db8::1%5]:7443".parse().unwrap(),
        key: Key(*b"0123456789abcdefghijklmnopqrstuv"),
        class: Name::DEFAULT,
    }
}

fn session() -> Vec<u64> {
    let region: Vec<AtomicU64> =
        std::iter::repeat_with(AtomicU64::default).take(GEOMETRY.words().unwrap()).collect();
    let (mut shaper, mut guest) =
        (ShaperEnd::format(&*region, GEOMETRY, 77).unwrap(), GuestEnd::new(&*region));
    assert!(guest.greet().is_ok() && shaper.poll_attach());
    let ([exchange, steady], Dial { server, key, class }, lane) = (classes(), dial(), LANE.index);
    // The last value of each word that is not zero, since a reader wipes the records that hold keys.
    let mut image = vec![0; region.len()];
    let mut look = || {
        for (seen, word) in image.iter_mut().zip(&region) {
            *seen = Some(word.load(Relaxed)).filter(|&word| word != 0).unwrap_or(*seen);
        }
    };

    for command in [
        Command::Class(exchange),
        Command::Key(key),
        Command::Commit,
        Command::Dial { dial: 1, server, key, class },
        Command::HangUp { dial: 2 },
        Command::Open { tunnel: TUNNEL, token: 3 },
    ] {
        assert!(guest.send(&command));
        look();
        assert_eq!(shaper.poll_command(), Some(command));
    }
    let up = TunnelUp {
        tunnel: TUNNEL,
        dial: Some(4),
        key: Some(key),
        peer: server,
        payload: 256,
        guest_delay: 6,
        heartbeat: 7,
        class: steady,
    };
    for event in [
        Event::TunnelUp(up),
        Event::TunnelDown { tunnel: 1, ending: Ending::Revoked },
        Event::DialFailed { dial: 1, error: DialError::Full },
        Event::Opened { lane: LANE, tunnel: 1, token: 8 },
        Event::Anchored { lane },
        Event::Scheduled { lane, class: exchange },
        Event::Lost { lane, repair: 9, slot: 10 },
        Event::Spent { lane, taken: 11 },
        Event::Arrived { lane },
        Event::Ended { lane },
        Event::Lease { lane, running: true },
        Event::Rejected(Rejection::TooManyKeys),
    ] {
        shaper.send(&event);
    }
    shaper.deliver(1, Some(lane), b"sixteen bytes...").unwrap();
    shaper.publish();
    look();
    assert!(guest.receive(&mut [0; 256]).is_ok());
    guest.release();

    guest.queue(LANE, 0, 16, &[1; 256]);
    guest.repair(LANE, 0, None);
    guest.indicate(LANE, 13);
    guest.set_more(LANE, true);
    guest.post(TUNNEL, 14, &[2; MEMO_BYTES]);
    assert!(shaper.take(LANE, 0, 15, &mut [0; 256]));
    shaper.memo_left(TUNNEL, 14);
    shaper.settle(lane, 16);
    let mut ledger = Ledger::default();
    Leak::ALL.into_iter().for_each(|leak| ledger.charge(leak, leak.name().len() as u64));
    shaper.beat(
        Traffic { cells_sent: 1, cells_lost: 2, bytes_sent: 3, exchanges: 4, ..Traffic::default() },
        &ledger,
    );
    shaper.cut_off(Fault::Cell);
    let key_word = u64::from_le_bytes(key.0.as_chunks().0[0]);
    assert!(region.iter().all(|word| word.load(Relaxed) != key_word), "a key is left in the region");
    look();
    image
}

/// What version 2 adds.
fn additions() -> Vec<u64> {
    let region: Vec<AtomicU64> =
        std::iter::repeat_with(AtomicU64::default).take(GEOMETRY.words().unwrap()).collect();
    let (mut shaper, mut guest) =
        (ShaperEnd::format_newest(&*region, GEOMETRY, 77).unwrap(), GuestEnd::new(&*region));
    assert!(guest.greet_newest().is_ok() && shaper.poll_attach());
    assert_eq!((guest.version(), shaper.version()), (2, 2));

    let mut policy = Policy::DEFAULT;
    (policy.per_response, policy.per_cell, policy.keys_per_client, policy.draining) = (1, 2, 3, true);
    (policy.flows, policy.lanes, policy.tunnels, policy.memory) = (Some(4), Some(5), Some(6), Some(7));

    let (mut options, [_, steady]) = (ClassOptions::NONE, classes());
    [options.phases, options.up_phases] =
        [18, 19].map(|cells| Phases::new([Phase { cells, spacing: 200 }]).unwrap());
    options.cell_size = Some(400);
    let (Dial { server, key: secret, class }, name) = (dial(), ClientName::new("a@b").unwrap());
    let credential = Credential {
        server: [21; 32],
        claims: Claims { name, issued: 22, expires: 23 },
        secret,
        service: 24,
    };
    let mut commands = Vec::new();
    for command in [
        AnyCommand::Policy(policy),
        AnyCommand::Class(steady, options),
        AnyCommand::ServerKey(ServerKey { secret, public: [25; 32] }),
        AnyCommand::Revoke(Revocations::new(&[Revocation { client: 26, before: 27 }; 2])),
        AnyCommand::Dial { dial: 1, server, credential, class },
    ] {
        assert!(guest.send_any(&command));
        commands.extend(region.iter().map(|word| word.load(Relaxed)));
        assert_eq!(shaper.poll_any(), Some(command));
    }
    let key_word = u64::from_le_bytes(secret.0.as_chunks().0[0]);
    assert!(region.iter().all(|word| word.load(Relaxed) != key_word), "a key is left in the region");

    let lane = LANE.index;
    for report in [
        Report::Spacing { lane, spacing: 20 },
        Report::Options { tunnel: 1, options },
        Report::Waiting { lane },
        Report::Unopened { lane },
        Report::Postponed { lane, by: 8 },
        Report::LastSlot { lane, slot: 9, time: 10, standby: Some(11) },
        Report::Expired { tunnel: 1, token: 12 },
        Report::Refused(
            Limit::ClientLanes,
            Refusal { count: 13, peer: server, holder: Some(Holder::Key(14)) },
        ),
        Report::Admitted { client: 28, holder: Holder::Credential { name, service: 29 } },
        Report::Denied { dial: 1, denial: Denial::Revoked },
    ] {
        shaper.report(&report);
        shaper.publish();
        assert_eq!(guest.receive_any(&mut [0; 256]), Ok(Some(Received::Report(report))));
    }
    shaper.set_clock(15);
    guest.set_tunnel_more(TUNNEL, true);
    guest.set_standby(LANE, 2, 16, 17, &[1; 256]);
    assert!(shaper.tunnel_more(TUNNEL) && guest.clock() == 15);
    assert_eq!([2, 3].map(|position| shaper.take_standby(LANE, position, &mut [0; 256])), [Some(17), None]);
    let numbers = uapi::IOCTLS.iter().map(|&(_, number, _)| number.into());
    let codes = uapi::CODES.iter().map(|&(_, code)| code);
    region.iter().map(|word| word.load(Relaxed)).chain(commands).chain(numbers).chain(codes).collect()
}

fn ioctls() -> impl Iterator<Item = u64> {
    let numbers = [
        ioctl::INFO.0,
        ioctl::CONFIGURE.0,
        ioctl::LISTEN.0,
        ioctl::ACCEPT.0,
        ioctl::DIAL.0,
        ioctl::CONNECT.0,
        ioctl::SHUTDOWN.0,
        ioctl::ABORT.0,
        ioctl::DRAIN.0,
        ioctl::INDICATE.0,
        ioctl::TUNNEL.0,
        ioctl::FAILURE.0,
        ioctl::COUNTERS.0,
        ioctl::NOTICE.0,
        ioctl::TRACE.0,
        ioctl::READ_TRACE.0,
    ];
    let tunnel = TunnelInfo { peer: dial().server, class: classes()[0], payload: 1, key: 2 };
    numbers.into_iter().map(u64::from).chain(dial().encode()).chain(tunnel.encode())
}

#[test]
fn the_layout_is_the_one_that_this_version_promised() {
    let fingerprint = |words: Vec<u64>| {
        // FNV-1a.
        let bytes = words.into_iter().flat_map(u64::to_le_bytes);
        bytes.fold(0xcbf2_9ce4_8422_2325, |hash: u64, byte| {
            (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
        })
    };
    let [first, newest] = [session().into_iter().chain(ioctls()).collect(), additions()].map(fingerprint);
    assert_eq!(
        FINGERPRINTS,
        [(1, first), (NEWEST_VERSION, newest)],
        "the interface has changed: raise NEWEST_VERSION, and add its fingerprint, {newest:#x}"
    );
}
