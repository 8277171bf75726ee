//! The tenants that a supervisor keeps from one shaper to the next.

use std::net::SocketAddr;

use anyhow::{Context, Result};
use pacer_admin::TenantStatus;
use pacer_hosted::Attachment;
use tracing::{error, info};

use crate::Failure;
use crate::config::{Config, Tenant};
use crate::door::Door;
use crate::report::TenantReport;
use crate::run_dir::RunDir;
use crate::shaper::Shaper;
use crate::vm::Pool;

pub(crate) struct Tenants {
    present: Vec<Resident>,
    /// The VM's regions. The hosted shaper makes its own.
    pub(crate) pool: Option<Pool>,
}

struct Resident {
    config: Tenant,
    /// What the shaper calls it: for the VM, its region.
    number: usize,
    /// What its clients dial. A port that a shaper picked is kept for the next.
    address: SocketAddr,
    door: Door,
    state: State,
}

#[derive(PartialEq)]
enum State {
    Waiting,
    Served,
    Refused(String),
}

impl Tenants {
    pub(crate) fn new(config: &Config, run_dir: &RunDir) -> Result<Self> {
        let pool = config.vm.as_ref().map(|vm| Pool::new(vm, run_dir.path(), &config.tenants)).transpose()?;
        let mut tenants = Self { present: Vec::new(), pool };
        config.tenants.iter().try_for_each(|tenant| tenants.enrol(tenant, run_dir))?;
        Ok(tenants)
    }

    /// Hands the shaper each tenant that it lacks. One that it refuses is no reason to fail the rest.
    pub(crate) async fn admit(&mut self, shaper: &mut Shaper, config: &Config) -> Result<(), Failure> {
        for resident in self.present.iter_mut().filter(|resident| resident.state != State::Served) {
            let Resident { config: tenant, number, address, door, state } = resident;
            *state = match shaper.add(*number, tenant, *address, config.limits(tenant)).await {
                Ok(attachment) => {
                    if let Some(attachment) = attachment {
                        *address = attachment.address;
                        door.offer(Some(attachment));
                    }
                    info!("tenant {} is on UDP {address}", tenant.name);
                    State::Served
                }
                Err(Failure::Refused(reason)) => State::Refused(reason),
                Err(lost) => return Err(lost),
            };
        }
        Ok(())
    }

    /// What to say about each tenant that the shaper refused.
    pub(crate) fn refusals(&self) -> impl Iterator<Item = String> {
        self.present.iter().filter_map(|resident| match &resident.state {
            State::Refused(reason) => Some(format!("cannot serve tenant {}: {reason}", resident.config.name)),
            _ => None,
        })
    }

    /// Removes the tenants that are not `wanted`, and enrols those that are new or changed.
    pub(crate) async fn reconcile(
        &mut self,
        wanted: &[Tenant],
        run_dir: &RunDir,
        mut shaper: Option<&mut Shaper>,
    ) -> Result<(), Failure> {
        while let Some(index) = self.present.iter().position(|resident| !wanted.contains(&resident.config)) {
            if let (Some(shaper), State::Served) = (&mut shaper, &self.present[index].state) {
                shaper.remove(self.present[index].number).await?;
            }
            let Resident { config: Tenant { name, .. }, number, door, .. } = self.present.remove(index);
            door.close().await;
            // A tenant whose settings changed keeps its region.
            if let Some(pool) = self.pool.as_mut().filter(|_| wanted.iter().all(|other| other.name != name)) {
                pool.release(number)?;
            }
            info!("tenant {name} is removed");
        }
        for tenant in wanted {
            if self.present.iter().all(|resident| resident.config != *tenant)
                && let Err(error) = self.enrol(tenant, run_dir)
            {
                error!("{error:#}");
            }
        }
        Ok(())
    }

    /// The shaper is gone. The hosted one takes its regions with it; the VM's guests keep theirs.
    pub(crate) fn orphan(&mut self) {
        for resident in &mut self.present {
            resident.state = State::Waiting;
            if self.pool.is_none() {
                resident.door.offer(None);
            }
        }
    }

    pub(crate) fn report(&self, counted: &[TenantStatus]) -> Vec<TenantReport> {
        let report = |resident: &Resident| {
            let status = counted.iter().find(|status| status.region == resident.number);
            let TenantStatus { traffic, mut fault, .. } = status.cloned().unwrap_or_default();
            if let State::Refused(reason) = &resident.state {
                fault = Some(reason.clone());
            }
            TenantReport { name: resident.config.name.clone(), address: resident.address, traffic, fault }
        };
        self.present.iter().map(report).collect()
    }

    pub(crate) async fn close(self) {
        for resident in self.present {
            resident.door.close().await;
        }
    }

    fn enrol(&mut self, tenant: &Tenant, run_dir: &RunDir) -> Result<()> {
        let (name, address) = (&tenant.name, tenant.dialled());
        let failed = || format!("cannot add tenant {name}");
        let (number, attachment) = match &mut self.pool {
            Some(pool) => {
                let (number, region) = pool.assign(name).with_context(failed)?;
                (number, Some(Attachment { region, wake: None, doorbell: None, address }))
            }
            None => (self.present.iter().map(|other| other.number + 1).max().unwrap_or(0), None),
        };
        let door = Door::open(run_dir, name).with_context(failed)?;
        door.offer(attachment);
        self.present.push(Resident { config: tenant.clone(), number, address, door, state: State::Waiting });
        Ok(())
    }
}
