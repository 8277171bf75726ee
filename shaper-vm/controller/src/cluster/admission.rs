//! Decides which settings each `Tenant` may have.
//!
//! What a tenant has been given is in its status, which it cannot write. That is checked again on every pass, and comes
//! before all that is newly asked for. So an edit never takes from another tenant, however old its resource is, and a
//! refused edit leaves its own tenant as it was.

use std::collections::HashMap;

use super::grant::{Endpoint, Grant};
use super::objects::{Cluster, Namespace, Tenant};
use super::status::{Problem, Reason};
use crate::mirror::Key;
use crate::resource::{Id, Settings};

pub(super) struct Admitted<'a> {
    pub(super) key: &'a Key,
    pub(super) tenant: &'a Tenant,
    namespace: &'a Namespace,
    pub(super) id: Id,
    pub(super) parent: Option<Id>,
    /// The settings that it may have, the latest first. With none, it is not served.
    pub(super) accepted: Vec<Settings>,
    /// Why its spec is not the first of those.
    pub(super) refusal: Option<Problem>,
}

/// Every tenant, with parents first, and then by age.
pub(super) fn admit<'a>(cluster: Cluster<'a>) -> Vec<Admitted<'a>> {
    let entry = |(key, tenant): (&'a Key, &'a Tenant)| {
        let namespace = cluster.namespaces.get(&Key::global(&key.namespace))?;
        let id = Id::new(&namespace.uid, &tenant.uid)?;
        Some(Admitted { key, tenant, namespace, id, parent: None, accepted: Vec::new(), refusal: None })
    };
    let mut tenants: Vec<_> = cluster.tenants.iter().filter_map(entry).collect();
    tenants.sort_by_key(|entry| {
        let Tenant { spec, status, created, .. } = entry.tenant;
        (spec.iter().chain(&status.accepted).any(|settings| settings.parent.is_some()), *created)
    });
    let mut holdings = Holdings::default();
    for entry in &mut tenants {
        for earlier in &entry.tenant.status.accepted {
            let still_granted = match &entry.namespace.grant {
                Ok(grant) => grant.as_ref().and_then(|grant| grant.limit(earlier).ok()),
                // A slip of the provider's should not stop what runs.
                Err(_) => Some(earlier.clone()),
            };
            if let Some(settings) = still_granted.filter(|it| !entry.accepted.contains(it))
                && holdings.take(entry, &settings).is_ok()
            {
                entry.accepted.push(settings);
            }
        }
    }
    for entry in &mut tenants {
        match granted(entry, cluster).and_then(|it| holdings.take(entry, &it).and(Ok(it))) {
            Ok(settings) => {
                entry.accepted.retain(|earlier| *earlier != settings);
                entry.accepted.insert(0, settings);
            }
            Err(refusal) => entry.refusal = Some(refusal),
        }
    }
    tenants
}

/// What the grant makes of a tenant's spec.
fn granted(entry: &Admitted<'_>, cluster: Cluster<'_>) -> Result<Settings, Problem> {
    let spec = entry.tenant.spec.as_ref().map_err(|error| Reason::InvalidSpec.because(error))?;
    let grant =
        (entry.namespace.grant.as_ref().map_err(|error| Reason::InvalidGrant.because(error))?.as_ref())
            .ok_or_else(|| {
                Reason::NotGranted.because("the namespace has no grant; ask the provider for one")
            })?;
    let settings = grant.admit(spec).map_err(|excess| Reason::NotGranted.because(excess))?;
    // Were it first come, first served, one namespace could take an address while the other made its Tenant again.
    let endpoint = Endpoint::of(&settings);
    let is_rival = |other: &Namespace| {
        other.uid != entry.namespace.uid && grant_of(other).is_some_and(|grant| grant.overlaps(&endpoint))
    };
    if entry.accepted.iter().all(|held| Endpoint::of(held) != endpoint)
        && cluster.namespaces.values().any(is_rival)
    {
        return Err(
            Reason::AddressInUse.because("this address and port are also granted to another namespace")
        );
    }
    Ok(settings)
}

fn grant_of(namespace: &Namespace) -> Option<&Grant> {
    namespace.grant.as_ref().ok()?.as_ref()
}

/// What has been given so far.
#[derive(Default)]
struct Holdings<'a> {
    /// By port.
    endpoints: HashMap<u16, Vec<(Endpoint, &'a Key)>>,
    /// How many tenants each namespace has.
    counts: HashMap<&'a str, u32>,
    /// The tenants that have no parent, and so can be one.
    parents: HashMap<&'a Key, Id>,
}

impl<'a> Holdings<'a> {
    /// Takes all that `settings` need, or nothing.
    fn take(&mut self, entry: &mut Admitted<'a>, settings: &Settings) -> Result<(), Problem> {
        let (key, endpoint) = (entry.key, Endpoint::of(settings));
        let parent = settings.parent.as_ref().map(|name| {
            self.parents.get(&Key::new(&key.namespace, name)).cloned().ok_or_else(|| {
                Reason::NoParent
                    .because(format!("this namespace has no accepted Tenant {name} without a parent"))
            })
        });
        let parent = parent.transpose()?;
        let holders = self.endpoints.entry(endpoint.port).or_default();
        if let Some((_, holder)) =
            holders.iter().find(|(held, holder)| *holder != key && held.overlaps(&endpoint))
        {
            let holder =
                if holder.namespace == key.namespace { &holder.name } else { "of another namespace" };
            return Err(
                Reason::AddressInUse.because(format!("the Tenant {holder} has this address and port"))
            );
        }
        if entry.accepted.is_empty() {
            let count = self.counts.entry(&key.namespace).or_default();
            if grant_of(entry.namespace).is_some_and(|grant| *count >= grant.tenants) {
                return Err(Reason::NotGranted
                    .because(format!("the namespace has all {count} of its granted Tenants")));
            }
            *count += 1;
        }
        holders.push((endpoint, key));
        if parent.is_none() {
            self.parents.insert(key, entry.id.clone());
        }
        entry.parent = parent;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::cluster::fixtures::World;

    #[test]
    fn an_older_resource_cannot_be_edited_onto_a_younger() {
        let mut world = World::with_nodes(1);
        world.grant("a", "tenants=2");
        world.put("a/old", json!({ "port": 1 }));
        world.put("a/young", json!({ "port": 2, "address": "192.0.2.7" }));
        for address in ["192.0.2.7", "::ffff:192.0.2.7", "0.0.0.0", "::"] {
            world.put("a/old", json!({ "port": 2, "address": address }));
            assert_eq!(world.summary("a/old"), "AddressInUse [1]", "{address}");
            assert_eq!(world.summary("a/young"), "Served [2]");
        }
        world.delete("a/young");
        assert_eq!(world.summary("a/old"), "Served [2]");
    }

    #[test]
    fn what_two_namespaces_are_granted_goes_to_neither_unless_one_has_it() {
        let mut world = World::with_nodes(1);
        world.grant("a", "addresses=192.0.2.7");
        world.put("a/web", json!({ "port": 1, "address": "192.0.2.7" }));
        world.grant("b", "");
        world.put("b/web", json!({ "port": 1 }));
        world.put("a/web", json!({ "port": 1, "address": "192.0.2.7", "maxRate": 5 }));
        assert_eq!([world.summary("a/web"), world.summary("b/web")], ["Served [1]", "AddressInUse []"]);
        world.delete("a/web");
        assert_eq!(world.summary("b/web"), "AddressInUse []");
        world.put("b/web", json!({ "port": 1, "address": "192.0.2.8" }));
        assert_eq!(world.summary("b/web"), "Served [1]");
    }

    #[test]
    fn a_smaller_grant_cuts_what_runs_and_a_bad_one_freezes_it() {
        let mut world = World::with_nodes(1);
        world.grant("a", "tenants=2");
        world.put("a/old", json!({ "port": 1, "maxRate": 900 }));
        world.put("a/young", json!({ "port": 2 }));
        world.grant("a", "max-rate=ten");
        assert_eq!(world.summary("a/young"), "InvalidGrant [2]");
        world.grant("b", "");
        world.put("b/web", json!({ "port": 2 }));
        assert_eq!(world.summary("b/web"), "AddressInUse []");
        world.delete("b/web");
        world.grant("a", "max-rate=10");
        assert_eq!([world.summary("a/old"), world.summary("a/young")], ["NotGranted [1]", "AddressInUse []"]);
        assert_eq!(world.status("a/old").accepted[0].max_rate, Some(10));
        world.grant("a", "ports=7");
        assert_eq!(world.summary("a/old"), "NotGranted []");
    }

    #[test]
    fn a_namespace_has_no_more_tenants_than_it_is_granted() {
        let mut world = World::with_nodes(1);
        world.grant("a", "");
        world.put("a/old", json!({ "port": 10 }));
        world.put("a/young", json!({ "port": 2 }));
        world.put("a/old", json!({ "port": 1 }));
        assert_eq!([world.summary("a/old"), world.summary("a/young")], ["NotGranted []", "Served [2]"]);
    }

    #[test]
    fn a_parent_is_of_the_same_namespace_and_has_none_itself() {
        let mut world = World::with_nodes(1);
        world.grant("a", "ports=1-5 tenants=9 outward=true");
        world.grant("b", "ports=6 outward=true");
        for (name, port, parent) in
            [("a/calls", 2, "web"), ("a/deep", 3, "calls"), ("a/me", 4, "me"), ("b/x", 6, "web")]
        {
            world.put(name, json!({ "port": port, "parent": parent }));
        }
        world.put("a/web", json!({ "port": 1 }));
        assert_eq!(world.summary("a/calls"), "Served [2]");
        assert_eq!(["a/deep", "a/me", "b/x"].map(|name| world.summary(name)), ["NoParent []"; 3]);
        world.delete("a/web");
        assert_eq!(world.summary("a/calls"), "NoParent []");
    }

    #[test]
    fn a_spec_that_cannot_be_read_stops_nobody() {
        let mut world = World::with_nodes(1);
        world.grant("a", "tenants=2");
        world.put("a/odd", json!({ "port": 1 }));
        world.put("a/odd", json!({ "port": "one" }));
        world.put("a/web", json!({ "port": 2 }));
        assert_eq!([world.summary("a/odd"), world.summary("a/web")], ["InvalidSpec [1]", "Served [2]"]);
    }
}
