//! The memory and descriptors of a process, and whether they stay flat.

use std::fs;

use anyhow::{Context, Result, ensure};
use pacer_rig::stats::median;

/// The growth that is allowed on top of 10%: private KiB, shared KiB, and descriptors.
const ALLOWANCE: [u64; 3] = [1024, 1024, 4];

/// One reading.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct ResourceUsage {
    /// KiB of heap and stacks.
    pub(super) private: u64,
    /// KiB of regions.
    pub(super) shared: u64,
    descriptors: u64,
}

impl ResourceUsage {
    pub(super) fn of(pid: u32) -> Result<Self> {
        let status = fs::read_to_string(format!("/proc/{pid}/status"))
            .with_context(|| format!("process {pid} has ended, though nobody killed it"))?;
        let field = |name: &str| {
            let value = status.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next());
            value.and_then(|value| value.parse().ok()).with_context(|| format!("process {pid} has no {name}"))
        };
        let descriptors = fs::read_dir(format!("/proc/{pid}/fd"))?.count() as u64;
        Ok(Self { private: field("RssAnon:")?, shared: field("RssShmem:")?, descriptors })
    }
}

/// Compares the medians of the first and the last third of a process's readings, and describes them.
pub(super) fn check_flat(name: &str, readings: &[ResourceUsage]) -> Result<String> {
    ensure!(readings.len() >= 2, "the run was too short to judge the memory of {name}");
    let third = readings.len().div_ceil(3);
    let [early, late] = [&readings[..third], &readings[readings.len() - third..]].map(|part| {
        let middle = |field: fn(&ResourceUsage) -> u64| median(part.iter().map(field));
        [middle(|it| it.private), middle(|it| it.shared), middle(|it| it.descriptors)]
    });
    let text = format!(
        "{name}: {} then {} KiB private, {} then {} KiB shared, {} then {} descriptors",
        early[0], late[0], early[1], late[1], early[2], late[2]
    );
    ensure!((0..3).all(|n| late[n] <= early[n] + early[n] / 10 + ALLOWANCE[n]), "not flat: {text}");
    Ok(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slope_of_any_kind_fails_and_a_spike_does_not() {
        let flat = ResourceUsage { private: 10_000, shared: 10_000, descriptors: 20 };
        let judge = |at: &dyn Fn(u64) -> ResourceUsage| {
            check_flat("it", &(0..30).map(at).collect::<Vec<_>>()).is_ok()
        };
        assert!(judge(&|n| ResourceUsage { private: if n == 28 { 90_000 } else { 10_000 }, ..flat }));
        assert!(!judge(&|n| ResourceUsage { private: 10_000 + 200 * n, ..flat }));
        assert!(!judge(&|n| ResourceUsage { shared: 10_000 + 200 * n, ..flat }));
        assert!(!judge(&|n| ResourceUsage { descriptors: 20 + n, ..flat }));
    }
}
