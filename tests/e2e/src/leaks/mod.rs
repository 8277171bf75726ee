//! The leaks that only real processes show, because in the simulator work takes no time and the kernel does not exist.
//!
//! Each check has a control: the same observation with no secret to see.

mod clients;
pub mod deadlines;
mod hellos;
mod host;
mod keys;
mod linking;
pub mod neighbour;
mod stalls;

use anyhow::Result;
use pacer_build::tools::{self, CURL, ETHTOOL, IP, NGINX, NSENTER, OPENSSL, TCPDUMP};
use pacer_rig::rig::Rig;
use pacer_rig::runner::{Group, Suite, Test};

pub(crate) use self::stalls::free_pages;

pub(crate) use self::host::off_the_shapers_core;

/// `cargo xtask test leaks`.
pub const SUITE: Suite = Suite {
    name: "leaks",
    about: "What a neighbour, a stall, a client's habits or a process's memory show (needs root)",
    require,
    groups,
};

type Check = (&'static str, fn(&mut Rig) -> Result<()>);

const UNTIMED: &[Check] = &[
    ("replayed hellos keep no client out", hellos::replayed),
    ("no field tells two clients' dials apart", linking::dials),
    ("no field follows a tunnel to a new address", linking::rebinding),
    ("a revoked key is nowhere in memory", keys::revoked),
    ("a client's leaks reach its server's ledger", clients::reported),
];

const TIMED: &[Check] = &[
    ("a tenant's region does not show its neighbours' traffic", neighbour::check),
    ("a tenant's descriptors cannot stall the shaper", stalls::descriptors),
    ("a pause across a request's arrival is counted", deadlines::paused),
    ("the default shaper misses few deadlines beyond its host's floor", deadlines::check_floor),
    ("a lease grid hides the server's time from a client that polls", clients::polling),
    ("an eager client's next request does not show the last answer's size", clients::eager),
];

fn require() -> Result<()> {
    tools::require(&[CURL, ETHTOOL, IP, NGINX, NSENTER, OPENSSL, TCPDUMP])?;
    pacer_rig::require_root()
}

fn groups() -> Vec<Group> {
    let test = |&(name, check): &Check| Test::with_pacer(name, move |pacer| Rig::with(pacer, check));
    vec![Group::parallel(UNTIMED.iter().map(test)), Group::serial(TIMED.iter().map(test))]
}
