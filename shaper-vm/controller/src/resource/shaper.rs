//! What the controller tells one node's agent, and what that reports.

use kube::CustomResource;
use ring::digest::{SHA256, digest};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Id;

const MAX_MESSAGE: usize = 300;

/// Written by the controller.
#[derive(Clone, Debug, PartialEq, Eq, CustomResource, Serialize, Deserialize, JsonSchema)]
#[kube(group = "pacer.internal", version = "v1", kind = "Shaper", status = "ShaperStatus")]
#[kube(doc = "The tenants of the Pacer shaper on the node of this name.")]
#[kube(annotation("helm.sh/resource-policy", "keep"))]
pub(crate) struct ShaperSpec {
    /// All that it is to serve.
    #[schemars(length(max = 128))]
    pub(crate) tenants: Vec<Assignment>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Assignment {
    pub(crate) id: Id,
    /// The Tenant, as NAMESPACE/NAME.
    pub(crate) resource: String,
    // The agent passes these on unread, so it need not be of the controller's release.
    /// Tenants' tables, as in shaper.toml. The shaper gets the first that it takes.
    #[schemars(length(min = 1))]
    pub(crate) settings: Vec<String>,
}

/// Written by the node's agent.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub(crate) struct ShaperStatus {
    /// What became of each.
    #[schemars(length(max = 128))]
    pub(crate) tenants: Vec<Outcome>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Outcome {
    pub(crate) id: Id,
    /// A digest of the first of its settings, when this was written.
    pub(crate) wanted: Revision,
    /// A digest of the settings with which it is served, if it is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Revision")]
    pub(crate) serving: Option<Revision>,
    /// The address at which it is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 64))]
    pub(crate) address: Option<String>,
    /// Why it does not have the first of its settings.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = MAX_MESSAGE))]
    pub(crate) message: Option<String>,
}

impl Outcome {
    /// That of a tenant that is not served.
    pub(crate) fn unserved(assignment: &Assignment, reason: Option<&str>) -> Self {
        Self {
            id: assignment.id.clone(),
            wanted: Revision::of(assignment.settings.first().map_or("", String::as_str)),
            serving: None,
            address: None,
            message: reason.map(|reason| reason.chars().take(MAX_MESSAGE).collect()),
        }
    }
}

// Unlike the Shaper's generation, this does not change with the tenant's neighbours.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Revision(#[schemars(length(max = 16))] String);

impl Revision {
    pub(crate) fn of(table: &str) -> Self {
        Self(
            digest(&SHA256, table.as_bytes()).as_ref()[..8]
                .iter()
                .map(|byte| format!("{byte:02x}"))
                .collect(),
        )
    }
}
