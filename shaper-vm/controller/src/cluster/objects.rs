//! What the controller keeps of each object.

use std::collections::BTreeMap;

use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::api::DynamicObject;
use kube::core::PartialObjectMeta;

use super::grant::Grant;
use crate::mirror::{Objects, take};
use crate::resource::{Assignment, Id, Labels, Outcome, Settings, ShaperSpec, ShaperStatus, TenantStatus};

/// The cluster at one moment.
#[derive(Clone, Copy)]
pub(super) struct Cluster<'a> {
    pub(super) namespaces: &'a Objects<Namespace>,
    pub(super) tenants: &'a Objects<Tenant>,
    /// The labels of those that have a shaper.
    pub(super) nodes: &'a Objects<Labels>,
    pub(super) shapers: &'a Objects<Shaper>,
    pub(super) claims: &'a Objects<Claim>,
    pub(super) volumes: &'a Objects<Volume>,
}

#[derive(PartialEq)]
pub(super) struct Namespace {
    pub(super) uid: String,
    pub(super) grant: Result<Option<Grant>, String>,
}

impl Namespace {
    pub(super) fn read(object: PartialObjectMeta) -> Option<Self> {
        Some(Self { grant: Grant::read(object.annotations()), uid: object.metadata.uid? })
    }
}

#[derive(PartialEq)]
pub(super) struct Tenant {
    pub(super) uid: String,
    pub(super) created: Timestamp,
    pub(super) generation: i64,
    /// The schema of another release may have let in what this one cannot read.
    pub(super) spec: Result<Settings, String>,
    pub(super) status: TenantStatus,
}

impl Tenant {
    /// One that waits for somebody's finalizer counts as gone.
    pub(super) fn read(mut object: DynamicObject) -> Option<Self> {
        object.metadata.deletion_timestamp.is_none().then_some(())?;
        Some(Self {
            spec: take(&mut object, "spec").map_err(|error| error.to_string()),
            status: take(&mut object, "status").unwrap_or_default(),
            created: object.creation_timestamp()?.0,
            generation: object.metadata.generation?,
            uid: object.metadata.uid?,
        })
    }
}

#[derive(PartialEq)]
pub(super) struct Shaper {
    pub(super) uid: String,
    /// In the order of their ids. `None` if they cannot be read.
    pub(super) assigned: Option<Vec<Assignment>>,
    /// `None` until an agent has run there.
    pub(super) outcomes: Option<BTreeMap<Id, Outcome>>,
}

impl Shaper {
    pub(super) fn read(mut object: DynamicObject) -> Option<Self> {
        let by_id = |status: ShaperStatus| status.tenants.into_iter().map(|it| (it.id.clone(), it)).collect();
        Some(Self {
            assigned: take(&mut object, "spec").ok().map(|spec: ShaperSpec| spec.tenants),
            outcomes: take(&mut object, "status").ok().map(by_id),
            uid: object.metadata.uid?,
        })
    }

    pub(super) fn has(&self, id: &Id) -> bool {
        self.assigned.as_ref().is_some_and(|assigned| assigned.binary_search_by_key(&id, |it| &it.id).is_ok())
    }
}

#[derive(PartialEq)]
pub(super) struct Claim {
    pub(super) uid: String,
    pub(super) is_terminating: bool,
    /// The tenant whose volume it names.
    pub(super) tenant: Id,
}

#[derive(PartialEq)]
pub(super) struct Volume {
    pub(super) uid: String,
    pub(super) is_terminating: bool,
    pub(super) tenant: Id,
    pub(super) path: String,
    pub(super) claim_uid: String,
}
