//! IP traffic through a TUN device at each end.

mod ends;
mod guards;
mod programs;
mod traffic;

use anyhow::Result;
use pacer_build::tools::{self, BUSYBOX, DNSMASQ, ETHTOOL, IP, IPERF3, NFT, NSENTER, PING, SETPRIV, TCPDUMP};
use pacer_rig::pacer::NO_REALTIME;
use pacer_rig::rig::Rig;
use pacer_rig::runner::{Group, Suite, Test};

pub use self::traffic::bench;

/// `cargo xtask test tun`.
pub const SUITE: Suite =
    Suite { name: "tun", about: "IP traffic through TUN devices (needs root)", require, groups };

type Check = (&'static str, fn(&mut Rig) -> Result<()>);

/// These judge rates, so they run alone.
const TRAFFIC: &[Check] =
    &[("ping, DNS, UDP and TCP pass, and the wire is the same idle and busy", traffic::idle_and_busy)];

const GUARDS: &[Check] = &[
    ("nothing goes round the tunnel, whichever end is killed", guards::kill_switch),
    ("the TCP carrier goes round the default route that it carries", guards::tcp_carrier),
    ("a client can neither use another's address nor reach it", guards::two_clients),
    ("control: the wire of a leased class differs idle and busy", traffic::control),
    ("a refusal says what to change", guards::refusals),
    ("without privilege, a device that was made beforehand works", guards::unprivileged),
];

/// Fails unless this is root, with the tools.
pub fn require() -> Result<()> {
    tools::require(&[BUSYBOX, DNSMASQ, ETHTOOL, IP, IPERF3, NFT, NSENTER, PING, SETPRIV, TCPDUMP])?;
    pacer_rig::require_root()
}

fn groups() -> Vec<Group> {
    vec![Group::serial(tests(TRAFFIC, traffic::SHAPER)), Group::parallel(tests(GUARDS, NO_REALTIME))]
}

fn tests(checks: &[Check], shaper: &'static str) -> impl Iterator<Item = Test> {
    checks.iter().map(move |&(name, check)| {
        Test::with_pacer(name, move |pacer| {
            Rig::with(pacer, |rig| {
                rig.set_shaper_settings(shaper);
                check(rig)
            })
        })
    })
}
