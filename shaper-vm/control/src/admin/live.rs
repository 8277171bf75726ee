//! Requests for a program that keeps the live tenants in line with a list of its own.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{CHANGE_TIMEOUT, STATUS_TIMEOUT, exchange};

/// Each live tenant's name, and what its `[tenant.NAME]` table holds.
pub type Tables = BTreeMap<String, toml::Table>;

/// Why a supervisor will not serve a tenant with some settings. The tenant keeps those that it had.
#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{reason}")]
#[non_exhaustive]
pub struct Refusal {
    /// In the supervisor's words.
    pub reason: String,
    /// Whether the attempt closed the tenant's tunnels, as another would.
    pub interrupted: bool,
}

/// These are not in [`super::Request`] because that is released, and cannot grow.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub(super) enum Request {
    List,
    Put { name: String, settings: toml::Table },
}

/// Asks for the live tenants' settings.
pub async fn list(run_dir: &Path) -> Result<Tables> {
    exchange(run_dir, &Request::List, STATUS_TIMEOUT).await
}

/// Adds a live tenant, or changes the one of this name. One that is served with these settings is left alone.
///
/// The outer error means that the supervisor did not decide, as when it drains.
pub async fn put(run_dir: &Path, name: &str, settings: &toml::Table) -> Result<Result<(), Refusal>> {
    exchange(run_dir, &Request::Put { name: name.into(), settings: settings.clone() }, CHANGE_TIMEOUT).await
}
