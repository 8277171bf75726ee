//! A flood at one tenant, through a driver and the link layer, with another tenant's frames spread through it.

use std::net::IpAddr;

use super::Fake;
use crate::link::frame::{self, MacPair};
use crate::{Gateways, Link, Nic};

const LIMIT: usize = 256;
const EPOCHS: usize = 20;
/// The bystander's frames in an epoch. Those of two epochs can wait together, and fit a third of the limit.
const QUIET: usize = 42;
const VICTIM: u8 = 0;
const BYSTANDER: u8 = 1;
const PEER_MAC: [u8; 6] = [2, 9, 9, 9, 9, 9];

/// A peer, the victim and the bystander.
const FAMILIES: [[&str; 3]; 2] = [["10.0.0.1", "10.0.0.2", "10.0.0.3"], ["fd00::1", "fd00::2", "fd00::3"]];

#[derive(Debug, Default, PartialEq)]
struct Outcome {
    /// Datagrams that reached each tenant.
    delivered: [usize; 2],
    /// Solicitations that were answered.
    answers: usize,
    shed: usize,
}

/// Runs epochs in which `arrivals(epoch)` frames of the flood arrive, at the victim's port and at its closed ones.
fn run<F: Fake>(family: [&str; 3], sheds: bool, arrivals: impl Fn(usize) -> usize) -> Outcome {
    let (mut nic, mut device) = F::start();
    let [peer, victim, bystander] = family.map(|ip| ip.parse::<IpAddr>().unwrap());
    let mut link = Link::new(nic.mac(), Gateways::default());
    link.add_address(bystander, 24, 7443, BYSTANDER).unwrap();
    link.add_address(victim, 24, 7443, VICTIM).unwrap();
    let macs = MacPair { from: PEER_MAC, to: nic.mac() };
    let datagram = |to, port| frame::datagram(macs, (peer, 9), (to, port), &[7; 100], |parts| parts.concat());
    let (flood, quiet) = ([datagram(victim, 7443), datagram(victim, 1)], datagram(bystander, 7443));
    let solicitation = frame::solicitation(PEER_MAC, peer, bystander).unwrap();

    let mut outcome = Outcome::default();
    for epoch in 0..EPOCHS {
        let (count, now) = (arrivals(epoch), epoch as u64 * 2_000_000);
        for part in 0..QUIET {
            for n in count * part / QUIET..count * (part + 1) / QUIET {
                device.deliver(&flood[n % 2]);
            }
            device.deliver(&quiet);
        }
        device.deliver(&solicitation);
        let mut deliver = |tenant: u8| outcome.delivered[usize::from(tenant)] += 1;
        if sheds {
            let mut read = 0;
            outcome.shed += link.receive_from(&mut nic, LIMIT, now, |tenant, _, _| {
                deliver(tenant);
                read += 1;
            });
            assert!(read <= LIMIT);
        } else {
            nic.receive(LIMIT, |bytes| link.receive(bytes, now).into_iter().for_each(|(to, ..)| deliver(to)));
        }
        link.stage_control(&mut nic, now + 1_000_000, 8);
        nic.release();
        outcome.answers += device.transmit().iter().filter(|sent| sent.starts_with(&PEER_MAC)).count();
    }
    outcome
}

/// `total` frames in an epoch, and in the last ones no flood, so that nothing is left in the ring.
fn steadily(total: usize) -> impl Fn(usize) -> usize {
    move |epoch| if epoch < EPOCHS - 5 { total - QUIET - 1 } else { 0 }
}

pub(crate) fn a_flood_of_three_quarters_of_the_ring_costs_others_nothing<F: Fake>() {
    for family in FAMILIES {
        // The last is the worst case: the most that is left waiting, and then the most that still fits.
        let uneven = |epoch| steadily([512, 767][epoch % 2])(epoch);
        let outcomes = [300, 500, 767].map(|total| run::<F>(family, true, steadily(total)));
        for Outcome { delivered, answers, shed } in
            outcomes.into_iter().chain([run::<F>(family, true, uneven)])
        {
            assert_eq!((delivered[usize::from(BYSTANDER)], answers), (QUIET * EPOCHS, EPOCHS));
            assert!(shed > 0 && delivered[usize::from(VICTIM)] >= QUIET * (EPOCHS - 5));
        }
    }
}

/// The control.
pub(crate) fn reading_in_order_loses_others_frames_to_the_same_flood<F: Fake>() {
    let Outcome { delivered, answers, .. } = run::<F>(FAMILIES[0], false, steadily(767));
    assert!(delivered[usize::from(BYSTANDER)] < QUIET * EPOCHS * 2 / 3 && answers < EPOCHS);
}

pub(crate) fn a_burst_of_half_the_ring_is_not_shed<F: Fake>() {
    let burst = 468;
    let outcome = run::<F>(FAMILIES[0], true, |epoch| if epoch == 0 { burst } else { 0 });
    assert_eq!(outcome, Outcome { delivered: [burst / 2, QUIET * EPOCHS], answers: EPOCHS, shed: 0 });
}
