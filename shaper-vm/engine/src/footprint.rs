//! The most heap that one tenant can make the engine hold, whatever its guest and its peers do.
//!
//! Each part adds up its own structures at their limits. A structure that has no limit is a bug.

use pacer_plan::Planner;

use crate::TenantConfig;
use crate::directory::Directory;
use crate::handshake::Handshakes;

/// The port's record of a lane or a mailbox, with an interval's snapshot of it, rounded up.
const PORT_RECORD: usize = 128;

impl TenantConfig {
    /// An upper bound on the bytes of heap that this tenant costs, beside its region.
    pub fn heap(&self) -> usize {
        let port = PORT_RECORD * (self.geometry.lanes as usize + self.geometry.tunnels as usize);
        // The one in force, and either the guest's draft or the previous one, which a handshake's job may still hold.
        let directories = 2 * Directory::footprint(self);
        let held =
            Planner::footprint(&self.planner_limits()) + Handshakes::footprint(self) + directories + port;
        // For the allocator's headers, and for the old copy of a vector that is growing.
        held + held / 4
    }
}
