//! The real command between two network namespaces.
//!
//! The classes here have long delays, so that a busy machine is not mistaken for a late application.

mod bulk;
mod doctor;
mod identity;
mod indicators;
mod kernel_limits;
mod recovery;
mod shapes;
mod silence;
mod xdp;

use anyhow::Result;
use pacer_build::tools::{self, CONNTRACK, CURL, ETHTOOL, IP, NFT, NGINX, NSENTER, OPENSSL, TC, TCPDUMP};
use pacer_rig::pacer::NO_REALTIME;
use pacer_rig::rig::Rig;
use pacer_rig::runner::{Group, Suite, Test};

/// `cargo xtask test net`.
pub const SUITE: Suite =
    Suite { name: "net", about: "Real processes in network namespaces (needs root)", require, groups };

type Check = fn(&mut Rig) -> Result<()>;

/// These run side by side. The longest come first, so that the rest run while they do.
const CHECKS: &[(&str, Check)] = &[
    ("HTTP: empty, slow and full responses have one shape", shapes::http),
    ("HTTPS: empty, slow and full responses have one shape", shapes::https),
    ("IPv6: empty, slow and full responses have one shape", shapes::ipv6),
    ("AF_XDP: empty, slow and full responses have one shape", shapes::xdp),
    ("control: the comparison tells different schedules apart", shapes::control),
    ("indicators: a map and a header name nginx's classes", indicators::nginx),
    ("without offloads, the shape is the same", shapes::no_offload),
    ("doctor: both ends notice a link too narrow for a cell", doctor::narrow_link),
    ("garbage draws no reply", silence::garbage),
    ("a wrong key draws no reply", silence::wrong_key),
    ("replayed cells draw no reply", silence::replayed_cells),
    ("a replayed handshake starts nothing", silence::replayed_handshake),
    ("an idle tunnel costs under 1 kB/s", silence::idle),
];

/// A fast steady class keeps real-time threads busy, so these run one at a time.
const BULK: &[(&str, Check)] = &[
    ("without offloads, a transfer is intact", bulk::no_offload),
    ("a shaper that never sleeps gives up its priority in turns", kernel_limits::real_time),
    ("1 GB each way is intact across key renewals", bulk::gigabyte),
];

/// These have no deadlines, but their load would disturb the others'. They run side by side, afterwards.
const RECOVERIES: &[(&str, Check)] = &[
    ("a transfer over a lossy path is intact", bulk::lossy_path),
    ("a NAT rebinding in mid-transfer loses nothing", recovery::nat_rebinding),
    ("service resumes after the server is killed", recovery::server_killed),
    ("service resumes after the client is killed", recovery::client_killed),
    ("drops in the queueing discipline are counted", kernel_limits::queueing_discipline),
    ("steps of the wall clock disturb nothing", recovery::clock_steps),
    ("identity: nginx logs the client's name, passed either way", identity::nginx),
    ("AF_XDP: nginx serves with no socket, across new routes and a kill", xdp::nginx),
    ("AF_XDP: every queue receives, and garbage does no harm", xdp::queues),
    ("AF_XDP: a provider's tenants share an interface and two cores", xdp::provider),
    ("AF_XDP: what cannot work is refused, with the fix", xdp::refusals),
    ("AF_XDP: generic XDP serves where the driver refuses", xdp::generic),
];

fn require() -> Result<()> {
    tools::require(&[CONNTRACK, CURL, ETHTOOL, IP, NFT, NGINX, NSENTER, OPENSSL, TC, TCPDUMP])?;
    recovery::libfaketime()?;
    identity::require()?;
    pacer_rig::require_root()
}

fn groups() -> Vec<Group> {
    vec![
        Group::parallel(tests(CHECKS, "")),
        Group::serial(tests(BULK, "")),
        Group::parallel(tests(RECOVERIES, NO_REALTIME)),
    ]
}

/// Each check on hosts of its own, with these lines in the `[shaper]` table of both ends.
fn tests(checks: &[(&str, Check)], shaper: &'static str) -> impl Iterator<Item = Test> {
    checks.iter().map(move |&(name, check)| {
        Test::with_pacer(name, move |pacer| {
            Rig::with(pacer, |rig| {
                rig.set_shaper_settings(shaper);
                check(rig)
            })
        })
    })
}

/// A default class that sends a cell every `spacing`, each way.
fn steady_class(spacing: &str) -> String {
    format!("[class.default]\nsteady = true\nspacing = \"{spacing}\"\nup_spacing = \"{spacing}\"\n")
}
