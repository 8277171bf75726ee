//! Whether times show secrets: appendix B of the Pacer paper, and figure 4 of Braun, Jana and Boneh.

pub(crate) mod caches;
mod device;
mod epochs;
mod pause;
mod section;
mod stamps;
mod veth;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use pacer_abi::MICROS;
use pacer_rig::compare::{self, Block, heading, row, verdict};

use self::device::{Device, Hosted, Null};
use self::epochs::{Arm, BLOCK, CELLS, Trial};
use crate::machine::{Core, cycle_clock, entropy};
use crate::transmitter::MARGIN;

/// The control comes first.
const PAIRS: [(&str, Arm, Arm); 4] = [
    ("dummy / dummy", Arm::Dummy, Arm::Control),
    ("dummy / payload", Arm::Dummy, Arm::Payload),
    ("idle / thrashing", Arm::Idle, Arm::Thrashing),
    // Both keep the other core busy, so this tells the caches from the mere activity.
    ("dummy / thrashing", Arm::Dummy, Arm::Thrashing),
];

/// With fewer rounds, even a gross difference could not reach the tests' level.
const MIN_ROUNDS: usize = 20;

/// Takes the number of epochs, and perhaps the one part to run.
pub(crate) fn run(mut arguments: impl Iterator<Item = String>) -> Result<()> {
    let epochs: usize =
        arguments.next().and_then(|text| text.parse().ok()).context("give a number of epochs")?;
    let only = arguments.next();
    let wants = |part| only.as_deref().is_none_or(|only| only == part);
    ensure!(
        ["release", "loopback", "veth", "pause", "section", "caches"].into_iter().any(wants),
        "name a part: release, loopback, veth, pause, section, caches, neighbour or deadlines"
    );

    Core::Shaper.pin_thread()?;
    let (clock, script, rng) = (cycle_clock()?, epochs::script()?, &mut Rng::with_seed(entropy()));
    let rounds = |percent: usize| (epochs * percent / 100).div_ceil(Arm::SENDING * BLOCK).max(MIN_ROUNDS);
    if wants("release") {
        let mut null = Null::new(clock)?;
        let masked = Trial::run(&script, &mut null, true, rounds(68), rng)?;
        let unmasked = Trial::run(&script, &mut null, false, rounds(6), rng)?;
        heading(&format!("Release times: {CELLS} cells in each epoch of {} us", Null::EPOCH / MICROS));
        times("masked", &masked, Trial::first, rng);
        times("unmasked", &unmasked, Trial::first, rng);
        payloads(&masked);
        misses("at the release", &masked, rng);
    }
    if wants("loopback") {
        let mut loopback = Hosted::new(MARGIN)?;
        let masked = Trial::run(&script, &mut loopback, true, rounds(12), rng)?;
        let awake = Trial::run(&script, &mut Hosted::new(Hosted::EPOCH)?, true, rounds(12), rng)?;
        let unmasked = Trial::run(&script, &mut loopback, false, rounds(2), rng)?;
        heading(&format!("Kernel receive stamps on loopback: epochs of {} us", Hosted::EPOCH / MICROS));
        times("masked, first", &masked, Trial::first, rng);
        times("masked, last", &masked, Trial::last, rng);
        times("awake, first", &awake, Trial::first, rng);
        times("awake, last", &awake, Trial::last, rng);
        times("unmasked, first", &unmasked, Trial::first, rng);
        payloads(&masked);
        misses("on loopback", &masked, rng);
        misses("on loopback, awake", &awake, rng);
    }
    let pauses = (epochs / 1000).clamp(MIN_ROUNDS, pause::MAX_ROUNDS);
    if wants("veth") {
        match pacer_rig::require_root() {
            Err(error) if only.is_none() => println!("\nSockets and AF_XDP are not compared: {error}"),
            root => root.and_then(|()| veth::run(&script, rounds(12), pauses, rng))?,
        }
    }
    for silence in pause::SILENCES.into_iter().filter(|_| wants("pause")) {
        heading(&format!("The same stamps after {} us of silence, on a shared core", silence / MICROS));
        let devices = [("primed", Hosted::new(MARGIN)?), ("not primed", Hosted::unprimed(MARGIN)?)];
        pause::run(&script, devices, silence, pauses, rng)?;
    }
    if wants("section") {
        heading("A loop of 1 or 11 iterations, timed by its caller");
        section::run(&clock, epochs / 2, rng)?;
    }
    if wants("caches") {
        caches::run(epochs / 50, rng)?;
    }
    Ok(())
}

fn times(treatment: &str, trial: &Trial, blocks: fn(&Trial, Arm) -> &[Block], rng: &mut Rng) {
    for (secrets, a, b) in PAIRS {
        row(treatment, secrets, blocks(trial, a), blocks(trial, b), rng);
    }
}

/// Shows that the guest kept up, without which the two secrets would be one.
fn payloads(trial: &Trial) {
    let [payload, dummy] = [Arm::Payload, Arm::Dummy].map(|arm| 100.0 * trial.payload_share(arm));
    println!("Cells with a payload: {payload:.1}% in payload blocks, {dummy:.1}% in dummy blocks");
}

fn misses(place: &str, trial: &Trial, rng: &mut Rng) {
    println!("\nMissed deadlines in 10,000 epochs, {place}");
    for (secrets, a, b) in PAIRS.into_iter().chain([("empty loop / dummy", Arm::Empty, Arm::Dummy)]) {
        let (a, b) = (trial.misses(a), trial.misses(b));
        let [first, second] =
            [a, b].map(|counts| 1e4 * f64::from(counts.iter().sum::<i32>()) / (counts.len() * BLOCK) as f64);
        let p = compare::counts(a, b, rng);
        println!("{secrets:<20}{first:>7.1} /{second:>7.1}   p = {p:.4}{}", verdict(p <= compare::LEVEL));
    }
}
