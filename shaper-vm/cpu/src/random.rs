//! The processor's random numbers, which no snapshot restores.

#![allow(unsafe_code)]

/// A word from RDRAND, or `None` if the processor lacks it or it keeps failing.
#[cfg(target_arch = "x86_64")]
#[inline]
pub fn random() -> Option<u64> {
    use core::arch::x86_64::{__cpuid, _rdrand64_step};
    use core::sync::atomic::AtomicU32;
    use core::sync::atomic::Ordering::Relaxed;

    const RDRAND: u32 = 1 << 30;
    const TRIES: usize = 1024;
    // Asking traps to the hypervisor, so the answer is kept.
    static FEATURES: AtomicU32 = AtomicU32::new(0);
    if FEATURES.load(Relaxed) == 0 {
        FEATURES.store(__cpuid(1).ecx | 1, Relaxed);
    }
    let mut word = 0;
    // SAFETY: the closure runs only if the processor has the instruction.
    let mut draw = || unsafe { _rdrand64_step(&mut word) } == 1 && word != 0 && word != u64::MAX;
    // Some processors report success with all zeros or all ones.
    (FEATURES.load(Relaxed) & RDRAND != 0 && (0..TRIES).any(|_| draw())).then_some(word)
}

/// This processor has no such instruction.
#[cfg(not(target_arch = "x86_64"))]
pub fn random() -> Option<u64> {
    None
}
