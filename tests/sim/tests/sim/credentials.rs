//! Clients with credentials: who is admitted, stale hellos, floods, and fresh key agreement.

use std::net::SocketAddr;

use fastrand::Rng;
use pacer_abi::{
    Claims, ClientName, Credential, Denial, DialError, Ending, Holder, Key, Limit, MAX_REVOCATIONS, MILLIS,
    Name, Nanos, Revocation, SECONDS,
};
use pacer_core::{Error, Notice};
use pacer_credential::{client_id, issue, mac, server_key};
use pacer_engine::{NOTE_SIZE, TenantConfig};
use pacer_sim::{DATE, Datagram, Flow, Link, Setup, World};

use crate::{CELL, UP, exchange, steady, succeed, timetable};

const HELLO: u8 = 0x11;
const COOKIE: u8 = 0x15;
/// Where a hello has its MAC, and then its cookie.
const MAC_AT: usize = 253;

fn setup(clients: usize) -> Setup {
    Setup {
        credentials: true,
        keys: 8,
        clients: vec![Name::DEFAULT; clients],
        ..Setup::new(exchange(timetable()))
    }
}

fn claims(name: &str) -> Claims {
    Claims { name: ClientName::new(name).unwrap(), issued: DATE, expires: Claims::NEVER }
}

fn holder(name: &str) -> Option<Holder> {
    Some(Holder::Credential { name: claims(name).name, service: 0 })
}

fn revocation(name: &str, before: u64) -> Revocation {
    Revocation { client: client_id(&claims(name).name), before }
}

/// Adds a client of the first server, and a flow of that a second from now.
fn visit(world: &mut World, credential: Credential) -> usize {
    let client = world.add_client_with(0, Name::DEFAULT, credential.into());
    world.script.push(Flow { client, ..Flow::new(world.now + UP, 4, CELL) });
    client
}

fn denial(world: &World, client: usize) -> Option<Denial> {
    world.nodes[1 + client].guest.denial(world.dial(client))
}

fn ending(world: &World, node: usize) -> Option<Ending> {
    let ending =
        |notice: &Notice| if let Notice::TunnelDown { reason, .. } = *notice { Some(reason) } else { None };
    world.nodes[node].notices.iter().find_map(ending)
}

#[test]
fn the_expired_and_the_revoked_are_told_why_and_the_forged_hear_nothing() {
    let (mut world, key) = (World::new(&setup(0), Vec::new()), World::server_key());
    world.revoke(&[revocation("Bob", DATE + 1)]);
    let alice = issue(&key, claims("alice"));
    let (silence, forbidden) =
        (Err(Error::Unreachable(DialError::Silence)), Err(Error::Unreachable(DialError::Forbidden)));
    let cases = [
        (alice, Ok(()), None),
        (issue(&key, Claims { expires: DATE, ..claims("carol") }), forbidden, Some(Denial::Expired)),
        (issue(&key, claims("bob")), forbidden, Some(Denial::Revoked)),
        (issue(&key, Claims { issued: DATE + 1, ..claims("bob") }), Ok(()), None),
        (issue(&server_key(Key([9; 32])), claims("alice")), silence, None),
        (Credential { claims: claims("admin"), ..alice }, silence, None),
        (Credential { claims: Claims { issued: DATE + 1, ..alice.claims }, ..alice }, silence, None),
    ];
    for (credential, ..) in cases {
        visit(&mut world, credential);
    }
    assert!(world.finish(10 * SECONDS));
    for (client, (_, result, why)) in cases.into_iter().enumerate() {
        assert_eq!(
            (world.outcomes[client].result, denial(&world, client)),
            (Some(result), why),
            "client {client}"
        );
        assert_eq!(
            world.trace.iter().any(|seen| seen.to == world.nodes[1 + client].address),
            result != silence
        );
    }
    let server = &world.nodes[0].guest;
    assert_eq!(
        [Limit::Expired, Limit::Revoked].map(|limit| server.refusals().get(limit).holder),
        ["carol", "bob"].map(holder)
    );
    assert_eq!(
        server.clients().map(|(_, holder)| Some(holder)).collect::<Vec<_>>(),
        ["alice", "bob"].map(holder)
    );
}

#[test]
fn two_servers_with_one_key_admit_the_same_client() {
    let setup = Setup { keys: 1, ..setup(1) };
    let mut world =
        World::new(&setup, (0..2).map(|client| Flow { client, ..Flow::new(UP, 4, CELL) }).collect());
    let replica = world.add_server(None, TenantConfig::new(setup.geometry), &setup.classes);
    world.add_client(replica, Name::DEFAULT);
    succeed(&mut world);
    assert!(
        [0, replica].iter().all(|&node| world.nodes[node]
            .guest
            .clients()
            .map(|(_, who)| who)
            .eq(holder("client0")))
    );
}

#[test]
fn a_tunnel_ends_when_its_credential_is_revoked_or_expires_and_no_other_does() {
    let mut world = World::new(&setup(2), Vec::new());
    visit(&mut world, issue(&World::server_key(), Claims { expires: DATE + 20, ..claims("carol") }));
    succeed(&mut world);
    // The longest list, with the name somewhere in it.
    let mut rng = Rng::with_seed(1);
    let mut list: Vec<_> =
        (1..MAX_REVOCATIONS).map(|_| Revocation { client: rng.u64(..), before: 1 }).collect();
    list.push(revocation("client1", u64::MAX));
    list.sort();
    world.revoke(&list);
    world.run_until(19 * SECONDS);
    assert_eq!([0, 1, 2].map(|client| denial(&world, client)), [None, Some(Denial::Revoked), None]);
    world.revoke(&[]);
    world.run_until(23 * SECONDS);
    assert_eq!([0, 1, 2].map(|client| denial(&world, client)), [None, None, Some(Denial::Expired)]);
    assert_eq!([0, 1].map(|node| ending(&world, node)), [Some(Ending::Revoked), None]);
    assert_eq!(world.nodes[0].guest.clients().count(), 2);
}

#[test]
fn one_name_has_one_share_however_many_credentials_it_has() {
    let mut setup = setup(1);
    setup.policy.tunnels = Some(2);
    let mut world = World::new(&setup, Vec::new());
    for issued in DATE..DATE + 3 {
        visit(&mut world, issue(&World::server_key(), Claims { issued, ..claims("greedy") }));
        world.finish(world.now + 10 * SECONDS);
    }
    let results: Vec<_> = world.outcomes.iter().map(|outcome| outcome.result.unwrap()).collect();
    assert_eq!(results, [Ok(()), Ok(()), Err(Error::Unreachable(DialError::Full))]);
    assert_eq!(world.nodes[0].guest.refusals().get(Limit::ClientTunnels).holder, holder("greedy"));
}

/// A world whose client is up, and the hello that it sent.
fn with_hello(setup: &Setup) -> (World, Datagram) {
    let mut world = World::new(setup, Vec::new());
    world.recording = Some(Vec::new());
    world.run_until(UP);
    let hello =
        world.recording.take().unwrap().into_iter().find(|datagram| datagram.bytes[0] == HELLO).unwrap();
    (world, hello)
}

#[test]
fn a_hello_is_answered_until_it_has_started_a_tunnel_or_is_five_minutes_old() {
    let stranger = SocketAddr::from(([203, 0, 113, 9], 9));
    let answers = |world: &mut World, hello: &Datagram| {
        world.trace.clear();
        world.deliver(Datagram { from: stranger, ..hello.clone() });
        world.run_until(world.now + 20 * SECONDS);
        world.trace.iter().filter(|seen| seen.to == stranger).count()
    };
    let (mut first, hello) = with_hello(&setup(1));
    assert_eq!(answers(&mut first, &hello), 0);
    let mut replica = World::new(&setup(0), Vec::new());
    replica.run_until(290 * SECONDS);
    assert_eq!([(); 2].map(|()| answers(&mut replica, &hello)), [1, 0]);
}

#[test]
fn a_client_whose_clock_is_far_off_is_named_to_the_server() {
    for (skew, is_admitted) in [(-290, true), (290, true), (-310, false), (310, false)] {
        let mut world = World::new(&setup(1), vec![Flow::new(UP, 4, 4)]);
        world.nodes[1].shaper.borrow_mut().set_date(DATE.saturating_add_signed(skew));
        assert!(world.finish(10 * SECONDS));
        assert_eq!(world.outcomes[0].result == Some(Ok(())), is_admitted);
        assert_eq!(
            world.nodes[0].guest.refusals().get(Limit::Stale).holder,
            holder("client0").filter(|_| !is_admitted)
        );
    }
}

/// How long a client takes to get its tunnel, while 50 bad hellos come each millisecond to a server that reads 4.
/// Each has a valid MAC. They come from `sources` addresses, and if there is one it returns its cookies.
fn wait_in_flood(sources: u32) -> Nanos {
    let (mut world, model) = with_hello(&setup(1));
    world.nodes[0].shaper.borrow_mut().jobs_per_epoch = Some(1);
    let (mut rng, start, mut returned) = (Rng::with_seed(1), UP + 100 * MILLIS, 0);
    let mut sent = std::collections::HashMap::new();
    while world.nodes.get(2).is_none_or(|node| node.guest.tunnel(world.dial(1)).is_none())
        && world.now < 3 * UP
    {
        for _ in 0..50 {
            let mut bytes = model.bytes.clone();
            rng.fill(&mut bytes[4..36]);
            let tag = mac(&World::server_key().public, &[b"pacer hello", &bytes[..MAC_AT]]);
            bytes[MAC_AT..][..16].copy_from_slice(&tag[..16]);
            let from = SocketAddr::from(((0x0a00_0000 + rng.u32(..sources)).to_be_bytes(), rng.u16(..)));
            sent.insert(tag[..16].to_vec(), Datagram { from, bytes: bytes.clone(), ..model });
            world.deliver(Datagram { from, bytes, ..model });
        }
        world.recording = Some(Vec::new());
        world.run_until(world.now + MILLIS);
        for reply in
            world.recording.take().unwrap().iter().filter(|reply| reply.bytes[0] == COOKIE && sources == 1)
        {
            let Some(mut hello) = sent.remove(&reply.bytes[4..20]) else { continue };
            hello.bytes[MAC_AT + 16..][..16].copy_from_slice(&reply.bytes[20..]);
            world.deliver(hello);
            returned += 1;
        }
        if world.now == start {
            world.add_client(0, Name::DEFAULT);
        }
    }
    assert!(sources > 1 || returned > 4000);
    let to_flood = || world.trace.iter().filter(|seen| seen.to.ip().to_string().starts_with("10."));
    assert!(to_flood().count() > 4000 && to_flood().all(|seen| seen.len == 36));
    world.now - start
}

#[test]
fn a_flood_of_hellos_costs_a_client_one_more_round_trip_and_a_turn_in_the_queue() {
    for sources in [1, 1 << 20] {
        let wait = wait_in_flood(sources);
        assert!(wait < 100 * MILLIS, "{wait} with {sources} sources");
    }
}

#[test]
fn renewals_lose_nothing_on_a_bad_path() {
    for seed in 0..6 {
        let mut setup = Setup { credentials: true, seed, ..Setup::new(steady(MILLIS, 2 * MILLIS, None)) };
        setup.link = Link {
            rtt: 60 * MILLIS,
            jitter: 20 * MILLIS,
            loss: [0, 10][usize::from(seed > 1)],
            repeats: 5,
            ..setup.link
        };
        (setup.config.renew_after, setup.config.renew_packets) = (SECONDS, 16 << (4 * (seed % 2)));
        let mut world = World::new(&setup, vec![Flow::new(UP, 1000 * CELL, 4000 * CELL)]);
        succeed(&mut world);
        let welcomes = world.trace.iter().filter(|seen| seen.header[0] == 2).count();
        assert!(welcomes > 4 && world.nodes[0].guest.traffic().tunnels == 1, "{welcomes} with seed {seed}");
    }
}

#[test]
fn an_idle_tunnel_agrees_on_new_keys_every_two_minutes_and_ends_if_it_cannot() {
    let mut world = World::new(&setup(1), Vec::new());
    world.run_until(UP);
    world.trace.clear();
    world.run_until(370 * SECONDS);
    let hellos: Vec<_> =
        world.trace.iter().filter(|seen| seen.header[0] == 1).map(|seen| seen.time / SECONDS).collect();
    assert_eq!(hellos, [120, 240, 360]);
    assert!(world.nodes.iter().all(|node| node.guest.traffic().key_renewals >= 3));
    world.link.mtu = NOTE_SIZE;
    world.run_until(650 * SECONDS);
    assert_eq!(ending(&world, 1), None);
    world.run_until(670 * SECONDS);
    assert!([0, 1].iter().any(|&node| ending(&world, node) == Some(Ending::Exhausted)));
}

#[test]
fn a_server_ends_a_tunnel_whose_client_has_not_renewed_it_in_its_own_time() {
    let mut setup = setup(1);
    setup.config.renew_after = 10 * SECONDS;
    let mut world = World::new(&setup, Vec::new());
    world.run_until(UP);
    // Like someone who has only the tunnel's keys, it keeps sending and makes no hello.
    world.nodes[1].shaper.borrow_mut().jobs_per_epoch = Some(0);
    world.run_until(185 * SECONDS);
    assert_eq!(ending(&world, 0), None);
    // The client's own closing note would hide whether the server keeps the time too.
    world.link.loss = 100;
    world.run_until(195 * SECONDS);
    assert_eq!([0, 1].map(|node| ending(&world, node)), [Some(Ending::Exhausted); 2]);
}

#[test]
fn a_renewal_finds_that_a_credential_expired_while_the_machines_slept() {
    let mut world = World::new(&setup(0), Vec::new());
    visit(&mut world, issue(&World::server_key(), Claims { expires: DATE + 3600, ..claims("carol") }));
    succeed(&mut world);
    world.nodes.iter().for_each(|node| node.shaper.borrow_mut().set_date(DATE + 7200));
    world.run_until(125 * SECONDS);
    assert_eq!((ending(&world, 0), denial(&world, 0)), (Some(Ending::Revoked), Some(Denial::Expired)));
}

#[test]
fn a_server_that_drains_renews_the_tunnels_that_it_has_and_answers_no_other() {
    let setup = Setup { credentials: true, ..Setup::new(steady(100 * MILLIS, 100 * MILLIS, None)) };
    let mut world = World::new(&setup, vec![Flow::new(UP, 4, 4000 * CELL)]);
    world.run_until(2 * UP);
    world.nodes[0].shaper.borrow_mut().engine.drain();
    let late = 1 + world.add_client(0, Name::DEFAULT);
    succeed(&mut world);
    assert!(world.now > 400 * SECONDS && world.trace.iter().all(|seen| seen.to != world.nodes[late].address));
}

#[test]
fn a_repeated_hello_takes_no_other_s_answer() {
    let (_, hello) = with_hello(&setup(1));
    let (mut world, from) = (World::new(&setup(0), Vec::new()), SocketAddr::from(([203, 0, 113, 9], 9)));
    world.run_until(UP);
    world.add_client(0, Name::DEFAULT);
    while world.now < UP + 100 * MILLIS {
        (0..100).for_each(|_| world.deliver(Datagram { from, ..hello.clone() }));
        world.run_until(world.now + MILLIS);
    }
    assert!(world.nodes[1].guest.tunnel(world.dial(0)).is_some());
    assert_eq!(world.trace.iter().filter(|seen| seen.to == from).count(), 2);
}

#[test]
fn a_replayed_renewal_changes_nothing() {
    let mut world = World::new(&setup(1), vec![Flow::new(400 * SECONDS, 4, CELL)]);
    world.recording = Some(Vec::new());
    world.run_until(240 * SECONDS + 500 * MILLIS);
    let hellos: Vec<_> =
        world.recording.take().unwrap().into_iter().filter(|datagram| datagram.bytes[0] == HELLO).collect();
    world.trace.clear();
    // The server's offer for the last one is open until the client's next heartbeat.
    hellos[..2].iter().for_each(|hello| world.deliver(hello.clone()));
    world.run_until(300 * SECONDS);
    assert!(world.trace.iter().all(|seen| seen.len == NOTE_SIZE));
    succeed(&mut world);
    assert_eq!(world.nodes[0].guest.traffic().tunnels, 1);
}

#[test]
fn a_client_finds_out_that_its_server_has_restarted() {
    let mut world = World::new(&setup(1), vec![Flow::new(3 * UP, 4, CELL)]);
    world.run_until(2 * UP);
    world.nodes[0].restart_shaper();
    assert!(world.finish(5 * UP));
    assert_eq!(world.outcomes[0].result, Some(Ok(())));
}

#[test]
fn a_restarted_guest_learns_the_names_of_its_clients() {
    let mut world = World::new(&setup(2), Vec::new());
    world.run_until(UP);
    world.restart_server_guest();
    world.run_until(2 * UP);
    assert!(world.nodes[0].guest.clients().map(|(_, who)| Some(who)).eq(["client0", "client1"].map(holder)));
}
