//! Many tenants behind one shaper.

use fastrand::Rng;
use pacer_abi::{Class, Command, Geometry, GuestEnd, MICROS, MILLIS, Name, Nanos, Rejection, SECONDS};
use pacer_core::Notice;
use pacer_engine::TenantConfig;
use pacer_sim::{Flow, Setup, World};

use crate::{CELL, UP, cell_times, exchange, name, steady, succeed, timetable};

const HONEST: usize = 47;
const END: Nanos = UP + 300 * MILLIS;

fn setup() -> Setup {
    let mut setup = Setup::new(exchange(timetable()));
    setup.geometry = Geometry { lanes: 8, depth: 128, cells: 256, event_words: 1 << 14, ..setup.geometry };
    (setup.limits.flows, setup.link.rtt, setup.config.batch_limit) = (8, 2 * MILLIS, 16);
    setup
}

/// Adds a tenant to the first shaper, and a client of it. Returns the tenant's node.
fn add(world: &mut World, config: TenantConfig, classes: &[Class]) -> usize {
    let node = world.add_server(Some(0), config, classes);
    world.add_client(node, Name::DEFAULT);
    node
}

/// Fifty tenants, whose requests come so close together that the batches are full. One floods its command ring,
/// one scribbles on its region, and one asks for a cell every 100 ns. `seed` chooses every secret.
fn crowd(seed: u64, cores: usize) -> World {
    let (mut setup, mut rng) = (Setup { cores, ..setup() }, Rng::with_seed(seed));
    setup.config.batch_limit /= cores;
    let request = |n: usize| {
        let mut flow = Flow::new(UP + n as u64 * 100 * MICROS, rng.u64(4..4 * CELL), rng.u64(..=40 * CELL));
        (flow.client, flow.rounds[0].think) = (n % HONEST, rng.u64(..4 * MILLIS));
        flow
    };
    let mut world = World::new(&setup, (0..2 * HONEST).map(request).collect());
    world.nodes[0].shaper.borrow_mut().seed_races(seed);
    let config = TenantConfig::new(setup.geometry);
    for _ in 1..HONEST {
        add(&mut world, config, &setup.classes);
    }
    let busy = [steady(MILLIS, MILLIS, None)];
    let [flooder, scribbler] = [(); 2].map(|()| add(&mut world, config, &busy));
    add(&mut world, config, &[steady(100, SECONDS, None)]);

    world.run_until(UP - 50 * MILLIS);
    [flooder, scribbler].iter().for_each(|&node| world.nodes[node].paused_until = Nanos::MAX);
    let mut ring = GuestEnd::new(world.nodes[flooder].region.clone());
    ring.greet().unwrap();
    world.run_until(UP);
    ring.attachment().unwrap();
    let (mut commands, mut faults) = (0, 0);
    while world.now < END {
        while ring.send(&if rng.bool() { Command::Class(busy[0]) } else { Command::HangUp { dial: 0 } }) {
            commands += 1;
        }
        if rng.u8(..10) == 0 {
            world.nodes[scribbler].scribble(rng.u64(..), 2);
        }
        world.run_until(world.now + MILLIS);
        faults += usize::from(world.nodes[scribbler].fault().is_some());
    }
    assert!(commands > 5000 && faults > 0, "{commands} commands, {faults} faults");
    world
}

#[test]
fn three_bad_tenants_of_fifty_cost_the_rest_no_byte_and_no_secret_changes_any_packet() {
    assert_crowd_is_hidden(1);
}

#[test]
fn the_same_holds_on_four_cores() {
    assert_crowd_is_hidden(4);
}

fn assert_crowd_is_hidden(cores: usize) {
    let [first, second] = [1, 2].map(|seed| crowd(seed, cores));
    for world in [&first, &second] {
        assert!(world.outcomes.iter().all(|outcome| outcome.result == Some(Ok(()))), "{:?}", world.outcomes);
    }
    assert!(first.outcomes != second.outcomes);
    assert!(first.trace == second.trace);
    let counted = |world: &World| world.nodes.iter().map(|node| node.traffic()).collect::<Vec<_>>();
    assert_eq!(counted(&first), counted(&second));
}

#[test]
fn greedy_tenants_share_each_epoch_equally_however_many_tunnels_they_have() {
    let (setup, greedy) = (Setup { clients: Vec::new(), ..setup() }, [steady(100, SECONDS, None)]);
    let mut world = World::new(&setup, Vec::new());
    let config = TenantConfig::new(Geometry { depth: 1024, ..setup.geometry });
    let [one, many] = [(); 2].map(|()| add(&mut world, config, &greedy));
    for _ in 0..4 {
        world.add_client(many, Name::DEFAULT);
    }
    world.run_until(UP);
    let sent = [one, many]
        .map(|node| cell_times(&world, node).iter().filter(|&&at| at >= UP - 100 * MILLIS).count());
    assert!(sent.iter().all(|cells| (3150..=3250).contains(cells)), "{sent:?} of 6,400");
}

#[test]
fn a_rate_holds_in_every_window_and_slows_a_response_without_harming_it() {
    let setup = Setup { clients: Vec::new(), ..setup() };
    let mut world = World::new(&setup, vec![Flow::new(UP, 4, 40 * CELL); 3]);
    let config = TenantConfig { max_rate: Some(700), ..TenantConfig::new(setup.geometry) };
    let node = add(&mut world, config, &setup.classes);
    succeed(&mut world);
    let times = cell_times(&world, node);
    assert_eq!(times.len(), 120);
    assert!(times.windows(8).all(|run| run[7] - run[0] >= 10 * MILLIS - setup.config.epoch), "{times:?}");
    assert!(times[119] - times[0] < 200 * MILLIS, "{times:?}");
}

#[test]
fn classes_past_the_quota_are_rejected_aloud() {
    let setup = setup();
    let mut world = World::new(&setup, Vec::new());
    let classes = ["default", "b", "c"].map(|text| Class { name: name(text), ..setup.classes[0] });
    let node =
        add(&mut world, TenantConfig { max_classes: 2, ..TenantConfig::new(setup.geometry) }, &classes);
    world.run_until(UP);
    let rejected = Notice::Rejected(Rejection::TooManyClasses);
    assert_eq!(world.nodes[node].notices.iter().filter(|&&notice| notice == rejected).count(), 1);
}
