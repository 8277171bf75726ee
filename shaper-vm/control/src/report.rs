//! The provider's view of a shaper. All of it is public, but for whether a guest is cut off.

use std::fmt;
use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, bail};
use pacer_abi::{Nanos, Traffic};
use serde::{Deserialize, Serialize};

use crate::admin::{self, Reply, Request};
use crate::config::{Origin, Tenant};

/// Rises when a field changes its meaning or goes away.
pub(crate) const VERSION: u32 = 1;

/// A supervisor's state, and its shaper's counters since that last started.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    /// The version of this format.
    pub version: u32,
    /// `hosted`, `kvm` or `tcg`, or `None` while no shaper is running.
    pub kind: Option<String>,
    /// The shaper's process or QEMU's, or `None` while no shaper is running.
    pub pid: Option<u32>,
    /// Shapers that became ready after the first.
    pub restarts: u64,
    /// Whether it is letting its last exchanges finish.
    pub draining: bool,
    /// Epochs run, with or without packets to send.
    pub epochs: u64,
    /// Epochs whose batch was late.
    pub missed: u64,
    /// The margin now, in nanoseconds.
    pub margin: Nanos,
    /// Whether the NIC's link is up. The hosted shaper always says so.
    pub link: bool,
    /// The regions that new tenants could have, or `None` for the hosted shaper.
    pub spare_regions: Option<usize>,
    /// Each tenant.
    pub tenants: Vec<TenantReport>,
}

/// One tenant's part of a [`Report`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TenantReport {
    /// Its name.
    pub name: String,
    /// The UDP address that its clients dial.
    pub address: SocketAddr,
    /// Changes whenever `traffic` restarts from zero. `None` if it is not served.
    pub admission: Option<u64>,
    /// What an observer of the wire could have counted.
    #[serde(with = "pacer_admin::mirror::Traffic")]
    pub traffic: Traffic,
    /// Why its guest is cut off, or why the shaper does not serve it.
    pub fault: Option<String>,
    /// Its quotas and access.
    pub terms: Terms,
}

/// A tenant's quotas as they are in force, and who may use its socket.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Terms {
    /// Where it is defined.
    pub origin: Origin,
    /// The Unix user who may use its socket.
    pub user: Option<String>,
    /// The Unix group whose members may.
    pub group: Option<String>,
    /// Cells sent in a second.
    pub max_rate: Option<u32>,
    /// Tunnels at once.
    pub tunnels: u32,
    /// Exchanges at once.
    pub exchanges: u32,
    /// Classes.
    pub classes: usize,
    /// The most bytes that it can cost.
    pub memory: usize,
}

impl From<&Tenant> for Terms {
    fn from(Tenant { origin, user, group, limits, memory, .. }: &Tenant) -> Self {
        Self {
            origin: *origin,
            user: user.clone(),
            group: group.clone(),
            max_rate: limits.max_rate,
            tunnels: limits.geometry.tunnels,
            exchanges: limits.geometry.lanes,
            classes: limits.max_classes,
            memory: *memory,
        }
    }
}

impl Report {
    /// Asks the supervisor whose run directory this is.
    pub async fn fetch(run_dir: &Path) -> Result<Self> {
        match admin::ask(run_dir, &Request::Status).await? {
            Reply::Status(report) => Ok(*report),
            Reply::Done(_) => bail!("the supervisor sent no status"),
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.kind, self.pid) {
            (Some(kind), Some(pid)) => {
                writeln!(f, "Shaper: {kind}, pid {pid}, {} restarts", self.restarts)?;
                let (margin, link) =
                    (Duration::from_nanos(self.margin), if self.link { "up" } else { "down" });
                writeln!(
                    f,
                    "  {} batches, {} late, margin {margin:?}, link {link}",
                    self.epochs, self.missed
                )?;
            }
            _ => writeln!(f, "Shaper: starting, after {} restarts", self.restarts)?,
        }
        if self.draining {
            writeln!(f, "  draining")?;
        }
        if let Some(spare) = self.spare_regions {
            writeln!(f, "  {spare} spare regions")?;
        }
        for TenantReport { name, address, traffic, fault, .. } in &self.tenants {
            let Traffic { tunnels, exchanges, cells_sent, cells_received, cells_lost, .. } = traffic;
            writeln!(f, "Tenant {name}, on UDP {address}")?;
            writeln!(f, "  {tunnels} tunnels, {exchanges} exchanges")?;
            writeln!(f, "  {cells_sent} cells sent, {cells_received} received, {cells_lost} lost")?;
            if let Some(fault) = fault {
                writeln!(f, "  Fault: {fault}")?;
            }
        }
        Ok(())
    }
}
