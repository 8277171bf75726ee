//! The first batch after a silence, in which a guest has had the shaper's own core.

use std::net::{Ipv4Addr, UdpSocket};

use anyhow::{Result, ensure};
use fastrand::Rng;
use pacer_abi::{MILLIS, Nanos};
use pacer_hosted::Rehearsal;

use super::device::{Device, Hosted};
use crate::feeder::thrash;
use crate::machine::entropy;
use crate::script::Script;
use crate::transmitter::MARGIN;
use pacer_rig::compare::Block;

/// The caches stay warm through the first, unless the guest evicts them. They go cold during the second.
pub(super) const SILENCES: [Nanos; 2] = [MILLIS, 6 * MILLIS];
/// The script lasts for this many.
pub(super) const MAX_ROUNDS: usize = 2000;
/// The guest runs at most this long before the batch.
const GUEST_LEAD: Nanos = 2 * MILLIS;

/// What the guest does in the silence.
#[derive(Clone, Copy)]
enum Guest {
    Idle,
    /// The same as `Idle`.
    Control,
    /// It sends to itself over loopback, as a proxy does to its back end.
    Talking,
    Thrashing,
}

/// Each round has one batch for each guest.
pub(super) fn run(
    script: &Script,
    devices: [(&str, Hosted); 2],
    silence: Nanos,
    rounds: usize,
    rng: &mut Rng,
) -> Result<()> {
    let own = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?;
    own.connect(own.local_addr()?)?;
    let mut line = thrash(0);

    for (treatment, mut device) in devices {
        let (mut replay, _guest) = script.replay()?;
        replay.warm_up();
        let mut order = [Guest::Idle, Guest::Control, Guest::Talking, Guest::Thrashing];
        let mut times = order.map(|_| Vec::<Block>::new());
        for _ in 0..rounds {
            rng.shuffle(&mut order);
            for guest in order {
                ensure!(replay.receive(), "the script ran out");
                let boundary = device.next_boundary() + silence;
                sleep_until(boundary - GUEST_LEAD);
                match guest {
                    Guest::Idle | Guest::Control => {}
                    Guest::Talking => (0..20).try_for_each(|_| send_to_self(&own))?,
                    Guest::Thrashing => (0..16).for_each(|_| line = thrash(line)),
                }
                sleep_until(boundary - MARGIN - Rehearsal::HEAD_START);
                let (noise, started) = (entropy().into(), Rehearsal::now());
                replay.node.prepare();
                let left = device.release(&replay.node.batches[0], started, boundary, noise)?;
                let [first, _] = device.seen(&replay.node.batches[0])?;
                times[guest as usize].push(vec![first.wrapping_sub(left).cast_signed()]);
            }
        }
        for (secrets, other) in [
            ("idle / idle", Guest::Control),
            ("idle / talking", Guest::Talking),
            ("idle / thrashing", Guest::Thrashing),
        ] {
            super::row(treatment, secrets, &times[Guest::Idle as usize], &times[other as usize], rng);
        }
    }
    Ok(())
}

fn send_to_self(socket: &UdpSocket) -> Result<()> {
    let mut message = [0; 1000];
    ensure!(socket.send(&message)? == socket.recv(&mut message)?, "a datagram was cut short on loopback");
    Ok(())
}

fn sleep_until(deadline: Nanos) {
    Rehearsal::wait(deadline.saturating_sub(Rehearsal::now()), false);
}
