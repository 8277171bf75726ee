//! This machine's cores, clock and cipher.

use std::hint::black_box;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use pacer_timing::{Clock, CycleClock};
use ring::aead::{AES_128_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

#[derive(Clone, Copy)]
pub(crate) enum Core {
    Shaper,
    Guest,
}

impl Core {
    /// Pins the calling thread to this core.
    pub(crate) fn pin_thread(self) -> Result<()> {
        static ALLOWED: OnceLock<rustix::io::Result<CpuSet>> = OnceLock::new();
        let allowed = (*ALLOWED.get_or_init(|| sched_getaffinity(None)))?;
        let mut cores = (0..CpuSet::MAX_CPU).rev().filter(|&core| allowed.is_set(core));
        let mut own = CpuSet::new();
        own.set(cores.nth(self as usize).context("this benchmark needs two cores")?);
        Ok(sched_setaffinity(None, &own)?)
    }
}

/// The shaping VM's clock.
pub(crate) fn cycle_clock() -> Result<CycleClock> {
    const GIGAHERTZ: u64 = 1_000_000_000;
    let (cycles, start) = (CycleClock::new(GIGAHERTZ).context("a clock")?, Instant::now());
    std::thread::sleep(Duration::from_millis(200));
    let hertz = u128::from(cycles.now()) * u128::from(GIGAHERTZ) / start.elapsed().as_nanos();
    CycleClock::new(hertz.try_into()?).context("the cycle counter stands still")
}

/// Random bits from the kernel, as the hosted shaper draws them.
pub(crate) fn entropy() -> u64 {
    getrandom::u64().expect("the kernel has entropy")
}

/// Random bits from the processor where it has them, as the hosted shaper draws its salt.
pub(crate) fn salt() -> u64 {
    pacer_cpu::random().unwrap_or_else(entropy)
}

/// The nanoseconds that `ring` takes to seal the body of a cell that is already in the nearest cache.
pub(crate) fn bare_seal(cell_size: usize) -> f64 {
    const SEALS: u32 = 20_000;
    const HEADER: usize = 20;
    let key = LessSafeKey::new(UnboundKey::new(&AES_128_GCM, &[1; 16]).expect("a key of 16 bytes"));
    let mut body = vec![0; cell_size - HEADER - AES_128_GCM.tag_len()];
    let start = Instant::now();
    for count in 0..SEALS {
        let mut nonce = [0; 12];
        nonce[..4].copy_from_slice(&count.to_le_bytes());
        let nonce = Nonce::assume_unique_for_key(nonce);
        let _ =
            black_box(key.seal_in_place_separate_tag(nonce, Aad::from([0; HEADER]), black_box(&mut body)));
    }
    start.elapsed().as_secs_f64() * 1e9 / f64::from(SEALS)
}
