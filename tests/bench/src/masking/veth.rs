//! Sockets against AF_XDP, at a receiver across one veth, with the same secrets and controls.

use std::io;

use anyhow::Result;
use fastrand::Rng;
use pacer_abi::{MICROS, Nanos};
use pacer_hosted::Options;
use pacer_rig::compare::heading;
use pacer_rig::netns::Link;

use super::device::{Device, Hosted};
use super::epochs::Trial;
use super::{misses, pause, payloads, times};
use crate::machine::Core;
use crate::script::Script;
use crate::transmitter::MARGIN;

pub(super) fn run(script: &Script, rounds: usize, pauses: usize, rng: &mut Rng) -> Result<()> {
    let link = Link::new()?;
    // Both then cross the link frame by frame, as they would a cable.
    link.disable_offloads()?;
    link.server.open(|| compare(&link, script, rounds, pauses, rng).map_err(io::Error::other))
}

fn compare(link: &Link, script: &Script, rounds: usize, pauses: usize, rng: &mut Rng) -> Result<()> {
    Core::Shaper.pin_thread()?;
    for (margin, manner) in [(MARGIN, "sleeps before its margin"), (Hosted::EPOCH, "stays awake")] {
        let [(_, mut sockets), (_, mut xdp)] = devices(link, margin)?;
        let [sockets, xdp] = Trial::side_by_side(script, [&mut sockets, &mut xdp], true, rounds, rng)?;
        heading(&format!(
            "Receive stamps across veth: epochs of {} us, and a shaper that {manner}",
            Hosted::EPOCH / MICROS
        ));
        times("sockets, first", &sockets, Trial::first, rng);
        times("AF_XDP, first", &xdp, Trial::first, rng);
        times("sockets, last", &sockets, Trial::last, rng);
        times("AF_XDP, last", &xdp, Trial::last, rng);
        payloads(&xdp);
        misses("with sockets", &sockets, rng);
        misses("with AF_XDP", &xdp, rng);
    }
    let [_, silence] = pause::SILENCES;
    heading(&format!(
        "Receive stamps across veth after {} us of silence, on a shared core",
        silence / MICROS
    ));
    pause::run(script, devices(link, MARGIN)?, silence, pauses, rng)
}

fn devices(link: &Link, margin: Nanos) -> Result<[(&'static str, Hosted); 2]> {
    let (sockets, mut xdp) = (Options::default(), Options::default());
    xdp.xdp = Some(Link::DEVICE.into());
    Ok([
        ("sockets", Hosted::across(link, &sockets, margin)?),
        ("AF_XDP", Hosted::across(link, &xdp, margin)?),
    ])
}
