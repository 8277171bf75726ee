//! Real processes beside the kernel's TCP, over paths that delay, drop and reorder each packet.
//!
//! `cargo xtask bench paths` runs every path. `cargo xtask test paths` runs a few, and the tests of names, addresses and
//! outages.

mod addresses;
mod outages;
mod sharing;
mod speed;
mod tcp;
mod traffic;

use std::{panic, thread};

use anyhow::Result;
use pacer_build::tools::{self, CURL, ETHTOOL, IP, NFT, NGINX, NSENTER, OPENSSL, TCPDUMP, UNSHARE};
use pacer_rig::netns::Link;
use pacer_rig::pacer::{NO_REALTIME, Pacer};
use pacer_rig::path::Path;
use pacer_rig::rig::Rig;
use pacer_rig::runner::{Group, Suite, Test};

use crate::parts::{self, Part};

/// `cargo xtask test paths`.
pub const SUITE: Suite = Suite {
    name: "paths",
    about: "Loss, reordering, slow links, outages, and addresses that change (needs root)",
    require,
    groups,
};

const PARTS: [Part; 5] = [
    ("fairness: Pacer and the kernel's TCP share a bottleneck", sharing::fairness),
    ("responses: loss and reordering cost little more than they cost BBR", speed::responses),
    ("steady: a steady class carries nearly what BBR does", speed::steady),
    ("bufferbloat: a lease keeps a deep queue short, and ends on time", sharing::bufferbloat),
    ("tcp audit: with UDP dropped a page loads, and the TCP capture passes the audit", tcp::audit),
];

/// Only for the benchmark.
const TCP_SPEED: Part = ("tcp speed: two layers of congestion control and repair", tcp::speed);

type Check = fn(&mut Rig) -> Result<()>;

/// This does nothing but wait.
const LONG_OUTAGE: (&str, Check) =
    ("outage: an idle connection outlasts a minute without a network", outages::a_minute);

/// These mostly wait. The longest come first.
const CHECKS: &[(&str, Check)] = &[
    ("outage: a client leaves a port whose mapping is stuck", outages::stuck_mapping),
    ("tcp: an open connection outlasts the loss of UDP, a reset of TCP, and the way back", tcp::changes),
    ("tcp: a client falls back when only its own UDP is dropped", tcp::one_way),
    ("outage: the first request after a server's restart is served", outages::restart),
    ("names: serve follows its back ends, at a period and on a reload", addresses::back_end_moves),
    ("names: connect follows its server", addresses::server_moves),
    (
        "names: connect --tun follows its server, round its own default route",
        addresses::server_moves_under_tun,
    ),
    ("names: both ends start before their names resolve", addresses::no_dns_at_first),
    (
        "families: dead IPv6 costs a quarter of a second, to the server and to a destination",
        addresses::dead_ipv6,
    ),
    ("listening: several addresses, both families, and a zone by name", addresses::listening),
];

/// Fails unless this is root, with the tools.
pub fn require() -> Result<()> {
    tools::require(&[CURL, ETHTOOL, IP, NFT, NGINX, NSENTER, OPENSSL, TCPDUMP, UNSHARE])?;
    pacer_rig::require_root()
}

fn groups() -> Vec<Group> {
    let check = |&(name, check): &(&str, Check)| {
        Test::with_pacer(name, move |pacer| {
            Rig::on(Link::over(Path::default())?, pacer, |rig| {
                rig.set_shaper_settings(NO_REALTIME);
                check(rig)
            })
        })
    };
    vec![
        Group::background([check(&LONG_OUTAGE)]),
        Group::parallel(CHECKS.iter().map(check).chain(PARTS.map(parts::test))),
    ]
}

/// Runs in full the parts whose names start with `only`.
pub fn bench(pacer: &Pacer, only: &str) -> Result<()> {
    parts::bench(&[&PARTS[..], &[TCP_SPEED]].concat(), pacer, only)
}

/// Runs `scenario` on new hosts. Their shapers do not spin, so that several scenarios can share two cores.
fn over<T>(path: Path, pacer: &Pacer, scenario: impl FnOnce(&mut Rig) -> Result<T>) -> Result<T> {
    Rig::on(Link::over(path)?, pacer, |rig| {
        rig.set_shaper_settings("spin = false");
        scenario(rig)
    })
}

/// Runs `work` on each case, so many at a time.
fn side_by_side<C: Sync, T: Send>(
    cases: &[C],
    at_a_time: usize,
    work: impl Fn(&C) -> Result<T> + Sync,
) -> impl Iterator<Item = Result<T>> {
    cases.chunks(at_a_time).flat_map(move |cases| {
        thread::scope(|scope| {
            let threads: Vec<_> = cases.iter().map(|case| scope.spawn(|| work(case))).collect();
            let results = threads
                .into_iter()
                .map(|thread| thread.join().unwrap_or_else(|cause| panic::resume_unwind(cause)));
            results.collect::<Vec<_>>()
        })
    })
}
