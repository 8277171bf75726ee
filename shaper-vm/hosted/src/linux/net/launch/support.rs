//! Whether launch times are honoured at an address, and if not, what to do about it.

use std::collections::BTreeSet;
use std::fmt::{self, Display};
use std::io;
use std::net::IpAddr;
use std::time::Duration;

use nix::ifaddrs::{InterfaceAddress, getifaddrs};
use nix::net::if_::{InterfaceFlags, if_nametoindex};

use super::probe::{Outcome, probe};
use super::qdisc::{self, Discipline, Kind, PRIORITY, Qdisc, Unfit};

/// Proof that the interfaces of an address hold packets until their launch times.
#[derive(Clone, Debug)]
pub struct LaunchSupport {
    interfaces: Vec<String>,
    pub(super) discipline: Discipline,
}

/// Why launch time cannot be used.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LaunchError {
    /// What is wrong.
    pub problem: String,
    /// What to do about it.
    pub fix: String,
}

impl LaunchSupport {
    /// Examines the interface that has `address`. For a wildcard, that is each one that is up, except loopback. Where the
    /// queueing disciplines are right, it sends an empty datagram that stays on the link, and times it.
    pub fn check(address: IpAddr) -> Result<Self, LaunchError> {
        let cannot = |error| LaunchError::new(format!("cannot list the queues: {error}"), "allow AF_NETLINK");
        let (interfaces, qdiscs) = (interfaces(address).map_err(cannot)?, Qdisc::all().map_err(cannot)?);
        let mut disciplines = interfaces.iter().map(|(name, index)| {
            let own: Vec<&Qdisc> = qdiscs.iter().filter(|qdisc| qdisc.interface == *index).collect();
            let discipline = qdisc::discipline(&own).map_err(|unfit| explain(name, unfit))?;
            judge(name, discipline, probe(*index, discipline)).map(|()| (name, discipline))
        });
        let none =
            || LaunchError::new(format!("no interface that is up has {address}"), "bring one up first");
        let alike = disciplines.next().ok_or_else(none)?.and_then(|(first, discipline)| {
            disciplines.try_fold(discipline, |discipline, other| match other? {
                (_, other) if other == discipline => Ok(discipline),
                (name, other) => Err(LaunchError::new(
                    format!("{first} has {discipline}, and {name} has {other}"),
                    "make them alike",
                )),
            })
        });
        let discipline = alike.map_err(|mut error| {
            if interfaces.len() > 1 {
                error.fix += ", or listen at the address of one interface";
            }
            error
        })?;
        Ok(Self { interfaces: interfaces.into_iter().map(|(name, _)| name).collect(), discipline })
    }

    /// Whether the NIC keeps the time. Otherwise a timer of the kernel's does, and its jitter goes on the wire.
    pub fn is_offloaded(&self) -> bool {
        self.discipline.offload
    }
}

impl Display for LaunchSupport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {} held a probe until it was due", self.discipline, self.interfaces.join(" and "))
    }
}

impl LaunchError {
    fn new(problem: String, fix: impl Into<String>) -> Self {
        Self { problem, fix: fix.into() }
    }
}

impl Display for LaunchError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "cannot use launch time, since {}: {}, or remove `launch_time` from [shaper]",
            self.problem, self.fix
        )
    }
}

impl std::error::Error for LaunchError {}

/// The names and indices of the interfaces that a socket at `listen` answers through.
fn interfaces(listen: IpAddr) -> io::Result<Vec<(String, u32)>> {
    let listen = listen.to_canonical();
    let covers = |InterfaceAddress { address, flags, .. }: &InterfaceAddress| {
        let v4 = address.as_ref()?.as_sockaddr_in().map(|address| IpAddr::from(address.ip()));
        let ip = v4.or(address.as_ref()?.as_sockaddr_in6().map(|address| address.ip().into()))?;
        let is_loopback = flags.contains(InterfaceFlags::IFF_LOOPBACK);
        let by_wildcard = listen.is_unspecified() && (listen.is_ipv6() || ip.is_ipv4()) && !is_loopback;
        let by_address = ip == listen || listen.is_loopback() && is_loopback;
        Some(flags.contains(InterfaceFlags::IFF_UP) && (by_wildcard || by_address))
    };
    let covered = getifaddrs()?.filter(|interface| covers(interface) == Some(true));
    // An IPv4 alias is listed as DEVICE:LABEL.
    let names: BTreeSet<_> = covered
        .filter_map(|interface| interface.interface_name.split(':').next().map(str::to_owned))
        .collect();
    names.into_iter().map(|name| Ok((name.clone(), if_nametoindex(name.as_str())?))).collect()
}

fn explain(name: &str, unfit: Unfit) -> LaunchError {
    let own_class = format!("put etf under mqprio or prio, in a class that only priority {PRIORITY} maps to");
    match unfit {
        Unfit::Ignores(kind) => LaunchError::new(
            format!(
                "{name} queues with {}, which ignores launch times",
                kind.as_deref().unwrap_or("a default")
            ),
            format!("with `tc qdisc`, {own_class}"),
        ),
        Unfit::DeadlineMode => {
            LaunchError::new(format!("etf on {name} sends each packet at once"), "remove its `deadline_mode`")
        }
        Unfit::DropsOthers => {
            LaunchError::new(format!("etf on {name} gets ARP or other traffic too, and drops it"), own_class)
        }
        Unfit::Mixed(one, other) => LaunchError::new(
            format!("one queue of {name} has {one}, and another has {other}"),
            format!("make all the queues of priority {PRIORITY} alike"),
        ),
    }
}

fn judge(name: &str, discipline: Discipline, outcome: io::Result<Outcome>) -> Result<(), LaunchError> {
    let (problem, fix) = match outcome {
        Ok(Outcome::Held) => return Ok(()),
        Ok(Outcome::Early(by)) => (
            format!("a probe left {name} {:?} early, despite {discipline}", Duration::from_nanos(by)),
            "remove the filter or the program that takes packets past it",
        ),
        Ok(Outcome::Dropped) => (
            format!("{discipline} on {name} dropped the probes"),
            "raise its `delta` above the latency of the kernel's timer",
        ),
        Ok(Outcome::Unknown) => (
            format!("nothing shows when the probes left {name}"),
            "see that it has a link, and that `ethtool -T` lists software-transmit",
        ),
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied && discipline.kind == Kind::Etf => (
            format!("this process may not send through etf on {name}"),
            "give it CAP_NET_ADMIN, and let it send UDP to 224.0.0.254",
        ),
        Err(error) => (format!("a probe cannot leave {name} ({error})"), "let it send UDP to 224.0.0.254"),
    };
    Err(LaunchError::new(problem, fix))
}
