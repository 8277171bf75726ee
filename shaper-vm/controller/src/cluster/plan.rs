//! The writes that would bring a cluster into line. This is free of I/O, and remembers nothing.

use k8s_openapi::jiff::Timestamp;
use serde_json::json;

use super::objects::Cluster;
use super::status::{self, Reason};
use super::{Options, admission, placement, volume};
use crate::mirror::{Key, Write};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Kind {
    Tenant,
    Shaper,
    Claim,
    Volume,
}

/// An object to write to.
pub(super) type Target = (Kind, Key);

pub(super) struct Step {
    pub(super) target: Target,
    pub(super) write: Write,
    /// For a status with no news but its nodes', how many of those it lists. Such a write can wait.
    pub(super) nodes: Option<usize>,
}

/// `failure` gives the error of the last write to an object.
pub(super) fn plan<'a>(
    cluster: Cluster<'_>,
    options: &Options,
    failure: impl Fn(&Target) -> Option<&'a str>,
    now: Timestamp,
) -> Vec<Step> {
    let mut tenants = admission::admit(cluster);
    let placement = placement::place(&mut tenants, cluster);
    let mut storage = volume::Changes::sweep(&tenants, cluster, options);
    let mut steps = Vec::new();
    for (tenant, nodes) in tenants.iter().zip(&placement.nodes) {
        let volume = storage.provide(tenant, cluster, options).map(|lack| {
            let targets =
                [(Kind::Claim, volume::claim_key(tenant)), (Kind::Volume, volume::volume_key(tenant))];
            targets.iter().find_map(&failure).map_or(lack, |error| Reason::NoVolume.because(error))
        });
        let (old, new) = (&tenant.tenant.status, status::summarize(tenant, nodes, volume, now));
        if *old != new {
            let is_routine =
                (old.observed_generation, &old.accepted) == (new.observed_generation, &new.accepted);
            steps.push(Step {
                target: (Kind::Tenant, tenant.key.clone()),
                nodes: is_routine.then_some(new.nodes.len()),
                write: Write::PatchStatus(json!({ "metadata": { "uid": tenant.tenant.uid }, "status": new })),
            });
        }
    }
    let shapers = placement.writes(cluster);
    for (kind, writes) in
        [(Kind::Shaper, shapers), (Kind::Claim, storage.claims), (Kind::Volume, storage.volumes)]
    {
        steps.extend(writes.into_iter().map(|(key, write)| Step { target: (kind, key), write, nodes: None }));
    }
    steps
}
