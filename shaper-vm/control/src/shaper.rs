//! One running shaper, of either kind.

use std::io;
use std::net::SocketAddr;
use std::process::ExitStatus;
use std::time::Duration;

use anyhow::anyhow;
use pacer_admin::Status;
use pacer_hosted::Attachment;

use crate::Failure;
use crate::config::{Accel, Tenant};
use crate::hosted::ShaperProcess;
use crate::vm::Machine;

/// A hosted shaper that takes this long to report its status has hung.
const TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) enum Shaper {
    Hosted(ShaperProcess),
    Vm(Box<Machine>),
}

impl Shaper {
    pub(crate) fn kind(&self) -> &'static str {
        match self {
            Self::Hosted(_) => "hosted",
            Self::Vm(machine) if machine.accel == Accel::Kvm => "kvm",
            Self::Vm(_) => "tcg",
        }
    }

    pub(crate) fn pid(&self) -> Option<u32> {
        match self {
            Self::Hosted(process) => process.pid(),
            Self::Vm(machine) => machine.pid(),
        }
    }

    /// The hosted shaper binds `address` and makes a region. The VM has region `number` already.
    pub(crate) async fn add(
        &mut self,
        number: usize,
        tenant: &Tenant,
        address: SocketAddr,
    ) -> Result<Option<Attachment>, Failure> {
        match self {
            Self::Hosted(process) => process.add(number, address, tenant.limits).await.map(Some),
            Self::Vm(machine) => machine.add(number, tenant).await.map(|()| None),
        }
    }

    pub(crate) async fn remove(&mut self, number: usize) -> Result<(), Failure> {
        match self {
            Self::Hosted(process) => process.remove(number).await,
            Self::Vm(machine) => machine.remove(number).await,
        }
    }

    pub(crate) async fn status(&mut self) -> Result<Status, Failure> {
        match self {
            Self::Hosted(process) => match process.status(TIMEOUT).await? {
                (pacer_hosted::Status { running: true, epochs, missed, margin, .. }, tenants) => {
                    Ok(Status { epochs, missed, margin, link: true, tenants })
                }
                _ => Err(anyhow!("one of the shaper's threads has ended").into()),
            },
            Self::Vm(machine) => machine.status().await,
        }
    }

    /// Stops it taking tunnels and exchanges, and returns how many tunnels have yet to finish.
    pub(crate) async fn drain(&mut self) -> Result<usize, Failure> {
        match self {
            Self::Hosted(process) => process.drain().await,
            Self::Vm(machine) => machine.drain().await,
        }
    }

    /// This is safe to cancel.
    pub(crate) async fn exited(&mut self) -> io::Result<ExitStatus> {
        match self {
            Self::Hosted(process) => process.exited().await,
            Self::Vm(machine) => machine.exited().await,
        }
    }

    /// Tells the peers if it can, and returns once the process is gone.
    pub(crate) async fn stop(self) -> io::Result<()> {
        match self {
            Self::Hosted(process) => process.stop().await,
            Self::Vm(machine) => machine.stop().await,
        }
    }
}
