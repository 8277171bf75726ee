//! The real command between two network namespaces.
//!
//! The classes here have long delays, so that a busy machine is not mistaken for a late application.

mod bulk;
mod indicators;
mod recovery;
mod shapes;
mod silence;

use anyhow::Result;

use super::Tally;
use crate::support::pacer::Pacer;
use crate::support::rig::Rig;
use crate::support::tools::{self, CONNTRACK, CURL, ETHTOOL, IP, NFT, NGINX, NSENTER, OPENSSL, TCPDUMP};

type Check = fn(&mut Rig) -> Result<()>;

const CHECKS: &[(&str, Check)] = &[
    ("HTTP: empty, slow and full responses have one shape", shapes::http),
    ("HTTPS: empty, slow and full responses have one shape", shapes::https),
    ("IPv6: empty, slow and full responses have one shape", shapes::ipv6),
    ("control: the comparison tells different schedules apart", shapes::control),
    ("indicators: a map and a header name nginx's classes", indicators::nginx),
    ("without offloads, the shape is the same", shapes::no_offload),
    ("without offloads, a transfer is intact", bulk::no_offload),
    ("1 GB each way is intact across key renewals", bulk::gigabyte),
    ("a transfer over a lossy path is intact", bulk::lossy_path),
    ("a NAT rebinding in mid-transfer loses nothing", recovery::nat_rebinding),
    ("service resumes after the server is killed", recovery::server_killed),
    ("service resumes after the client is killed", recovery::client_killed),
    ("steps of the wall clock disturb nothing", recovery::clock_steps),
    ("garbage draws no reply", silence::garbage),
    ("a wrong key draws no reply", silence::wrong_key),
    ("replayed cells draw no reply", silence::replayed_cells),
    ("a replayed handshake starts nothing", silence::replayed_handshake),
    ("an idle tunnel costs under 1 kB/s", silence::idle),
];

pub(super) fn require() -> Result<()> {
    tools::require(&[CONNTRACK, CURL, ETHTOOL, IP, NFT, NGINX, NSENTER, OPENSSL, TCPDUMP])?;
    recovery::libfaketime()?;
    tools::require_root("test net")
}

pub(super) fn run(pacer: &Pacer, tally: &mut Tally) {
    for (name, check) in CHECKS {
        tally.check(name, || Rig::with(pacer, check));
    }
}

/// A default class that sends a cell every `spacing`, each way.
fn steady_class(spacing: &str) -> String {
    format!("[class.default]\nsteady = true\nspacing = \"{spacing}\"\nup_spacing = \"{spacing}\"\n")
}
