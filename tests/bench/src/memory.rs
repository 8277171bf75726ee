//! What the shaper holds for a tunnel that is up and carries nothing.

use std::alloc::System;

use anyhow::Result;
use pacer_abi::layout::Memo;
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};

use crate::script::{Load, Script};

#[global_allocator]
static HEAP: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

pub(crate) fn run() -> Result<()> {
    println!("Shaper memory for each idle tunnel, with the tenant's fixed costs shared among them");
    println!("{:<10}{:<14}mailbox, bytes", "tunnels", "heap, bytes");
    for tunnels in [1000, 1025, 4000] {
        let script = Script::record(Load::new(tunnels, 0), 0)?;
        let (mut replay, _guest) = script.replay()?;
        replay.warm_up();
        let counted = Region::new(HEAP);
        drop(replay.node.engine);
        let heap = counted.change().bytes_deallocated / tunnels as usize;
        println!("{tunnels:<10}{heap:<14}{}", size_of::<Memo>());
    }
    Ok(())
}
