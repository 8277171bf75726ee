//! Random bits for the epoch thread.

/// Never from a generator of our own, whose state a snapshot would restore.
pub(crate) fn entropy() -> u64 {
    pacer_cpu::random()
        .unwrap_or_else(|| getrandom::u64().expect("the kernel's generator worked at start-up"))
}
