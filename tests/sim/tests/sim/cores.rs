//! A shaper with several transmitter cores.

use std::collections::BTreeMap;

use pacer_abi::{Leak, MICROS, MILLIS, Name, Nanos, SECONDS};
use pacer_engine::TenantConfig;
use pacer_sim::{Flow, Setup, Stall, Step, World};

use crate::{CELL, EPOCH, UP, cell_times, exchange, steady, succeed, timetable};

/// Clients that each want more than a core can send.
fn greedy(cores: usize, clients: usize) -> Setup {
    let mut setup =
        Setup { cores, clients: vec![Name::DEFAULT; clients], ..Setup::new(steady(100, SECONDS, None)) };
    (setup.link.rtt, setup.config.batch_limit) = (2 * MILLIS, 4);
    setup
}

/// The cells that a node sent to each peer in the last tenth of a second.
fn cells_by_peer(world: &World, node: usize) -> Vec<usize> {
    let (from, mut counts) = (world.nodes[node].address, BTreeMap::new());
    let cells = world.trace.iter().filter(|seen| seen.from == from && seen.header[0] == 3);
    for seen in cells.filter(|seen| seen.time > world.now - 100 * MILLIS) {
        *counts.entry(seen.to).or_insert(0) += 1;
    }
    counts.into_values().collect()
}

#[test]
fn one_tenant_gets_a_whole_batch_from_each_core() {
    for cores in 1..=4 {
        let mut world = World::new(&greedy(cores, 4), Vec::new());
        world.run_until(UP);
        let (cells, full): (usize, _) = (cells_by_peer(&world, 0).iter().sum(), 400 * 4 * cores);
        assert!((full * 99 / 100..=full).contains(&cells), "{cells} of {full} cells");
    }
}

#[test]
fn tenants_with_one_tunnel_each_take_different_cores() {
    let setup = greedy(3, 1);
    let mut world = World::new(&setup, Vec::new());
    for _ in 0..2 {
        let node = world.add_server(Some(0), TenantConfig::new(setup.geometry), &setup.classes);
        world.add_client(node, Name::DEFAULT);
    }
    world.run_until(UP);
    let shaper = world.nodes[0].shaper.borrow();
    assert!(shaper.sent().iter().all(|&packets| packets > 3000), "{:?}", shaper.sent());
}

#[test]
fn a_rate_holds_for_all_cores_together_and_starves_none() {
    // One cell in every second or fourth epoch is in step with any rotation of the cores.
    for rate in [1000, 2000, 16_000] {
        let setup = greedy(4, 0);
        let mut world = World::new(&setup, Vec::new());
        let config = TenantConfig { max_rate: Some(rate), ..TenantConfig::new(setup.geometry) };
        let node = world.add_server(Some(0), config, &setup.classes);
        (0..4).for_each(|_| _ = world.add_client(node, Name::DEFAULT));
        world.run_until(UP);
        let (cells, allowed) = (cells_by_peer(&world, node), rate as usize / 10);
        assert!(cells.iter().sum::<usize>().abs_diff(allowed) <= 4, "{cells:?} of {allowed}");
        assert!(
            cells.len() == 4 && cells.iter().all(|&cells| cells >= allowed / 5),
            "{cells:?} of {allowed}"
        );
    }
}

#[test]
fn every_byte_arrives_while_lanes_pass_between_cores_on_a_lossy_path() {
    let mut setup = Setup { cores: 3, clients: vec![Name::DEFAULT; 5], ..Setup::new(exchange(timetable())) };
    (setup.link.loss, setup.config.batch_limit, setup.config.renew_packets) = (5, 1, 50);
    let flow = |n: usize| Flow { client: n % 5, ..Flow::new(UP + n as Nanos * 7 * MILLIS, 100, 40 * CELL) };
    let mut world = World::new(&setup, (0..100).map(flow).collect());
    succeed(&mut world);
    let traffic = world.nodes[0].traffic();
    assert!(traffic.cells_lost > 100 && traffic.key_renewals > 20, "{traffic:?}");
}

#[test]
fn a_core_that_is_late_alone_waits_for_a_boundary_and_costs_more_than_a_lone_core_would() {
    let bits = [1, 2].map(|cores| {
        let setup =
            Setup { cores, clients: vec![Name::DEFAULT; 2], ..Setup::new(steady(EPOCH, EPOCH, None)) };
        let mut world = World::new(&setup, Vec::new());
        world.nodes[0].shaper.borrow_mut().stall(Stall {
            step: Step::Spin,
            after: UP,
            length: 1100 * MICROS,
        });
        world.run_until(UP + 50 * MILLIS);
        assert!(cell_times(&world, 0).iter().all(|time| time % EPOCH == 0));
        let entry = world.nodes[0].shaper.borrow().engine.ledger().entry(Leak::MissedDeadline);
        assert_eq!(entry.count, 1);
        entry.bits
    });
    assert!(bits[1] > bits[0], "{bits:?}");
}
