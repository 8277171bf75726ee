//! Who has which region and which addresses.

use pacer_admin::{Tenant, TenantStatus};
use pacer_engine::{Engine, TenantId};
use pacer_nic::{Device, Link, Nic};

use crate::machine::entropy;
use crate::machine::ivshmem::Region;
use crate::queues::{LogEvent, Queues};

struct Occupant {
    id: TenantId,
    logged_fault: bool,
}

/// Keeps the link layer and the regions in agreement with the engine.
pub(crate) struct Tenants {
    pub(crate) link: Link<TenantId>,
    regions: Vec<(Region, Option<Occupant>)>,
    /// The supervisor's name for its host. A MAC alone is the same on hosts that were cloned from one disk.
    host: Option<String>,
}

impl Tenants {
    pub(crate) fn new(link: Link<TenantId>, regions: &[Region]) -> Self {
        let regions = regions.iter().map(|&region| (region, None)).collect();
        Self { link, regions, host: std::env::var("PACER_HOST").ok() }
    }

    pub(crate) fn add(
        &mut self,
        engine: &mut Engine<Region>,
        tenant: &Tenant,
        nic: &Device,
    ) -> Result<(), String> {
        let (number, count) = (tenant.region, self.regions.len());
        let (region, occupant) = (self.regions.get_mut(number))
            .ok_or_else(|| format!("there is no region {number}: the VM has {count}, numbered from 0"))?;
        if occupant.is_some() {
            return Err(format!("region {number} already has a tenant"));
        }
        if tenant.addresses.is_empty() {
            return Err("a tenant needs an address".into());
        }
        for cidr in &tenant.addresses {
            Link::<TenantId>::check_size(nic, cidr.address(), engine.config().cell_size)
                .map_err(|error| format!("{cidr}: {error}"))?;
        }

        let id = engine.add_tenant(region, tenant.limits, entropy::word()).map_err(|e| e.to_string())?;
        for cidr in &tenant.addresses {
            if let Err(error) = self.link.add_address(cidr.address(), cidr.prefix(), tenant.port, id) {
                self.link.remove_address(id);
                engine.remove_tenant(id);
                return Err(format!("{cidr}, port {}: {error}", tenant.port));
            }
        }
        if let Some(host) = &self.host {
            let site = format!("{host} {:?} {} {}", nic.mac(), tenant.addresses[0], tenant.port);
            engine.set_site(id, site.as_bytes());
        }
        *occupant = Some(Occupant { id, logged_fault: false });
        Ok(())
    }

    /// The tenant that has a region.
    pub(crate) fn in_region(&self, region: usize) -> Result<TenantId, String> {
        let occupant = self.regions.get(region).and_then(|(_, occupant)| occupant.as_ref());
        Ok(occupant.ok_or_else(|| format!("region {region} has no tenant"))?.id)
    }

    /// Frees the addresses and the region of a tenant that has left the engine, and returns the region's number.
    pub(crate) fn vacate(&mut self, id: TenantId) -> Option<usize> {
        self.link.remove_address(id);
        self.regions.iter_mut().position(|(_, occupant)| occupant.take_if(|o| o.id == id).is_some())
    }

    /// Logs each guest that has been cut off since the last call.
    pub(crate) fn log_faults(&mut self, engine: &Engine<Region>, queues: &Queues) {
        for (region, (_, occupant)) in self.regions.iter_mut().enumerate() {
            let Some(Occupant { id, logged_fault }) = occupant else { continue };
            let fault = engine.fault(*id);
            if !std::mem::replace(logged_fault, fault.is_some())
                && let Some(fault) = fault
            {
                queues.log(LogEvent::CutOff { region, fault });
            }
        }
    }

    pub(crate) fn status(&self, engine: &Engine<Region>) -> Vec<TenantStatus> {
        let status = |(region, (_, occupant)): (usize, &(Region, Option<Occupant>))| {
            let id = occupant.as_ref()?.id;
            let fault = engine.fault(id).map(|fault| fault.to_string());
            Some(TenantStatus { region, traffic: engine.traffic(id)?, fault })
        };
        self.regions.iter().enumerate().filter_map(status).collect()
    }
}
