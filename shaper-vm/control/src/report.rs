//! The provider's view of a shaper, and the socket that serves it. None of it depends on a secret.

use std::fmt;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use pacer_abi::{Nanos, Traffic};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::{Notify, watch};
use tokio::time::timeout;

use crate::run_dir::{self, Socket};

/// No tenant's socket or region can have this name.
pub(crate) const SOCKET: &str = "supervisor.status";
/// Rises when a field changes its meaning or goes away.
pub(crate) const VERSION: u32 = 1;
/// How long a reader waits for new counters before it gets the last ones.
const FRESH_PATIENCE: Duration = Duration::from_secs(2);
const PATIENCE: Duration = Duration::from_secs(10);
const MAX_REPORT: u64 = 1 << 20;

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
    /// Epochs in which a batch left.
    pub epochs: u64,
    /// Batches that left at a later boundary than their own.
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
    /// What an observer of the wire could have counted.
    #[serde(with = "pacer_admin::mirror::Traffic")]
    pub traffic: Traffic,
    /// Why its guest is cut off, or why the shaper does not serve it.
    pub fault: Option<String>,
}

impl Report {
    /// Asks the supervisor whose run directory this is.
    pub async fn fetch(run_dir: &Path) -> Result<Self> {
        let path = run_dir.join(SOCKET);
        let stream = run_dir::connect(&path).await.with_context(|| {
            format!("cannot reach {}; is `pacer shaper run` running with this file?", path.display())
        })?;
        let mut text = Vec::new();
        timeout(PATIENCE, stream.take(MAX_REPORT).read_to_end(&mut text))
            .await
            .context("the supervisor does not answer; is it stopped?")??;
        let report: Self = serde_json::from_slice(&text).context("the answer is not a shaper's status")?;
        ensure!(report.version == VERSION, "the supervisor is another release of Pacer; use its `pacer`");
        Ok(report)
    }
}

/// Answers each connection with one report. `wanted` asks the supervisor for a new one.
pub(crate) async fn serve(socket: &Socket, mut reports: watch::Receiver<Report>, wanted: Arc<Notify>) -> ! {
    loop {
        let mut reader = socket.accept().await;
        if reports.borrow_and_update().pid.is_some() {
            wanted.notify_one();
            let _ = timeout(FRESH_PATIENCE, reports.changed()).await;
        }
        let text = serde_json::to_vec(&*reports.borrow()).unwrap_or_default();
        // A reader that has gone, or does not read, gets no report.
        let _ = timeout(FRESH_PATIENCE, reader.write_all(&text)).await;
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
        if let Some(spare) = self.spare_regions {
            writeln!(f, "  {spare} spare regions")?;
        }
        for TenantReport { name, address, traffic, fault } in &self.tenants {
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
