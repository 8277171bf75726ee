//! The real command between two network namespaces.
//!
//! The classes here have long delays, so that a busy machine is not mistaken for a late application.

mod bulk;
mod doctor;
mod indicators;
mod recovery;
mod shapes;
mod silence;

use anyhow::Result;

use super::Company::{self, Alone, Shared};
use super::Tally;
use crate::support::pacer::Pacer;
use crate::support::rig::Rig;
use crate::support::tools::{self, CONNTRACK, CURL, ETHTOOL, IP, NFT, NGINX, NSENTER, OPENSSL, TCPDUMP};

type Check = fn(&mut Rig) -> Result<()>;

/// The longest come first, so that the rest run while they do. A fast steady class keeps real-time threads busy, so
/// its checks run alone.
const CHECKS: &[(&str, Company, Check)] = &[
    ("HTTP: empty, slow and full responses have one shape", Shared, shapes::http),
    ("HTTPS: empty, slow and full responses have one shape", Shared, shapes::https),
    ("IPv6: empty, slow and full responses have one shape", Shared, shapes::ipv6),
    ("control: the comparison tells different schedules apart", Shared, shapes::control),
    ("indicators: a map and a header name nginx's classes", Shared, indicators::nginx),
    ("without offloads, the shape is the same", Shared, shapes::no_offload),
    ("without offloads, a transfer is intact", Alone, bulk::no_offload),
    ("1 GB each way is intact across key renewals", Alone, bulk::gigabyte),
    ("doctor: both ends notice a link too narrow for a cell", Shared, doctor::narrow_link),
    ("garbage draws no reply", Shared, silence::garbage),
    ("a wrong key draws no reply", Shared, silence::wrong_key),
    ("replayed cells draw no reply", Shared, silence::replayed_cells),
    ("a replayed handshake starts nothing", Shared, silence::replayed_handshake),
    ("an idle tunnel costs under 1 kB/s", Shared, silence::idle),
];

/// These have no deadlines, but their load would disturb the others'. They run side by side, afterwards.
const RECOVERIES: &[(&str, Company, Check)] = &[
    ("a transfer over a lossy path is intact", Shared, bulk::lossy_path),
    ("a NAT rebinding in mid-transfer loses nothing", Shared, recovery::nat_rebinding),
    ("service resumes after the server is killed", Shared, recovery::server_killed),
    ("service resumes after the client is killed", Shared, recovery::client_killed),
    ("steps of the wall clock disturb nothing", Shared, recovery::clock_steps),
];

/// A `[shaper]` table's lines for a check in which timing is not the point.
const GENTLE: &str = "realtime = false\nspin = false\n";

pub(super) fn require() -> Result<()> {
    tools::require(&[CONNTRACK, CURL, ETHTOOL, IP, NFT, NGINX, NSENTER, OPENSSL, TCPDUMP])?;
    recovery::libfaketime()?;
    tools::require_root("test net")
}

pub(super) fn run(pacer: &Pacer, tally: &mut Tally) {
    for (checks, shaper) in [(CHECKS, ""), (RECOVERIES, GENTLE)] {
        let checks = checks.iter().map(|&(name, company, check)| {
            let tuned = move |rig: &mut Rig| {
                rig.tune(shaper);
                check(rig)
            };
            (name.into(), company, move || Rig::with(pacer, tuned))
        });
        tally.check_all("net", pacer, checks);
    }
}

/// A default class that sends a cell every `spacing`, each way.
fn steady_class(spacing: &str) -> String {
    format!("[class.default]\nsteady = true\nspacing = \"{spacing}\"\nup_spacing = \"{spacing}\"\n")
}
