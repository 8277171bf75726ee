//! When a server's many clients acknowledge its cells.

use std::collections::BTreeMap;

use pacer_abi::{MILLIS, Name, SECONDS};
use pacer_sim::{Setup, World};

use crate::{EPOCH, UP, steady};

#[test]
fn tunnels_that_start_in_step_spread_their_notes_over_the_epochs() {
    const CLIENTS: usize = 30;
    let mut setup = Setup::new(steady(EPOCH, 10 * SECONDS, None));
    (setup.clients, setup.geometry.tunnels, setup.link.rtt) = (Vec::new(), 32, 2 * MILLIS);
    let mut world = World::new(&setup, Vec::new());
    for client in 0..CLIENTS {
        // A note follows every fourth cell, so these all acknowledge in the same epoch at first.
        world.run_until(4 * EPOCH * client as u64);
        world.add_client(0, Name::DEFAULT);
    }
    world.run_until(UP + 200 * MILLIS);

    let (server, mut notes) = (world.nodes[0].address, BTreeMap::new());
    for seen in world.trace.iter().filter(|seen| seen.to == server && seen.header[0] == 4 && seen.time > UP) {
        *notes.entry(seen.time).or_insert(0) += 1;
    }
    let mut counts: Vec<usize> = notes.into_values().collect();
    counts.sort_unstable();
    // By chance alone, a quarter come in each epoch, and in nine epochs of ten no more than 11 of 30.
    let (busy, all) = (counts[counts.len() * 9 / 10], counts.iter().sum::<usize>());
    assert!(busy <= 12, "{busy} of {CLIENTS} notes came in one epoch");
    let unshifted = CLIENTS * 800 / 4;
    assert!((unshifted..unshifted * 21 / 20).contains(&all), "{all} notes");
}
