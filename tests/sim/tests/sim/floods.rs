//! Floods of packets that nobody has authenticated, at a shaper whose key agreement is slow.

use std::net::SocketAddr;

use fastrand::Rng;
use pacer_abi::{Geometry, MILLIS, Name, Nanos};
use pacer_engine::TenantConfig;
use pacer_sim::{Datagram, Flow, Setup, Sighting, World};

use crate::{CELL, UP, exchange, timetable};

/// Floods each of `victims` tenants with `rate` forgeries an epoch, while a client of the tenant after them
/// connects and downloads. Returns that tenant's packets.
fn bystander(victims: usize, rate: usize) -> Vec<Sighting> {
    let mut setup = Setup::new(exchange(timetable()));
    setup.geometry = Geometry { lanes: 8, depth: 128, cells: 256, event_words: 1 << 14, ..setup.geometry };
    (setup.limits.flows, setup.link.rtt, setup.config.epoch) = (8, 2 * MILLIS, MILLIS);
    let mut world = World::new(&setup, vec![Flow::new(UP / 2, 4, CELL)]);
    world.recording = Some(Vec::new());
    let config = TenantConfig::new(setup.geometry);
    let added: Vec<_> = (0..victims).map(|_| world.add_server(Some(0), config, &setup.classes)).collect();
    let (&bystander, others) = added.split_last().unwrap();
    world.run_until(UP);
    world.nodes[0].shaper.borrow_mut().jobs_per_epoch = Some(1);

    // What an eavesdropper has: a first message, which names a key that all these tenants hold, and a cell.
    let (recorded, first) = (world.recording.take().unwrap(), world.nodes[0].address);
    let [hello, cell] =
        [1, 3].map(|kind| recorded.iter().find(|d| d.to == first && d.bytes[0] == kind).unwrap());
    let mut rng = Rng::with_seed(1);
    let mut flood_until = |world: &mut World, end: Nanos| {
        while world.now < end {
            for &victim in [0].iter().chain(others) {
                for model in [hello, cell].into_iter().cycle().take(rate) {
                    let mut bytes = model.bytes.clone();
                    rng.fill(&mut bytes[32..48]);
                    let from = SocketAddr::from(([203, 0, 113, 9], rng.u16(..)));
                    world.deliver(Datagram { from, to: world.nodes[victim].address, bytes });
                }
            }
            world.run_until(world.now + MILLIS);
        }
    };
    flood_until(&mut world, UP + 100 * MILLIS);
    let client = world.add_client(bystander, Name::DEFAULT);
    world.script.push(Flow { client, ..Flow::new(UP + 450 * MILLIS, 4, 40 * CELL) });
    flood_until(&mut world, UP + 600 * MILLIS);

    assert_eq!(world.outcomes[1].result, Some(Ok(())), "{victims} victims");
    assert!(
        world.trace.iter().all(|seen| seen.to.ip().to_string() != "203.0.113.9"),
        "a forgery drew a reply"
    );
    let address = world.nodes[bystander].address;
    world.trace.into_iter().filter(|seen| seen.from == address).collect()
}

#[test]
fn a_flood_at_one_tenant_delays_another_s_handshake_by_its_share_and_changes_none_of_its_cells() {
    let [calm, flooded] = [0, 64].map(|rate| bystander(1, rate));
    let delay = flooded[0].time - calm[0].time;
    assert!((MILLIS..=32 * MILLIS).contains(&delay), "{delay}");
    let cells = |packets: &[Sighting]| -> Vec<_> {
        packets.iter().filter(|seen| seen.header[0] == 3).map(|seen| (seen.time, seen.len)).collect()
    };
    assert_eq!(cells(&calm).len(), 40);
    assert_eq!(cells(&calm), cells(&flooded));
}

#[test]
fn floods_at_more_tenants_than_there_are_jobs_keep_no_other_out() {
    let welcomed = bystander(70, 1)[0].time;
    assert!(welcomed < UP + 350 * MILLIS, "{welcomed}");
}

#[test]
fn replayed_hellos_hold_no_tunnels_place() {
    let mut setup = Setup::new(exchange(timetable()));
    setup.geometry.tunnels = 2;
    let mut world = World::new(&Setup { clients: Vec::new(), ..setup.clone() }, Vec::new());
    let server = world.nodes[0].address;
    for seed in 0..4 {
        // Another run's client has the same key.
        let mut earlier = World::new(&Setup { seed: 100 + seed, ..setup.clone() }, Vec::new());
        earlier.recording = Some(Vec::new());
        earlier.run_until(UP);
        let hello = earlier.recording.unwrap().into_iter().find(|datagram| datagram.bytes[0] == 1).unwrap();
        world.run_until(world.now + 200 * MILLIS);
        world.deliver(Datagram { from: ([203, 0, 113, 9], 9).into(), to: server, bytes: hello.bytes });
    }
    world.run_until(UP);
    assert_eq!(
        world.trace.iter().filter(|seen| seen.header[0] == 2).count(),
        4,
        "each replay draws a welcome"
    );
    let client = world.add_client(0, Name::DEFAULT);
    world.script.push(Flow { client, ..Flow::new(UP, 4, CELL) });
    world.run_until(2 * UP);
    assert_eq!(world.outcomes[0].result, Some(Ok(())));
}
