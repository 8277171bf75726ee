//! What the agent needs of a supervisor.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use pacer_control::Report;
use pacer_control::admin::{self, Request, live};
use toml::Table;

use crate::resource::Id;

/// A live tenant that stands for a resource.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Live {
    pub(super) settings: Table,
    /// `None` if the shaper does not serve it.
    pub(super) address: Option<SocketAddr>,
}

/// Why a tenant did not get some settings.
#[derive(Clone, Debug)]
pub(super) struct Refusal {
    pub(super) reason: String,
    /// Whether trying closed its tunnels.
    pub(super) interrupted: bool,
}

pub(super) trait Supervisor {
    /// Fails unless a shaper serves. Tenants of the provider's own making are left out.
    async fn tenants(&self) -> Result<BTreeMap<Id, Live>>;
    async fn put(&self, id: &Id, settings: &Table) -> Result<Result<(), Refusal>>;
    async fn remove(&self, id: &Id) -> Result<()>;
}

/// The supervisor whose run directory this is.
pub(super) struct AdminSocket(pub(super) PathBuf);

impl Supervisor for AdminSocket {
    async fn tenants(&self) -> Result<BTreeMap<Id, Live>> {
        let report = Report::fetch(&self.0).await?;
        ensure!(report.pid.is_some() && !report.draining, "the shaper is starting or draining");
        // A report also says which guests are cut off. That is a secret, and goes no further.
        let address = |name: &str| {
            let tenant = report.tenants.iter().find(|tenant| tenant.name == name)?;
            tenant.admission.and(Some(tenant.address))
        };
        let tenant = |(name, settings): (String, _)| {
            Some((Id::parse(&name)?, Live { settings, address: address(&name) }))
        };
        Ok(live::list(&self.0).await?.into_iter().filter_map(tenant).collect())
    }

    async fn put(&self, id: &Id, settings: &Table) -> Result<Result<(), Refusal>> {
        let outcome = live::put(&self.0, id.as_str(), settings).await?;
        Ok(outcome.map_err(|live::Refusal { reason, interrupted, .. }| Refusal { reason, interrupted }))
    }

    async fn remove(&self, id: &Id) -> Result<()> {
        admin::ask(&self.0, &Request::Remove { name: id.to_string() }).await.map(drop)
    }
}
