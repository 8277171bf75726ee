//! Entropy from the processor. Nothing is kept between calls, so a restored snapshot repeats nothing.

#![allow(unsafe_code, reason = "the instructions exist only on some processors")]

use std::arch::x86_64::{__cpuid, __cpuid_count, _rdseed64_step};
use std::mem::MaybeUninit;
use std::sync::LazyLock;

use pacer_cpu::random as rdrand;

// Hermit's target assumes the instruction, so `is_x86_feature_detected!` would say yes without looking.
static HAS_RDSEED: LazyLock<bool> =
    LazyLock::new(|| __cpuid(0).eax >= 7 && __cpuid_count(7, 0).ebx & (1 << 18) != 0);

/// Intel advises 10 for RDRAND. RDSEED may need many more when other cores drain it.
const TRIES: usize = 1024;

/// Refuses a processor with no generator, or with one that repeats itself.
pub(crate) fn check() -> Result<(), &'static str> {
    if rdrand().is_none() && !*HAS_RDSEED {
        return Err("no real entropy: the processor has neither RDSEED nor RDRAND. Give the VM a CPU model \
                    with one of them, such as `host` or `max`");
    }
    for source in [|| rdrand().or_else(rdseed), || rdseed().or_else(rdrand)] {
        let mut words = [(); 16].map(|()| source());
        words.sort_unstable();
        if words.contains(&None) || words.windows(2).any(|pair| pair[0] == pair[1]) {
            return Err("no real entropy: the processor's generator fails or repeats itself. Update the \
                        host's microcode");
        }
    }
    Ok(())
}

/// A word for a salt or a delay, from the quicker source.
pub(crate) fn word() -> u64 {
    rdrand().or_else(rdseed).expect("the processor's entropy has failed")
}

/// Bytes for a key, from the stronger source.
pub(crate) fn fill(bytes: &mut [u8]) {
    for chunk in bytes.chunks_mut(8) {
        chunk.copy_from_slice(&rdseed().unwrap_or_else(word).to_ne_bytes()[..chunk.len()]);
    }
}

fn rdseed() -> Option<u64> {
    // SAFETY: the instruction runs only if the processor has it.
    HAS_RDSEED.then(|| draw(|word| unsafe { _rdseed64_step(word) }))?
}

/// Faulty processors have reported success with all zeros and with all ones, so those count as failures.
fn draw(step: impl Fn(&mut u64) -> i32) -> Option<u64> {
    let mut word = 0;
    (0..TRIES).any(|_| step(&mut word) == 1 && word != 0 && word != u64::MAX).then_some(word)
}

/// Takes the place of Hermit's call, which falls back on a 31-bit generator and still reports success.
///
/// # Safety
///
/// `buffer` must be valid for writing `len` bytes.
#[unsafe(no_mangle)]
unsafe extern "C" fn sys_read_entropy(buffer: *mut MaybeUninit<u8>, len: usize, _flags: u32) -> isize {
    // The standard library calls this before `main`.
    if let Err(reason) = check() {
        crate::refuse(reason);
    }
    // SAFETY: the caller vouches for the range, which is initialised before a slice is made of it.
    fill(unsafe {
        buffer.write_bytes(0, len);
        std::slice::from_raw_parts_mut(buffer.cast(), len)
    });
    len.cast_signed()
}
