//! The tenants that a supervisor keeps from one shaper to the next.

use std::io;
use std::net::SocketAddr;

use anyhow::Result;
use pacer_abi::Traffic;
use pacer_admin::TenantStatus;
use pacer_hosted::Attachment;
use tracing::info;

use crate::Failure;
use crate::access::Access;
use crate::attach_socket::AttachSocket;
use crate::config::{Config, Tenant};
use crate::report::TenantReport;
use crate::run_dir::RunDir;
use crate::shaper::Shaper;
use crate::vm::Pool;

pub(crate) struct Tenants {
    registered: Vec<Registered>,
    /// Those for which there is no socket or no region, and why.
    unregistered: Vec<(Tenant, String)>,
    /// How many times a shaper has admitted a tenant.
    admissions: u64,
    /// The VM's regions. The hosted shaper makes its own.
    pub(crate) pool: Option<Pool>,
}

struct Registered {
    config: Tenant,
    /// What the shaper calls it: for the VM, its region.
    number: usize,
    /// What its clients dial. A port that a shaper picked is kept for the next.
    address: SocketAddr,
    attach_socket: AttachSocket,
    access: Access,
    /// Whether its guest may have had its region from the VM's pool.
    has_region: bool,
    state: State,
}

enum State {
    Waiting,
    /// With the number of its admission.
    Served(u64),
    Refused(String),
}

impl State {
    fn admission(&self) -> Option<u64> {
        if let Self::Served(admission) = *self { Some(admission) } else { None }
    }
}

impl Tenants {
    pub(crate) fn new(config: &Config, run_dir: &RunDir) -> Result<Self> {
        let pool = config.vm.as_ref().map(|vm| Pool::new(vm, run_dir.path(), &config.tenants)).transpose()?;
        Ok(Self { registered: Vec::new(), unregistered: Vec::new(), admissions: 0, pool })
    }

    /// Hands the shaper each tenant that it lacks. One that it refuses is no reason to fail the rest.
    pub(crate) async fn admit(&mut self, shaper: &mut Shaper) -> Result<(), Failure> {
        for entry in self.registered.iter_mut().filter(|entry| entry.state.admission().is_none()) {
            let Registered { config: tenant, number, address, attach_socket, access, has_region, state } =
                entry;
            *state = match shaper.add(*number, tenant, *address).await {
                Ok(attachment) => {
                    if let Some(attachment) = attachment {
                        *address = attachment.address;
                        attach_socket.offer(Some(attachment));
                    } else if let Some(pool) = self.pool.as_mut().filter(|_| !*has_region) {
                        let region = pool.hand_over(*number, *access)?;
                        attach_socket.offer(Some(Attachment {
                            region,
                            wake: None,
                            doorbell: None,
                            address: *address,
                        }));
                        *has_region = true;
                    }
                    info!("tenant {} is on UDP {address}", tenant.name);
                    self.admissions += 1;
                    State::Served(self.admissions)
                }
                Err(Failure::Refused(reason)) => State::Refused(reason),
                Err(lost) => return Err(lost),
            };
        }
        Ok(())
    }

    /// The number of a tenant's admission, while it is served.
    pub(crate) fn admission(&self, name: &str) -> Option<u64> {
        self.registered.iter().find(|entry| entry.config.name == name)?.state.admission()
    }

    /// Each tenant that is not served, and what to say about it.
    pub(crate) fn refusals(&self) -> impl Iterator<Item = (&Tenant, String)> {
        let refused = self.registered.iter().filter_map(|entry| match &entry.state {
            State::Refused(reason) => Some((&entry.config, reason)),
            _ => None,
        });
        (refused.chain(self.unregistered.iter().map(|(tenant, reason)| (tenant, reason))))
            .map(|(tenant, reason)| (tenant, format!("cannot serve tenant {}: {reason}", tenant.name)))
    }

    /// Removes the tenants that are not `wanted`, and registers those that are new or changed.
    pub(crate) async fn reconcile(
        &mut self,
        wanted: &[Tenant],
        run_dir: &RunDir,
        mut shaper: Option<&mut Shaper>,
    ) -> Result<(), Failure> {
        while let Some(index) = self.registered.iter().position(|entry| !wanted.contains(&entry.config)) {
            if let (Some(shaper), State::Served(_)) = (&mut shaper, &self.registered[index].state) {
                shaper.remove(self.registered[index].number).await?;
            }
            let Registered { config: tenant, attach_socket, .. } = self.registered.remove(index);
            attach_socket.close().await;
            self.release_region(&tenant, wanted)?;
            info!("tenant {} is removed", tenant.name);
        }
        // One of these may still have the region of an earlier run.
        while let Some((tenant, _)) = self.unregistered.pop() {
            self.release_region(&tenant, wanted)?;
        }
        for tenant in wanted {
            if self.registered.iter().all(|entry| entry.config != *tenant)
                && let Err(error) = self.register(tenant, run_dir)
            {
                self.unregistered.push((tenant.clone(), format!("{error:#}")));
            }
        }
        Ok(())
    }

    /// Marks every tenant as waiting for the next shaper. The hosted shaper's regions end with it; the VM's guests keep theirs.
    pub(crate) fn shaper_lost(&mut self) {
        for entry in &mut self.registered {
            entry.state = State::Waiting;
            if self.pool.is_none() {
                entry.attach_socket.offer(None);
            }
        }
    }

    pub(crate) fn report(&self, counted: &[TenantStatus]) -> Vec<TenantReport> {
        let report = |entry: &Registered| {
            let status = counted.iter().find(|status| status.region == entry.number);
            let TenantStatus { traffic, mut fault, .. } = status.cloned().unwrap_or_default();
            if let State::Refused(reason) = &entry.state {
                fault = Some(reason.clone());
            }
            let (name, terms) = (entry.config.name.clone(), (&entry.config).into());
            let admission = entry.state.admission();
            TenantReport { name, address: entry.address, admission, traffic, fault, terms }
        };
        let unregistered = self.unregistered.iter().map(|(tenant, reason)| TenantReport {
            name: tenant.name.clone(),
            address: tenant.dialled(),
            admission: None,
            traffic: Traffic::default(),
            fault: Some(reason.clone()),
            terms: tenant.into(),
        });
        self.registered.iter().map(report).chain(unregistered).collect()
    }

    pub(crate) async fn close(self) {
        for entry in self.registered {
            entry.attach_socket.close().await;
        }
    }

    /// Releases a removed tenant's region. A changed tenant keeps it, unless its `user` or `group` changed.
    fn release_region(&mut self, old: &Tenant, wanted: &[Tenant]) -> io::Result<()> {
        let stays = |new: &Tenant| (&new.name, &new.user, &new.group) == (&old.name, &old.user, &old.group);
        match &mut self.pool {
            Some(pool) if !wanted.iter().any(stays) => pool.release(&old.name),
            _ => Ok(()),
        }
    }

    fn register(&mut self, tenant: &Tenant, run_dir: &RunDir) -> Result<()> {
        let access = Access::look_up(tenant.user.as_deref(), tenant.group.as_deref())?;
        let number = match &mut self.pool {
            Some(pool) => pool.assign(&tenant.name)?,
            None => self.registered.iter().map(|other| other.number + 1).max().unwrap_or(0),
        };
        let attach_socket = AttachSocket::open(run_dir, &tenant.name, access)?;
        let (config, address) = (tenant.clone(), tenant.dialled());
        self.registered.push(Registered {
            config,
            number,
            address,
            attach_socket,
            access,
            has_region: false,
            state: State::Waiting,
        });
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[tokio::test]
    async fn a_region_is_wiped_even_if_its_tenant_could_not_be_served() {
        const KEPT: &[u8] = b"PACERSHMkeys";
        for (user, obstacle) in [("no-such-user", "unrelated"), ("0", "a.sock")] {
            let home = tempfile::tempdir().unwrap();
            let vm = "[vm]\nimage = '.'\nnetwork = 'none'\nregions = 'files'\nregion_size = '4M'";
            let text = format!("{vm}\n[tenant.a]\naddress = '192.0.2.7/24'\nuser = '{user}'");
            let config = Config::parse(&text, &home.path().join("shaper.toml")).unwrap();
            let run_dir = RunDir::claim(&config.run_dir).unwrap();
            let (region, mapped) = (config.run_dir.join("a.region"), home.path().join("mapped"));
            fs::write(&region, KEPT).unwrap();
            fs::hard_link(&region, &mapped).unwrap();
            fs::create_dir(config.run_dir.join(obstacle)).unwrap();

            let mut tenants = Tenants::new(&config, &run_dir).unwrap();
            for _ in 0..2 {
                tenants.reconcile(&config.tenants, &run_dir, None).await.unwrap();
                assert!(tenants.refusals().count() == 1 && fs::read(&region).unwrap().starts_with(KEPT));
            }
            tenants.reconcile(&[], &run_dir, None).await.unwrap();
            assert!(!region.exists() && fs::read(&mapped).unwrap().starts_with(&[0; KEPT.len()]));
        }
    }
}
