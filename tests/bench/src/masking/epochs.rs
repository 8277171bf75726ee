//! Runs the engine in real time while its guest changes what it does, block by block.

use anyhow::{Result, ensure};
use fastrand::Rng;
use pacer_engine::Config;
use pacer_rig::compare::Block;

use super::device::Device;
use crate::feeder::{Activity, Feeder};
use crate::machine::entropy;
use crate::script::{EPOCH, Load, Replay, Script};
use crate::transmitter::TOLERANCE;

/// The paper's batch.
pub(super) const CELLS: u32 = 38;
/// Epochs measured in a block.
pub(super) const BLOCK: usize = 64;
/// Epochs before those, for the guest to wake and its lanes to fill or drain.
const SETTLING: usize = 8;
/// The script lasts this many rounds. Then a new server starts it again.
const ROUNDS: usize = 32;

/// A condition. Each round has one block of each.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Arm {
    Dummy,
    /// The same as `Dummy`.
    Control,
    Payload,
    Idle,
    Thrashing,
    /// A spin loop with no engine and no barrier.
    Empty,
}

impl Arm {
    const ALL: [Self; 6] =
        [Self::Dummy, Self::Control, Self::Payload, Self::Idle, Self::Thrashing, Self::Empty];
    /// All but `Empty`.
    pub(super) const SENDING: usize = Self::ALL.len() - 1;

    fn activity(self) -> Activity {
        match self {
            Self::Dummy | Self::Control | Self::Empty => Activity::Poll,
            Self::Payload => Activity::Feed,
            Self::Idle => Activity::Sleep,
            Self::Thrashing => Activity::Thrash,
        }
    }
}

/// Each exchange sends one cell in each epoch, so a lane drains in as many epochs as it holds cells.
pub(super) fn script() -> Result<Script> {
    let config = Config { cell_size: 1472, epoch: EPOCH, batch_limit: CELLS as usize, ..Config::default() };
    Script::record(Load { config, ..Load::new(2, CELLS) }, ROUNDS * Arm::SENDING * (SETTLING + BLOCK))
}

#[derive(Default)]
struct Record {
    first: Vec<Block>,
    last: Vec<Block>,
    misses: Vec<i32>,
    cells: u64,
    payloads: u64,
}

/// What each arm showed in each round.
#[derive(Default)]
pub(super) struct Trial([Record; Arm::ALL.len()]);

impl Trial {
    pub(super) fn run(
        script: &Script,
        device: &mut impl Device,
        masked: bool,
        rounds: usize,
        rng: &mut Rng,
    ) -> Result<Self> {
        let [trial] = Self::side_by_side(script, [device], masked, rounds, rng)?;
        Ok(trial)
    }

    /// A trial for each device. They take turns, a round each, so that all meet the machine in the same state.
    pub(super) fn side_by_side<const N: usize>(
        script: &Script,
        devices: [&mut impl Device; N],
        masked: bool,
        rounds: usize,
        rng: &mut Rng,
    ) -> Result<[Self; N]> {
        let (mut trials, mut order) = ([(); N].map(|()| Self::default()), Arm::ALL);
        for done in (0..N * rounds).step_by(ROUNDS) {
            let (mut replay, guest) = script.replay()?;
            let feeder = Feeder::start(guest);
            replay.warm_up();
            for round in done..(N * rounds).min(done + ROUNDS) {
                let (trial, device) = (&mut trials[round % N], &mut *devices[round % N]);
                rng.shuffle(&mut order);
                for arm in order {
                    feeder.set(arm.activity());
                    let record = &mut trial.0[arm as usize];
                    if arm != Arm::Empty {
                        record.send_block(&mut replay, &feeder, device, masked)?;
                    } else if masked {
                        record.spin_block(device);
                    }
                }
            }
            feeder.stop()?;
        }
        Ok(trials)
    }

    /// How long after its boundary each batch began to show.
    pub(super) fn first(&self, arm: Arm) -> &[Block] {
        &self.0[arm as usize].first
    }

    /// Likewise for its last datagram.
    pub(super) fn last(&self, arm: Arm) -> &[Block] {
        &self.0[arm as usize].last
    }

    pub(super) fn misses(&self, arm: Arm) -> &[i32] {
        &self.0[arm as usize].misses
    }

    /// Only for arms in which the guest watches its lanes.
    pub(super) fn payload_share(&self, arm: Arm) -> f64 {
        let record = &self.0[arm as usize];
        record.payloads as f64 / record.cells as f64
    }
}

impl Record {
    /// Every arm runs this same code on this same stack, so that only the guest differs.
    #[inline(never)]
    fn send_block<D: Device>(
        &mut self,
        replay: &mut Replay<'_>,
        feeder: &Feeder,
        device: &mut D,
        masked: bool,
    ) -> Result<()> {
        let (mut first, mut last, mut misses, mut before) = ([0; BLOCK], [0; BLOCK], 0, (0, 0));
        let mut boundary = device.next_boundary();
        for epoch in 0..SETTLING + BLOCK {
            if epoch == SETTLING {
                before = (replay.node.cells_sent(), feeder.seen_taken());
            }
            if !masked {
                boundary = device.next_boundary();
                device.spin_until(boundary);
            }
            ensure!(replay.receive(), "the script ran out");
            let (noise, started) = (entropy().into(), device.spin_until(0));
            replay.node.prepare();
            let intended = boundary + D::EPOCH;
            if masked {
                boundary = device.release(&replay.node.batches[0], started, intended, noise)?;
            } else {
                device.send(&replay.node.batches[0])?;
            }
            let seen = device.seen(&replay.node.batches[0])?;
            if let Some(index) = epoch.checked_sub(SETTLING) {
                [first[index], last[index]] = seen.map(|time| time.wrapping_sub(boundary).cast_signed());
                misses += i32::from(boundary > intended);
            }
        }
        self.cells += replay.node.cells_sent() - before.0;
        self.payloads += feeder.seen_taken() - before.1;
        self.first.push(first.into());
        self.last.push(last.into());
        self.misses.push(misses);
        Ok(())
    }

    /// Counts the boundaries that the machine itself would have made a barrier miss.
    fn spin_block<D: Device>(&mut self, device: &D) {
        let (mut boundary, mut misses) = (device.next_boundary(), 0);
        for epoch in 0..SETTLING + BLOCK {
            let late = device.spin_until(boundary) - boundary > TOLERANCE;
            misses += i32::from(late && epoch >= SETTLING);
            boundary = if late { device.next_boundary() } else { boundary + D::EPOCH };
        }
        self.misses.push(misses);
    }
}
