//! The most heap that one tenant can make the engine hold, whatever its guest and its peers do.
//!
//! Each part adds up its own structures at their limits. A structure that has no limit is a bug.

use pacer_plan::Planner;

use crate::TenantConfig;
use crate::allowance::allowance;
use crate::directory::Directory;
use crate::handshake::Handshakes;

/// The port's record of a lane or a mailbox, with an interval's snapshot of it, rounded up.
const PORT_RECORD: usize = 128;

impl TenantConfig {
    /// An upper bound on the bytes of heap that this tenant costs, beside its region. It is the same in every version.
    pub fn heap(&self) -> usize {
        // The allowance is the larger, as a test checks. The bound does not rest on that.
        let held = allowance(self).max(self.footprint());
        // For the allocator's headers, and for the old copy of a vector that is growing.
        held + held / 4
    }

    fn footprint(&self) -> usize {
        let port = PORT_RECORD * (self.geometry.lanes as usize + self.geometry.tunnels as usize);
        // The one in force, and either the guest's draft or the previous one, which a handshake's job may still hold.
        let directories = 2 * Directory::footprint(self);
        Planner::footprint(&self.planner_limits()) + Handshakes::footprint(self) + directories + port
    }
}

#[cfg(test)]
mod tests {
    use pacer_abi::Geometry;

    use super::*;

    /// Every small count, and those on both sides of each doubling.
    fn counts(most: u32) -> impl Iterator<Item = u32> {
        let steps = (7..=20).flat_map(|bits| [80, 79, 64, 63, 0].map(|less| (1 << bits) - less));
        (1..=32).chain(steps.flat_map(|count| [count, count + 1])).filter(move |&count| count <= most)
    }

    /// If this fails, make room: the allowance cannot change.
    #[test]
    fn every_tenant_fits_in_its_allowance() {
        for (tunnels, lanes) in counts(1 << 20).flat_map(|a| counts(1 << 20).map(move |b| (a, b))) {
            for (depth, outward) in (2..=16).flat_map(|bits| [(1 << bits, false), (1 << bits, true)]) {
                for max_classes in [1, 4, 9, 2049, 4096] {
                    let geometry = Geometry { tunnels, lanes, depth, ..Geometry::hosted(1184) };
                    let tenant = TenantConfig { outward, max_classes, ..TenantConfig::new(geometry) };
                    let (needed, allowed) = (tenant.footprint(), allowance(&tenant));
                    assert!(needed <= allowed, "{tenant:?} needs {needed} bytes of {allowed}");
                }
            }
        }
    }
}
