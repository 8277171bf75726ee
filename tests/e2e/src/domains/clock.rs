//! Whether a guest can tell that its host is busy.

use std::hint::black_box;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use pacer_abi::at;
use pacer_abi::layout::Header;
use pacer_build::tools::QEMU;
use pacer_hosted::{Attachment, Mapping, sealed_region};
use pacer_rig::domain::{Guest, Host, initrd, wrapper};
use pacer_rig::pacer::Pacer;
use pacer_rig::scratch::Scratch;

use crate::parts::Length;

const INTERVAL: Duration = Duration::from_millis(10);

/// The loop's time by the guest's clock; that by its region's, with the looks until that moved again; and the time of some sleeps.
type Readings = (Vec<u64>, Vec<(u64, u64)>, Vec<u64>);

pub(super) fn run(pacer: &Pacer, _: Length) -> Result<()> {
    Scratch::with(|scratch| {
        let script = "echo booted; domain-guest clock; echo c > /proc/sysrq-trigger";
        let root = initrd(scratch, script, &[&super::guest_program()?], &[], &[])?;
        // Two boots are alike to the instruction only with the same date and random numbers, which are inputs and no clock.
        let qemu = wrapper(scratch, &QEMU.command(), "-seed 1 -rtc base=2026-01-01")?;

        let in_domain = |is_thrashed| {
            let host = Host::start(pacer, scratch, Some(INTERVAL))?;
            let mut guest = host.domain(&root, &["--qemu", &qemu])?;
            let readings = read(&mut guest, is_thrashed)?;
            guest.fails_with("the guest has crashed")?;
            guest.fails_with("console.log may say why").and(Ok(readings))
        };
        let ordinary = |is_thrashed| {
            let host = Host::start(pacer, scratch, Some(INTERVAL))?;
            let socket = UnixStream::connect(&host.socket)?;
            let Attachment { region, .. } = Attachment::receive(&socket)?;
            let real = Mapping::new(&region)?;
            let words = real.len().next_power_of_two();
            let (device, is_done) = (sealed_region(words)?, AtomicBool::new(false));
            let seen = Mapping::new(&device)?;
            thread::scope(|scope| {
                scope.spawn(|| {
                    while !is_done.load(Relaxed) {
                        relay_header(&real, &seen);
                        thread::sleep(INTERVAL / 100);
                    }
                });
                let guest = host.ordinary(&root, &device, words * size_of::<u64>());
                let readings = guest.and_then(|mut guest| read(&mut guest, is_thrashed));
                is_done.store(true, Relaxed);
                readings
            })
        };
        let (domain, ordinary) = ([in_domain(false)?, in_domain(true)?], [ordinary(false)?, ordinary(true)?]);
        for (name, pair) in [("in a domain", &domain), ("ordinary", &ordinary)] {
            let own = pair.each_ref().map(|(times, ..)| times.iter().sum::<u64>());
            let region = pair.each_ref().map(|(_, moves, _)| moves.iter().map(|it| it.0).sum::<u64>());
            let looks = pair.each_ref().map(|(_, moves, _)| moves.iter().map(|it| it.1).sum::<u64>());
            println!(
                "   {name}, alone and beside the neighbour: {own:?} ns; by the region, {region:?} ns and {looks:?} looks"
            );
        }
        ensure!(domain[0] == domain[1], "the readings in a domain differ: {domain:?}");
        ensure!(ordinary[0].0 != ordinary[1].0 && ordinary[0].1 != ordinary[1].1, "the control's do not");
        Ok(())
    })
}

/// Passes the greeting to the shaper, and the words before it back. A hosted shaper's region has no size that a PCI device can have, so
/// the ordinary guest's is a copy that follows real time.
fn relay_header(real: &[AtomicU64], seen: &[AtomicU64]) {
    let (start, end) = (at!(Header, greeting), at!(Header, shaper));
    for (from, to) in [(&seen[start..end], &real[start..end]), (&real[..start], &seen[..start])] {
        let words: Vec<_> = from.iter().map(|word| word.load(Acquire)).collect();
        to.iter().zip(words).rev().for_each(|(word, value)| word.store(value, Release));
    }
}

/// The neighbour has four threads, which write all over more memory than any cache holds.
fn read(guest: &mut Guest, is_thrashed: bool) -> Result<Readings> {
    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        guest.wait_for_line("booted")?;
        for _ in 0..4 * usize::from(is_thrashed) {
            scope.spawn(|| {
                let mut memory = vec![0_u8; 64 << 20];
                while !is_done.load(Relaxed) {
                    black_box(&mut memory)
                        .iter_mut()
                        .step_by(64)
                        .for_each(|byte| *byte = byte.wrapping_add(1));
                }
            });
        }
        let line = guest.wait_for_line("readings:");
        is_done.store(true, Relaxed);
        Ok(serde_json::from_str(&line?)?)
    })
}
