//! Sums up a tenant's state in its status.

use std::fmt::Display;

use k8s_openapi::jiff::Timestamp;

use super::admission::Admitted;
use super::placement::Placed;
use crate::resource::{Condition, NodeStatus, Revision, TenantStatus};

/// This keeps the object well within etcd's limit, whatever the messages.
const MAX_NODES: usize = 1000;

/// Why a tenant is not ready. The names are those in its condition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Reason {
    InvalidSpec,
    InvalidGrant,
    NotGranted,
    AddressInUse,
    NoParent,
    NoNodes,
    Refused,
    NoVolume,
    Pending,
}

#[derive(Clone, Debug)]
pub(super) struct Problem {
    reason: Reason,
    message: String,
}

impl Reason {
    pub(super) fn because(self, message: impl Display) -> Problem {
        Problem { reason: self, message: message.to_string() }
    }
}

pub(super) fn summarize(
    tenant: &Admitted<'_>,
    nodes: &[Placed<'_>],
    volume: Option<Problem>,
    now: Timestamp,
) -> TenantStatus {
    let wanted =
        tenant.accepted.first().map(|settings| Revision::of(&settings.table(tenant.parent.as_ref())));
    let mut nodes: Vec<_> = nodes.iter().map(|node| (node, problem_at(node, wanted.as_ref()))).collect();
    nodes.sort_by_key(|(_, problem)| problem.map_or(2, |(reason, _)| u8::from(reason == Reason::Pending)));
    let at_nodes = match nodes.first() {
        None => Some(Reason::NoNodes.because("no node that it selects has a shaper")),
        Some((first, problem)) => {
            problem.map(|(reason, message)| reason.because(format!("{}: {message}", first.node)))
        }
    };
    let problems = [tenant.refusal.clone(), at_nodes, volume].into_iter().flatten();
    let (status, reason, message) = match problems.min_by_key(|problem| problem.reason == Reason::Pending) {
        Some(Problem { reason, message }) => ("False", format!("{reason:?}"), message),
        None => ("True", "Served".into(), "every selected shaper serves it".into()),
    };
    let unchanged = tenant.tenant.status.conditions.first().filter(|earlier| earlier.status == status);
    let since = unchanged.map_or_else(|| format!("{now:.0}"), |earlier| earlier.last_transition_time.clone());
    let address = |node: &Placed<'_>| node.outcome.and_then(|outcome| outcome.address.clone());
    let entry = |(node, problem): &(&Placed<'_>, Option<(Reason, &str)>)| NodeStatus {
        name: node.node.into(),
        address: address(node),
        message: problem.map(|(_, message)| message.into()),
    };
    let observed_generation = tenant.tenant.generation;
    TenantStatus {
        observed_generation,
        conditions: vec![Condition {
            r#type: "Ready".into(),
            status: status.into(),
            reason,
            message,
            observed_generation,
            last_transition_time: since,
        }],
        id: Some(tenant.id.clone()),
        served: format!("{}/{}", nodes.iter().filter_map(|(node, _)| address(node)).count(), nodes.len()),
        accepted: tenant.accepted.clone(),
        nodes: nodes.iter().take(MAX_NODES).map(entry).collect(),
    }
}

/// Why a node does not serve the `wanted` settings.
fn problem_at<'a>(node: &Placed<'a>, wanted: Option<&Revision>) -> Option<(Reason, &'a str)> {
    if !node.has_room {
        return Some((Reason::Refused, "the shaper has as many tenants as it can"));
    }
    let outcome = node.outcome.filter(|outcome| Some(&outcome.wanted) == wanted);
    match outcome.map(|outcome| (outcome.serving.as_ref(), &outcome.message)) {
        Some((serving, _)) if serving == wanted => None,
        Some((_, Some(message))) => Some((Reason::Refused, message)),
        _ => Some((Reason::Pending, "its agent has yet to report")),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::cluster::fixtures::World;
    use crate::mirror::Key;

    #[test]
    fn a_status_is_bounded_and_shows_trouble_first() {
        let mut world = World::with_nodes(MAX_NODES + 1);
        world.grant("a", "");
        world.put("a/web", json!({ "port": 1 }));
        world.settle();
        world.dead_agents = vec![Key::global("999")];
        world.put("a/web", json!({ "port": 2 }));
        assert_eq!(world.summary("a/web"), "Pending [2, 1]");
        let status = world.status("a/web");
        assert_eq!((status.nodes.len(), status.nodes[0].name.as_str()), (MAX_NODES, "999"));
        world.nodes.remove(&Key::global("999"));
        assert_eq!(world.summary("a/web"), "Served [2]");
        assert_eq!((world.status("a/web").served.as_str(), world.shapers.len()), ("1000/1000", 1000));
    }

    #[test]
    fn a_node_on_which_no_agent_has_run_does_not_count() {
        let mut world = World::with_nodes(2);
        world.dead_agents = vec![Key::global("0"), Key::global("1")];
        world.grant("a", "");
        world.put("a/web", json!({ "port": 1 }));
        assert_eq!(world.summary("a/web"), "NoNodes [1]");
        world.dead_agents.pop();
        assert_eq!(world.summary("a/web"), "Served [1]");
    }
}
