//! The requests and the replies.

use std::net::{Ipv4Addr, Ipv6Addr};

use pacer_abi::{Nanos, Traffic};
use pacer_engine::{Config, TenantConfig};
use serde::{Deserialize, Serialize};

use crate::{Cidr, mirror};

/// The most regions that one shaper has. A [`Status`] for all of them fits in a line.
pub const MAX_REGIONS: usize = 128;

/// From the supervisor. Any request may be answered with [`Reply::Refused`] or [`Reply::Fatal`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Request {
    /// Asks for [`Reply::Ready`]. It changes nothing, and is repeated until the shaper has booted.
    Hello,
    /// Starts the engine. It comes once, before any tenant. The reply is [`Reply::Done`].
    Configure(Settings),
    /// Formats a vacant region and serves its guest. The reply is [`Reply::Done`].
    AddTenant(Tenant),
    /// Closes a tenant's tunnels. After [`Reply::Done`] the shaper no longer touches its region.
    RemoveTenant {
        /// The tenant's region.
        region: usize,
    },
    /// Asks for [`Reply::Status`].
    Status,
    /// Stops taking tunnels and exchanges, for good. The reply is [`Reply::Draining`], and it may be repeated.
    Drain,
}

/// From the shaper.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    /// The shaper has booted.
    Ready(Ready),
    /// The request was carried out.
    Done,
    /// The counters.
    Status(Status),
    /// How many tunnels have yet to finish.
    Draining(usize),
    /// The request changed nothing, for this reason.
    Refused(String),
    /// The shaper cannot run on this machine, for this reason, and is about to exit. It needs no request.
    Fatal(String),
}

/// What a shaper found when it booted.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ready {
    /// Its release, such as `0.1.0`.
    pub version: String,
    /// The number of its processors.
    pub cpus: usize,
    /// The kind of its NIC.
    pub nic: String,
    /// The NIC's Ethernet address.
    pub mac: [u8; 6],
    /// The size of each region in bytes, in PCI order. A region's number is its index here.
    pub regions: Vec<u64>,
    /// What weakens the shaper without stopping it.
    pub warnings: Vec<String>,
}

/// The settings that all tenants share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// The engine's own.
    #[serde(with = "mirror::Config")]
    pub engine: Config,
    /// How long before its boundary a batch is begun, at first.
    pub margin: Nanos,
    /// The most that missed deadlines may raise the margin to.
    pub max_margin: Nanos,
    /// The router for IPv4 peers on other networks.
    pub gateway: Option<Ipv4Addr>,
    /// The router for IPv6 peers on other networks.
    pub gateway6: Option<Ipv6Addr>,
}

/// One tenant of the shaper.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tenant {
    /// The number of its region, which also names it in later messages.
    pub region: usize,
    /// Its addresses: one of IPv4, one of IPv6, or one of each.
    pub addresses: Vec<Cidr>,
    /// Its UDP port.
    pub port: u16,
    /// Its region's layout, and what its guest may do.
    #[serde(with = "mirror::TenantConfig")]
    pub limits: TenantConfig,
}

/// A shaper's counters. None depends on what a guest sends through it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Status {
    /// Epochs run, with or without packets to send.
    pub epochs: u64,
    /// Epochs whose batch was late.
    pub missed: u64,
    /// The margin now.
    pub margin: Nanos,
    /// Whether the NIC's link is up.
    pub link: bool,
    /// Each tenant.
    pub tenants: Vec<TenantStatus>,
}

/// One tenant's counters.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TenantStatus {
    /// The number of its region.
    pub region: usize,
    /// What an observer of the wire could have counted.
    #[serde(with = "mirror::Traffic")]
    pub traffic: Traffic,
    /// Why its guest is cut off, if it is.
    pub fault: Option<String>,
}
