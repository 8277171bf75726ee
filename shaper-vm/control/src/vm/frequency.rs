//! The frequency of the cycle counter, which a VM shares with its host and cannot measure well itself.

use anyhow::Result;

#[cfg(target_arch = "x86_64")]
pub(super) async fn megahertz() -> Result<u64> {
    use std::time::{Duration, Instant};

    use anyhow::Context;
    use pacer_timing::{Clock, CycleClock};

    const SPAN: Duration = Duration::from_millis(50);
    const TRIES: usize = 16;

    // At a nominal 1 GHz, its nanoseconds are cycles.
    let counter = CycleClock::new(1_000_000_000).context("there is no cycle counter")?;
    // The quickest of several readings is the one that nothing interrupted.
    let read = || {
        let once = |_| {
            let (before, cycles) = (Instant::now(), counter.now());
            (before.elapsed(), before, cycles)
        };
        (1..TRIES).map(once).fold(once(0), Ord::min)
    };
    let (_, start, first) = read();
    tokio::time::sleep(SPAN).await;
    let (_, end, last) = read();
    let nanos = (end - start).as_nanos();
    Ok(u64::try_from((u128::from(last.saturating_sub(first)) * 1000 + nanos / 2) / nanos)?)
}

#[cfg(not(target_arch = "x86_64"))]
pub(super) async fn megahertz() -> Result<u64> {
    anyhow::bail!("the shaping VM needs an x86-64 host; remove [vm] to run the hosted shaper")
}
