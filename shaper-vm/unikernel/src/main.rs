//! The shaping VM. The rest is a library so that it can compile while the kernel does.

/// Wipes what is freed, so that no library leaves a key behind.
#[global_allocator]
static ALLOCATOR: zeroizing_alloc::ZeroAlloc<std::alloc::System> =
    zeroizing_alloc::ZeroAlloc(std::alloc::System);

fn main() {
    pacer_shaper::run()
}
