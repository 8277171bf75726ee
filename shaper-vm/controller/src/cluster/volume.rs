//! The claim and the volume by which a tenant's pods reach its socket.
//!
//! The volume is a `hostPath` and not a `local` one, since a kubelet lets a pod's `fsGroup` write in the second kind.

use std::collections::HashSet;

use kube::api::DynamicObject;
use kube::{Resource, ResourceExt};
use serde_json::{Value, json};

use super::Options;
use super::admission::Admitted;
use super::objects::{Claim, Cluster, Volume};
use super::status::{Problem, Reason};
use crate::mirror::{Key, Write};
use crate::resource::{Id, Labels, Tenant};

/// On all that the controller makes, and all that it watches.
pub(super) const LABEL: (&str, &str) = ("app.kubernetes.io/managed-by", "pacer-controller");
const PREFIX: &str = "pacer-";
/// Nothing is stored, but both objects need a size.
const SIZE: &str = "1Mi";

fn text(object: &DynamicObject, pointer: &str) -> String {
    object.data.pointer(pointer).and_then(Value::as_str).unwrap_or_default().into()
}

fn tenant_of(volume: &str) -> Option<Id> {
    Id::parse(volume.strip_prefix(PREFIX)?)
}

impl Claim {
    /// Anyone can label a claim. One that the controller would not have made is none of its business.
    pub(super) fn read(object: DynamicObject) -> Option<Self> {
        let tenant = tenant_of(&text(&object, "/spec/volumeName"))
            .filter(|_| object.name_any().starts_with(PREFIX))?;
        Some(Self {
            tenant,
            is_terminating: object.metadata.deletion_timestamp.is_some(),
            uid: object.metadata.uid?,
        })
    }
}

impl Volume {
    pub(super) fn read(object: DynamicObject) -> Option<Self> {
        Some(Self {
            tenant: tenant_of(&object.name_any())?,
            path: text(&object, "/spec/hostPath/path"),
            claim_uid: text(&object, "/spec/claimRef/uid"),
            is_terminating: object.metadata.deletion_timestamp.is_some(),
            uid: object.metadata.uid?,
        })
    }
}

pub(super) fn claim_key(tenant: &Admitted<'_>) -> Key {
    Key::new(&tenant.key.namespace, &format!("{PREFIX}{}", tenant.key.name))
}

pub(super) fn volume_key(tenant: &Admitted<'_>) -> Key {
    Key::global(&format!("{PREFIX}{}", tenant.id))
}

/// What is to be done to claims and volumes.
#[derive(Default)]
pub(super) struct Changes {
    pub(super) claims: Vec<(Key, Write)>,
    pub(super) volumes: Vec<(Key, Write)>,
}

impl Changes {
    /// Deletes what belongs to no tenant, is bound to a claim that has gone, or leads to another directory.
    pub(super) fn sweep(tenants: &[Admitted<'_>], cluster: Cluster<'_>, options: &Options) -> Self {
        let mut kept = HashSet::new();
        for tenant in tenants {
            let (claim_key, volume_key) = (claim_key(tenant), volume_key(tenant));
            let claim = cluster.claims.get(&claim_key).filter(|claim| claim.tenant == tenant.id);
            let volume = cluster.volumes.get(&volume_key);
            if volume.is_none_or(|volume| volume.path == path(tenant, options)) {
                let is_bound = |volume: &&Volume| claim.is_none_or(|claim| claim.uid == volume.claim_uid);
                kept.extend(
                    claim
                        .map(|claim| &claim.uid)
                        .into_iter()
                        .chain(volume.filter(is_bound).map(|it| &it.uid)),
                );
            }
        }
        let delete = |key: &Key, uid: &String, is_terminating: bool| {
            (!is_terminating && !kept.contains(uid)).then(|| (key.clone(), Write::Delete(uid.clone())))
        };
        Self {
            claims: cluster
                .claims
                .iter()
                .filter_map(|(key, it)| delete(key, &it.uid, it.is_terminating))
                .collect(),
            volumes: cluster
                .volumes
                .iter()
                .filter_map(|(key, it)| delete(key, &it.uid, it.is_terminating))
                .collect(),
        }
    }

    /// Makes what an accepted tenant lacks, and says what that is.
    ///
    /// The claim comes first, so that the volume can name its UID. A volume that named only the claim would go to the
    /// next claim of that name, even in a namespace that was deleted and given to somebody else.
    pub(super) fn provide(
        &mut self,
        tenant: &Admitted<'_>,
        cluster: Cluster<'_>,
        options: &Options,
    ) -> Option<Problem> {
        let selector = &tenant.accepted.first()?.node_selector;
        let (claim_key, volume_key) = (claim_key(tenant), volume_key(tenant));
        let pending = |what| Some(Reason::Pending.because(format!("its {what} is being made")));
        let in_the_way = |what| {
            Some(Reason::NoVolume.because(format!("{what} is deleted, but waits for the pods that use it")))
        };
        let Some(claim) = cluster.claims.get(&claim_key) else {
            self.claims.push((claim_key, Write::Create(new_claim(tenant))));
            return pending("claim");
        };
        if claim.is_terminating || claim.tenant != tenant.id {
            return in_the_way(format!("the claim {}", claim_key.name));
        }
        match cluster.volumes.get(&volume_key) {
            Some(volume) if volume.claim_uid == claim.uid => return None,
            Some(_) => {}
            None => {
                self.volumes.push((volume_key, Write::Create(new_volume(tenant, claim, selector, options))))
            }
        }
        pending("volume")
    }
}

fn path(tenant: &Admitted<'_>, options: &Options) -> String {
    format!("{}/{}", options.socket_dir, tenant.id)
}

fn new_claim(tenant: &Admitted<'_>) -> Value {
    let owner = json!({
        "apiVersion": Tenant::api_version(&()),
        "kind": Tenant::kind(&()),
        "name": tenant.key.name,
        "uid": tenant.tenant.uid,
    });
    json!({
        "metadata": { "labels": { LABEL.0: LABEL.1 }, "ownerReferences": [owner] },
        "spec": {
            "volumeName": volume_key(tenant).name,
            "storageClassName": "",
            "accessModes": ["ReadOnlyMany"],
            "resources": { "requests": { "storage": SIZE } },
        },
    })
}

fn new_volume(tenant: &Admitted<'_>, claim: &Claim, selector: &Labels, options: &Options) -> Value {
    let Key { namespace, name } = claim_key(tenant);
    let labels = selector.iter().chain(options.node_selector.iter().map(|(key, value)| (key, value)));
    let terms: Vec<_> =
        labels.map(|(key, value)| json!({ "key": key, "operator": "In", "values": [value] })).collect();
    let affinity = (!terms.is_empty())
        .then(|| json!({ "required": { "nodeSelectorTerms": [{ "matchExpressions": terms }] } }));
    json!({
        "metadata": { "labels": { LABEL.0: LABEL.1 } },
        "spec": {
            "hostPath": { "path": path(tenant, options), "type": "Directory" },
            "claimRef": { "namespace": namespace, "name": name, "uid": claim.uid },
            "nodeAffinity": affinity,
            "persistentVolumeReclaimPolicy": "Retain",
            "accessModes": ["ReadOnlyMany"],
            "capacity": { "storage": SIZE },
        },
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::fixtures::World;

    /// The one volume's path, once it is bound to the one claim.
    fn bound_path(world: &mut World) -> String {
        assert_eq!(world.summary("a/web"), "Served [1]");
        assert_eq!((world.claims.len(), world.volumes.len()), (1, 1));
        let (claim, volume) = world.claims.values().zip(world.volumes.values()).next().unwrap();
        assert!(volume.claim_uid == claim.uid && volume.tenant == claim.tenant);
        volume.path.clone()
    }

    #[test]
    fn a_volume_follows_its_claim_its_directory_and_its_tenant() {
        let mut world = World::with_nodes(1);
        world.grant("a", "");
        world.put("a/web", json!({ "port": 1 }));
        let first = bound_path(&mut world);
        world.claims.clear();
        assert_eq!(bound_path(&mut world), first);
        world.options.socket_dir = "/moved".into();
        let moved = bound_path(&mut world);
        assert_eq!(moved, first.replace("/sockets", "/moved"));
        world.tenants.clear();
        world.put("a/web", json!({ "port": 1 }));
        assert_ne!(bound_path(&mut world), moved);
        world.grant("a", "ports=2");
        world.settle();
        assert_eq!((world.claims.len(), world.volumes.len()), (1, 1), "its pods keep their mount");
        world.delete("a/web");
        world.settle();
        assert!(world.claims.is_empty() && world.volumes.is_empty());
    }
}
