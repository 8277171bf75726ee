//! Handshakes, replays, moves, restarts and ends.

use std::net::SocketAddr;

use pacer_abi::{DialError, Ending, Fault, Key, MILLIS, SECONDS, Trouble};
use pacer_core::{Error, Notice, Reason};
use pacer_engine::{HANDSHAKE_SIZE, NOTE_SIZE, payload_size};
use pacer_sim::{Datagram, Flow, Setup, World};

use crate::{CELL, UP, cell_times, exchange, name, steady, succeed, timetable};

fn stranger() -> SocketAddr {
    "203.0.113.9:9".parse().unwrap()
}

fn plain(script: Vec<Flow>) -> World {
    World::new(&Setup::new(exchange(timetable())), script)
}

/// Half a second into a download.
fn downloading() -> World {
    let mut world =
        World::new(&Setup::new(steady(MILLIS, 50 * MILLIS, None)), vec![Flow::new(UP, 4, 2000 * CELL)]);
    world.run_until(UP + 500 * MILLIS);
    assert!(world.outcomes[0].read > 0);
    world
}

/// Asserts that a new flow works, some seconds from now.
fn assert_resumes(world: &mut World) {
    world.script.push(Flow::new(world.now + 8 * SECONDS, 4, 1000));
    assert!(world.finish(world.now + 20 * SECONDS));
    assert_eq!(world.outcomes.last().unwrap().result, Some(Ok(())));
}

#[test]
fn an_idle_tunnel_sends_one_note_a_heartbeat() {
    let mut world = plain(Vec::new());
    world.run_until(UP);
    world.trace.clear();
    world.run_until(UP + 300 * SECONDS);
    assert_eq!(world.trace.len(), 2 * 300);
    assert!(world.trace.iter().all(|seen| seen.len == NOTE_SIZE));
    assert!(world.nodes.iter().all(|node| node.guest.traffic().key_renewals == 2), "keys also renew by age");
}

#[test]
fn a_wrong_key_gets_no_reply_and_the_client_reports_silence() {
    let mut world = plain(vec![Flow::new(0, 4, 4)]);
    world.nodes[0].guest.configure(&[exchange(timetable())], &[Key([8; 32])]).unwrap();
    assert!(world.finish(10 * SECONDS));
    assert_eq!(world.outcomes[0].result, Some(Err(Error::Unreachable(DialError::Silence))));
    assert!(world.trace.iter().all(|seen| seen.from != world.nodes[0].address));
}

#[test]
fn an_unknown_class_is_refused_by_name() {
    let setup = Setup { clients: vec![name("other")], ..Setup::new(exchange(timetable())) };
    let mut world = World::new(&setup, vec![Flow::new(0, 4, 4)]);
    assert!(world.finish(SECONDS));
    assert_eq!(world.outcomes[0].result, Some(Err(Error::Unreachable(DialError::UnknownClass))));
}

#[test]
fn replays_start_nothing_and_only_a_first_message_draws_a_reply() {
    let observe = |replay: bool| {
        let mut world = plain(vec![Flow::new(UP, 4, 1000)]);
        world.recording = Some(Vec::new());
        world.run_until(2 * UP);
        let mut recorded = world.recording.take().unwrap();
        recorded.retain(|_| replay);
        let hellos = recorded.iter().filter(|datagram| datagram.bytes[0] == 1).count();
        for datagram in recorded {
            if datagram.bytes[0] != 1 {
                world.deliver(datagram.clone());
            }
            world.deliver(Datagram { from: stranger(), ..datagram });
        }
        world.run_until(20 * UP);
        let (replies, rest): (Vec<_>, Vec<_>) =
            world.trace.iter().copied().partition(|seen| seen.to == stranger());
        assert!(replies.len() <= hellos && replies.iter().all(|seen| seen.len == HANDSHAKE_SIZE));
        assert_eq!(world.nodes[0].guest.traffic().tunnels, 1);
        (rest, replies.len())
    };
    let ((quiet, _), (replayed, replies)) = (observe(false), observe(true));
    assert_eq!(quiet, replayed);
    assert!(replies > 0);
}

#[test]
fn a_nat_rebinding_loses_nothing() {
    let mut world = downloading();
    world.nodes[1].address.set_port(50_000);
    succeed(&mut world);
    assert_eq!(world.nodes[0].guest.traffic().tunnels, 1);
}

#[test]
fn a_packet_raced_from_another_address_moves_nothing() {
    let mut world = downloading();
    world.recording = Some(Vec::new());
    let server = world.nodes[0].address;
    world.run_while(2 * UP, |world| world.recording.iter().flatten().all(|datagram| datagram.to != server));
    let fresh = world.recording.take().unwrap().into_iter().find(|datagram| datagram.to == server).unwrap();
    world.deliver(Datagram { from: stranger(), ..fresh });
    succeed(&mut world);
    let lens: Vec<_> = world.trace.iter().filter(|seen| seen.to == stranger()).map(|seen| seen.len).collect();
    assert_eq!(lens, [NOTE_SIZE], "one challenge, and no cell");
}

#[test]
fn after_a_shaper_restarts_flows_fail_and_service_resumes() {
    for (node, error) in [(0, Error::TunnelEnded(Ending::Silence)), (1, Error::Detached(Trouble::Restarted))]
    {
        let mut world = downloading();
        world.nodes[node].restart_shaper();
        assert_resumes(&mut world);
        assert_eq!(world.outcomes[0].result, Some(Err(error)));
    }
}

#[test]
fn after_a_guest_restarts_flows_fail_and_the_tunnel_lives_on() {
    let mut world = downloading();
    world.restart_server_guest();
    assert_resumes(&mut world);
    assert_eq!(world.outcomes[0].result, Some(Err(Error::Reset(Reason::Unknown))));
    assert_eq!(world.nodes[0].guest.traffic().tunnels, 1);
}

#[test]
fn a_guest_that_breaks_the_interface_is_cut_off_and_its_exchanges_run_on_dummies() {
    let mut world = plain(vec![Flow::new(2 * UP, 4, 1000)]);
    world.run_until(UP);
    world.nodes[0].scribble(1, 1);
    world.nodes[0].paused_until = 40 * SECONDS;
    assert!(world.finish(30 * SECONDS));
    assert_eq!(world.nodes[0].fault(), Some(Fault::Index));
    assert_eq!(cell_times(&world, 0).len(), 40);
    assert_eq!(world.outcomes[0].result, Some(Err(Error::Reset(Reason::Unanswered))));
    world.run_until(40 * SECONDS);
    assert_resumes(&mut world);
}

#[test]
fn a_revoked_key_ends_its_tunnel() {
    let mut world = downloading();
    world.nodes[0].guest.configure(&[exchange(timetable())], &[]).unwrap();
    assert!(world.finish(world.now + SECONDS));
    assert_eq!(world.outcomes[0].result, Some(Err(Error::TunnelEnded(Ending::PeerClosed))));
    let peer = world.nodes[1].address;
    assert!(world.nodes[0].notices.contains(&Notice::TunnelDown { peer, reason: Ending::Revoked }));
}

#[test]
fn jumbo_cells_work_and_a_path_too_narrow_for_them_is_named() {
    for (mtu, result) in [(9000, Ok(())), (1400, Err(Error::TunnelEnded(Ending::Stalled)))] {
        let mut setup = Setup::new(exchange(timetable()));
        (setup.config.cell_size, setup.link.mtu) = (8972, mtu);
        setup.geometry.payload = payload_size(8972).try_into().unwrap();
        let mut world = World::new(&setup, vec![Flow::new(UP, 4, 300_000)]);
        assert!(world.finish(30 * SECONDS));
        assert_eq!(world.outcomes[0].result, Some(result));
    }
}

#[test]
fn clients_beyond_the_limit_are_refused_and_the_rest_are_served() {
    let mut setup = Setup::new(exchange(timetable()));
    setup.clients = vec![setup.clients[0]; 9];
    // All nine are welcomed at once. The last to confirm hears nothing more, dials again, and is then told why.
    let flows = [0, 20 * SECONDS]
        .map(|start| (0..9).map(move |client| Flow { client, ..Flow::new(start, 4, 40 * CELL) }));
    let mut world = World::new(&setup, flows.into_iter().flatten().collect());
    assert!(world.finish(30 * SECONDS));
    let failures: Vec<_> = world.outcomes.iter().filter_map(|outcome| outcome.result?.err()).collect();
    assert_eq!(failures, [Error::TunnelEnded(Ending::Silence), Error::Unreachable(DialError::Full)]);
}

#[test]
fn one_first_message_replayed_from_many_addresses_keeps_nobody_out() {
    let mut world = plain(Vec::new());
    world.recording = Some(Vec::new());
    world.run_until(UP);
    let hello = world.recording.take().unwrap().swap_remove(0);
    world.nodes[1].restart_shaper();
    for port in 1..=50 {
        world.deliver(Datagram { from: SocketAddr::new(stranger().ip(), port), ..hello.clone() });
    }
    world.script.push(Flow::new(2 * UP, 4, 4));
    succeed(&mut world);
    assert_eq!(world.trace.iter().filter(|seen| seen.to.ip() == stranger().ip()).count(), 2);
}

#[test]
fn a_retired_tunnel_closes_only_after_its_flows() {
    let mut world = downloading();
    let dial = world.dial(0);
    world.nodes[1].guest.retire(dial);
    succeed(&mut world);
    world.run_until(world.now + 2 * SECONDS);
    let closed = Notice::TunnelDown { peer: world.nodes[1].address, reason: Ending::PeerClosed };
    assert_eq!(world.nodes[0].notices.last(), Some(&closed));
}

#[test]
fn a_repeated_hello_is_not_taken_for_a_long_round_trip() {
    let mut world = World::new(&Setup::new(exchange(timetable())), vec![Flow::new(3 * SECONDS, 100, 100)]);
    // The server is out of reach at first, and again for the request.
    for (until, loss) in [(1000, 100), (3000, 0), (3010, 100)] {
        world.link.loss = loss;
        world.run_until(until * MILLIS);
    }
    world.link.loss = 0;
    succeed(&mut world);
    assert!(world.outcomes[0].answered < Some(3500 * MILLIS), "{:?}", world.outcomes);
}
