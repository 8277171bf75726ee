//! Who has which region and which addresses.

use pacer_abi::{MILLIS, Nanos};
use pacer_admin::{Reply, Tenant, TenantStatus};
use pacer_engine::{Engine, TenantId};
use pacer_nic::{Device, Link};

use crate::machine::entropy;
use crate::machine::ivshmem::Region;
use crate::queues::{Note, Queues};

/// The longest that a departing tenant waits for its closing notes to find room in a batch.
const LINGER: Nanos = 200 * MILLIS;

struct Tenancy {
    id: TenantId,
    logged_fault: bool,
}

/// The engine and the link layer, kept in agreement about the tenants.
pub(crate) struct Tenants {
    pub(crate) engine: Engine<Region>,
    pub(crate) link: Link<TenantId>,
    regions: Vec<(Region, Option<Tenancy>)>,
    /// The region being vacated, and when at the latest.
    leaving: Option<(usize, Nanos)>,
}

impl Tenants {
    pub(crate) fn new(engine: Engine<Region>, link: Link<TenantId>, regions: &[Region]) -> Self {
        Self { engine, link, regions: regions.iter().map(|&region| (region, None)).collect(), leaving: None }
    }

    pub(crate) fn add(&mut self, tenant: &Tenant, nic: &Device) -> Result<(), String> {
        let (number, count) = (tenant.region, self.regions.len());
        let (region, tenancy) = (self.regions.get_mut(number))
            .ok_or_else(|| format!("there is no region {number}: the VM has {count}, numbered from 0"))?;
        if tenancy.is_some() {
            return Err(format!("region {number} already has a tenant"));
        }
        if tenant.addresses.is_empty() {
            return Err("a tenant needs an address".into());
        }
        for cidr in &tenant.addresses {
            Link::<TenantId>::check_size(nic, cidr.address(), self.engine.config().cell_size)
                .map_err(|error| format!("{cidr}: {error}"))?;
        }

        let id = self.engine.add_tenant(region, tenant.limits, entropy::word()).map_err(|e| e.to_string())?;
        for cidr in &tenant.addresses {
            if let Err(error) = self.link.add_address(cidr.address(), cidr.prefix(), tenant.port, id) {
                self.link.remove_address(id);
                self.engine.remove_tenant(id);
                return Err(format!("{cidr}, port {}: {error}", tenant.port));
            }
        }
        *tenancy = Some(Tenancy { id, logged_fault: false });
        Ok(())
    }

    /// Closes a tenant's tunnels. [`Self::see_off`] finishes, and replies.
    pub(crate) fn give_notice(&mut self, region: usize, now: Nanos) -> Result<(), String> {
        let tenancy = self.regions.get(region).and_then(|(_, tenancy)| tenancy.as_ref());
        self.engine.close_tunnels(tenancy.ok_or_else(|| format!("region {region} has no tenant"))?.id);
        self.leaving = Some((region, now + LINGER));
        Ok(())
    }

    pub(crate) fn is_leaving(&self) -> bool {
        self.leaving.is_some()
    }

    /// Removes a departing tenant once its closing notes have gone, as a batch with room to spare shows.
    pub(crate) fn see_off(&mut self, flushed: bool, now: Nanos, queues: &Queues) {
        if let Some((region, _)) = self.leaving.take_if(|&mut (_, by)| flushed || by <= now)
            && let Some(Tenancy { id, .. }) = self.regions[region].1.take()
        {
            self.link.remove_address(id);
            self.engine.remove_tenant(id);
            queues.note(Note::Removed { region });
            queues.reply(Reply::Done);
        }
    }

    /// Logs each guest that has been cut off since the last call.
    pub(crate) fn note_faults(&mut self, queues: &Queues) {
        for (region, (_, tenancy)) in self.regions.iter_mut().enumerate() {
            let Some(Tenancy { id, logged_fault }) = tenancy else { continue };
            let fault = self.engine.fault(*id);
            if !std::mem::replace(logged_fault, fault.is_some())
                && let Some(fault) = fault
            {
                queues.note(Note::CutOff { region, fault });
            }
        }
    }

    pub(crate) fn status(&self) -> Vec<TenantStatus> {
        let status = |(region, (_, tenancy)): (usize, &(Region, Option<Tenancy>))| {
            let id = tenancy.as_ref()?.id;
            let fault = self.engine.fault(id).map(|fault| fault.to_string());
            Some(TenantStatus { region, traffic: self.engine.traffic(id)?, fault })
        };
        self.regions.iter().enumerate().filter_map(status).collect()
    }
}
