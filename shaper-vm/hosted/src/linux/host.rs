//! What tells this host from every other, clones of its disk included.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::{fs, io};

/// A digest of the running kernel's random id and this thread's network namespace. Two shapers that have the same one cannot
/// have the same address at the same time, so the two together make a [site](pacer_engine::Engine::set_site).
pub fn host_id() -> io::Result<u64> {
    let mut hasher = DefaultHasher::new();
    (fs::read("/proc/sys/kernel/random/boot_id")?, fs::read_link("/proc/thread-self/ns/net")?)
        .hash(&mut hasher);
    Ok(hasher.finish())
}
