//! Assigns each accepted tenant to the nodes that it selects.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

use pacer_admin::MAX_REGIONS;
use serde_json::json;

use super::admission::Admitted;
use super::grant::Endpoint;
use super::objects::{Cluster, Shaper};
use crate::mirror::{Key, Write};
use crate::resource::{Assignment, Outcome, Revision, Settings, selects};

/// A node that a tenant selects, and on which an agent has run.
pub(super) struct Placed<'a> {
    pub(super) node: &'a str,
    pub(super) has_room: bool,
    pub(super) outcome: Option<&'a Outcome>,
}

pub(super) struct Placement<'a> {
    /// Each node's tenants, in the order of their ids.
    assigned: BTreeMap<&'a Key, Vec<Rc<Assignment>>>,
    /// For each tenant, in the order in which they were given.
    pub(super) nodes: Vec<Vec<Placed<'a>>>,
}

type Node<'a> = (&'a Key, Option<&'a Shaper>);

/// Also takes from each tenant the earlier settings that it no longer needs.
pub(super) fn place<'a>(tenants: &mut [Admitted<'a>], cluster: Cluster<'a>) -> Placement<'a> {
    let mut selections = HashMap::<_, Rc<[Node<'a>]>>::new();
    let mut requests = Vec::new();
    for tenant in tenants {
        let nodes = tenant.accepted.first().map_or_else(Rc::default, |settings| {
            Rc::clone(selections.entry(settings.node_selector.clone()).or_insert_with_key(|selector| {
                let selected = cluster.nodes.iter().filter(|(_, labels)| selects(selector, labels));
                selected.map(|(node, _)| (node, cluster.shapers.get(node))).collect()
            }))
        });
        keep_one_fallback(tenant, &nodes);
        let settings = tenant.accepted.iter().map(|it| it.table(tenant.parent.as_ref())).collect();
        requests.push((
            Rc::new(Assignment { id: tenant.id.clone(), resource: tenant.key.to_string(), settings }),
            nodes,
        ));
    }

    // On a full node, those that are there keep their places.
    let mut assigned: BTreeMap<_, _> = cluster.nodes.keys().map(|node| (node, Vec::new())).collect();
    for is_there in [true, false] {
        for (assignment, nodes) in &requests {
            for (node, shaper) in nodes.iter() {
                if shaper.is_some_and(|shaper| shaper.has(&assignment.id)) == is_there
                    && let Some(tenants) =
                        assigned.get_mut(node).filter(|tenants| tenants.len() < MAX_REGIONS)
                {
                    tenants.push(Rc::clone(assignment));
                }
            }
        }
    }
    assigned.values_mut().for_each(|tenants| tenants.sort_by(|a, b| a.id.cmp(&b.id)));

    let placed = |(assignment, nodes): &(Rc<Assignment>, Rc<[Node<'a>]>)| {
        let placed = |&(node, shaper): &Node<'a>| {
            let outcome = shaper?.outcomes.as_ref()?.get(&assignment.id);
            let has_room = assigned[node].binary_search_by_key(&&assignment.id, |it| &it.id).is_ok();
            Some(Placed { node: &node.name, has_room, outcome })
        };
        nodes.iter().filter_map(placed).collect()
    };
    Placement { nodes: requests.iter().map(placed).collect(), assigned }
}

/// Until every shaper serves the latest settings, keeps those earlier ones that most of them serve. Those at another address come
/// first, since an address that is busy on one node is the usual reason for a refusal.
fn keep_one_fallback(tenant: &mut Admitted<'_>, nodes: &[Node<'_>]) {
    let Admitted { id, parent, accepted, .. } = tenant;
    if accepted.len() < 2 {
        return;
    }
    let reports = nodes.iter().filter_map(|&(_, shaper)| shaper?.outcomes.as_ref());
    let serving: Vec<_> =
        reports.map(|outcomes| outcomes.get(id).and_then(|it| it.serving.as_ref())).collect();
    let count = |settings: &Settings| {
        let revision = Revision::of(&settings.table(parent.as_ref()));
        serving.iter().filter(|&&serving| serving == Some(&revision)).count()
    };
    let latest = Endpoint::of(&accepted[0]);
    accepted[1..].sort_by_cached_key(|it| (count(it) == 0, Endpoint::of(it) == latest, Reverse(count(it))));
    accepted.truncate(if count(&accepted[0]) == serving.len() { 1 } else { 2 });
}

impl Placement<'_> {
    /// What makes the `Shaper` objects say this.
    pub(super) fn writes(&self, cluster: Cluster<'_>) -> Vec<(Key, Write)> {
        let changes = self.assigned.iter().filter_map(|(&node, tenants)| {
            let tenants: Vec<&Assignment> = tenants.iter().map(Rc::as_ref).collect();
            let body = || json!({ "spec": { "tenants": tenants } });
            let write = match cluster.shapers.get(node).map(|shaper| &shaper.assigned) {
                None => Write::Create(body()),
                Some(Some(assigned)) if assigned.iter().eq(tenants.iter().copied()) => return None,
                Some(_) => Write::Patch(body()),
            };
            Some((node.clone(), write))
        });
        let gone = cluster.shapers.iter().filter(|(node, _)| !self.assigned.contains_key(node));
        changes.chain(gone.map(|(node, shaper)| (node.clone(), Write::Delete(shaper.uid.clone())))).collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::cluster::fixtures::World;

    #[test]
    fn settings_that_a_shaper_refuses_never_displace_those_that_it_serves() {
        let mut world = World::with_nodes(2);
        world.grant("a", "tenants=2");
        world.put("a/web", json!({ "port": 1 }));
        world.busy_ports = vec![2, 3, 4];
        for port in 2..=4 {
            world.put("a/web", json!({ "port": port }));
            assert_eq!(world.summary("a/web"), format!("Refused [{port}, 1]"));
        }
        world.put("a/next", json!({ "port": 1 }));
        assert_eq!(world.summary("a/next"), "AddressInUse []");
        world.put("a/web", json!({ "port": 5 }));
        assert_eq!([world.summary("a/web"), world.summary("a/next")], ["Served [5]", "Served [1]"]);
    }

    #[test]
    fn a_node_that_is_stuck_on_the_old_port_keeps_it_through_a_second_change() {
        let mut world = World::with_nodes(3);
        world.grant("a", "tenants=1");
        world.put("a/web", json!({ "port": 1 }));
        world.settle();
        world.dead_agents.extend(world.nodes.keys().next().cloned());
        for spec in [json!({ "port": 2 }), json!({ "port": 2, "maxRate": 1 })] {
            world.put("a/web", spec);
            assert_eq!(world.summary("a/web"), "Pending [2, 1]");
        }
    }

    #[test]
    fn a_full_node_keeps_the_tenants_that_it_has() {
        let mut world = World::with_nodes(2);
        world.grant("a", "ports=1-999 tenants=999");
        world.put("a/oldest", json!({ "port": 1000 }));
        for port in 1..=128 {
            world.put(&format!("a/{port}"), json!({ "port": port, "nodeSelector": { "name": "0" } }));
        }
        assert_eq!(world.summary("a/128"), "Served [128]");
        world.put("a/oldest", json!({ "port": 999 }));
        assert_eq!([world.summary("a/oldest"), world.summary("a/128")], ["Refused [999]", "Served [128]"]);
        assert_eq!(world.status("a/oldest").served, "1/2");
        world.delete("a/1");
        assert_eq!(world.summary("a/oldest"), "Served [999]");
    }

    #[test]
    fn a_change_costs_two_writes_for_each_of_its_nodes_and_none_for_its_neighbours() {
        let mut world = World::with_nodes(50);
        world.grant("a", "tenants=2");
        world.put("a/web", json!({ "port": 1 }));
        world.put("a/neighbour", json!({ "port": 2 }));
        world.settle();
        world.put("a/web", json!({ "port": 3 }));
        assert_eq!(world.settle(), 2 * 50 + 2);
    }
}
