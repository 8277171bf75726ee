//! What one client can take of a server, and what is left for another.

use pacer_abi::{DialError, Holder, Leak, Limit, MILLIS, Name, SECONDS};
use pacer_core::{Error, FlowId, Reason};
use pacer_sim::{Flow, Reading, Round, Setup, World};

use crate::{UP, exchange, steady, succeed, timetable};

fn two_clients(setup: Setup) -> Setup {
    Setup { keys: 2, clients: vec![Name::DEFAULT; 2], ..setup }
}

fn refused(world: &World, limit: Limit) -> (u64, u32) {
    let refusal = world.nodes[0].guest.refusals().get(limit);
    let Some(Holder::Key(key)) = refusal.holder else { return (refusal.count, u32::MAX) };
    (refusal.count, key)
}

/// A flow of the second client that stays open.
fn lingering() -> Flow {
    Flow { client: 1, server_close: Some((1000 * SECONDS, 0)), ..Flow::new(UP, 4, 9) }
}

#[test]
fn one_client_s_idle_flows_leave_room_for_another_s() {
    for (share, allowed) in [(None, 32), (Some(50), 50)] {
        let mut setup = two_clients(Setup::new(exchange(timetable())));
        (setup.limits.flows, setup.policy.flows) = (64, share);
        let mut world = World::new(&setup, [vec![Flow::new(10 * UP, 4, 9)], vec![lingering(); 64]].concat());
        world.run_until(15 * UP);
        assert_eq!(world.outcomes[0].result, Some(Ok(())));
        let reset =
            world.outcomes.iter().filter(|o| o.result == Some(Err(Error::Reset(Reason::Unknown)))).count();
        assert_eq!((reset, refused(&world, Limit::ClientFlows)), (64 - allowed, (64 - allowed as u64, 1)));
    }
}

#[test]
fn one_client_s_downloads_slow_down_and_leave_memory_for_another_s() {
    let mut setup = two_clients(Setup::new(steady(MILLIS, MILLIS, None)));
    setup.limits.memory = 16 << 20;
    let stalled = Flow { client: 1, reading: Some(Reading(1, 1000 * SECONDS)), ..Flow::new(UP, 4, 1 << 30) };
    let mut world = World::new(&setup, [vec![Flow::new(2 * UP, 4, 1 << 20)], vec![stalled; 70]].concat());
    world.run_until(5 * UP);
    assert_eq!(world.outcomes[0].result, Some(Ok(())));
    assert_eq!(world.nodes[0].guest.counters().failures, 0);
    assert!(world.nodes[0].guest.counters().memory <= 8 << 20);
}

#[test]
fn a_write_that_finds_no_memory_fails_its_flow_at_both_ends() {
    let mut setup = two_clients(Setup::new(steady(MILLIS, MILLIS, None)));
    setup.policy.memory = Some(1024);
    let mut world = World::new(&setup, Vec::new());
    world.stop_applications();
    let dial = world.dial(0);
    let flows = [(); 3].map(|()| world.nodes[1].guest.connect(dial, 0).unwrap());
    world.run_until(UP);
    let server = &mut world.nodes[0].guest;
    let written = [(); 3].map(|()| server.accept().map(|flow| server.write(flow, &[0; 512], UP)));
    assert_eq!(written, [Ok(512), Ok(512), Err(Error::OutOfMemory)].map(Some));
    world.run_until(3 * UP);
    assert_eq!(world.nodes[1].guest.failure(flows[2]), Some(Error::Reset(Reason::NoMemory)));
    assert_eq!(refused(&world, Limit::ClientMemory), (1, 0));
}

#[test]
fn a_client_with_its_share_of_tunnels_is_told_so_and_another_is_admitted() {
    let mut setup = two_clients(Setup::new(exchange(timetable())));
    (setup.limits.dials, setup.policy.tunnels) = (4, Some(2));
    let mut world = World::new(&setup, vec![Flow::new(6 * UP, 4, 9)]);
    world.run_until(UP);
    let (server, key) = (world.nodes[0].address, world.key(1));
    let dials = [(); 3].map(|()| world.nodes[2].guest.dial(server, key, Name::DEFAULT).unwrap());
    succeed(&mut world);
    let errors = dials.map(|dial| world.nodes[2].guest.dial_error(dial));
    assert_eq!(errors.iter().filter(|&&error| error == Some(DialError::Full)).count(), 2);
    assert!(matches!(refused(&world, Limit::ClientTunnels), (2.., 1)));
}

#[test]
fn idle_leased_tunnels_hold_no_lane_and_either_end_can_begin_a_lease() {
    let mut setup = Setup::new(steady(MILLIS, 5 * MILLIS, Some(100 * MILLIS)));
    (setup.geometry.lanes, setup.clients) = (2, vec![Name::DEFAULT; 8]);
    // The second round is a push, long after the lease has lapsed.
    let rounds = vec![
        Round { request: 4, response: 9000, ..Round::default() },
        Round { think: 3 * UP, response: 9000, ..Round::default() },
    ];
    let flow = |client| Flow { client, rounds: rounds.clone(), ..Flow::new(UP, 0, 0) };
    let mut world = World::new(&setup, (0..8).map(flow).collect());
    succeed(&mut world);
    assert!(world.nodes.iter().skip(1).all(|client| client.traffic().tunnels == 1));
    assert!(world.nodes[0].guest.ledger().entry(Leak::LeaseRenewal).count >= 8);
}

#[test]
fn when_hundreds_of_idle_flows_close_at_once_their_client_soon_knows() {
    for abort in [false, true] {
        let mut world = World::new(&Setup::new(exchange(timetable())), Vec::new());
        world.stop_applications();
        let dial = world.dial(0);
        let flows: Vec<FlowId> = (0..200).map(|_| world.nodes[1].guest.connect(dial, 0).unwrap()).collect();
        world.run_until(20 * UP);
        let (notes, server) = (world.nodes[0].traffic().notes_sent, &mut world.nodes[0].guest);
        while let Some(flow) = server.accept() {
            if abort {
                server.abort(flow);
            }
            server.close(flow);
        }
        world.run_until(25 * UP);
        let expected = if abort { Err(Error::Reset(Reason::Aborted)) } else { Ok(0) };
        assert!(flows.iter().all(|&flow| world.nodes[1].guest.read(flow, &mut [0]) == expected));
        assert_eq!(world.nodes[0].traffic().notes_sent - notes, 5, "only heartbeats carried them");

        flows.iter().for_each(|&flow| world.nodes[1].guest.close(flow));
        world.run_until(50 * UP);
        assert_eq!([0, 1].map(|node| world.nodes[node].guest.counters().open_flows), [0, 0]);
    }
}

#[test]
fn a_burst_of_steady_flows_reaches_the_application_at_the_pace() {
    let mut setup = Setup::new(steady(MILLIS, MILLIS, None));
    setup.policy.per_response = 10 * MILLIS;
    let mut world = World::new(&setup, vec![Flow::new(UP, 4, 9); 100]);
    world.run_until(UP + 200 * MILLIS);
    let accepted = world.nodes[0].guest.counters().bytes_read / 4;
    assert!((48..=52).contains(&accepted), "{accepted}");
    succeed(&mut world);
}
