//! The heap that a tenant is charged for.
//!
//! A provider's `memory` settings are judged by it, and the quotas that they leave unset follow from it. If it rose, files
//! that are in use would be refused. If it fell, one tenant would grow, and could crowd another out of the VM. So it is part
//! of the format of those files, and does not follow the engine's structures. They have to [fit](crate::footprint) in it.
//!
//! The numbers are the bytes that those structures took in version 0.1.0.

use crate::TenantConfig;

/// So many items of a size, in a vector and in a tree.
fn vector(count: usize, size: usize) -> usize {
    count.next_power_of_two().max(4) * size
}

fn tree(count: usize, size: usize) -> usize {
    (count / 5 + 1) * (11 * size + 32)
}

/// The allowance, before the allocator's share.
pub(crate) fn allowance(tenant: &TenantConfig) -> usize {
    let [tunnels, lanes, depth] =
        [tenant.geometry.tunnels, tenant.geometry.lanes, tenant.geometry.depth].map(|count| count as usize);
    let (classes, unsettled, entries) = (tenant.max_classes.min(4096), depth * 3 / 4, tunnels + 64);
    let tunnel_lanes = if tenant.outward { lanes } else { lanes.min(2 * (lanes / 4).clamp(1, 256)) };
    let (window, attempts) = ((tunnel_lanes * unsettled).min(32_769), entries.min(320));

    let for_lanes = lanes * (16_704 + 64 * unsettled + 16 * (unsettled / 64) + vector(unsettled, 16))
        + vector(lanes, 296)
        + tree(lanes, 8)
        + vector(lanes.clamp(256, 4096), 24);
    let for_tunnels = tunnels * (22_936 + vector(tunnel_lanes, 4)) + vector(tunnels, 688);
    let for_notices = vector(window, 24) + vector((2 * window).max(8 * (tunnels + lanes)), 144);
    let for_handshakes = entries * 2544
        + vector(entries, 32)
        + tree(entries, 4)
        + vector(if tenant.outward { entries } else { 64 }, 280)
        + attempts * 376
        + tree(attempts, 144)
        + tree(attempts, 24)
        + 65_536;
    let for_directories = 2 * (vector(classes, 136) + tree(classes, 168) + tree(4096, 40));
    let for_dials = if tenant.outward { 4_562_624 + tunnels * 3584 + tree(tunnels, 24) } else { 0 };
    for_lanes + for_tunnels + for_notices + for_handshakes + for_directories + for_dials
}
