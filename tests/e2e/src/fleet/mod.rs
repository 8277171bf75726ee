//! Pacer on Kubernetes: the chart, the image and the controller, against a real control plane with no kubelet.

pub mod replicas;

use anyhow::Result;
use pacer_rig::kubernetes::{self, Cluster, Node};
use pacer_rig::pacer::Pacer;
use pacer_rig::runner::{Group, Session, Suite, Test};
use pacer_rig::scratch::Scratch;

/// `cargo xtask test fleet`.
pub const SUITE: Suite = Suite {
    name: "fleet",
    about: "The chart, the image, the controller and replicas, on a Kubernetes control plane (needs root)",
    require,
    groups,
};

type Check = fn(&Fleet) -> Result<()>;

/// These share one cluster. Each has Kubernetes namespaces of its own, and uninstalls what is cluster-wide.
const CLUSTER_TESTS: &[(&str, Check)] = &[("cluster: pods are scheduled", smoke)];

/// What those tests share.
struct Fleet<'a> {
    pacer: &'a Pacer,
    scratch: &'a Scratch,
    cluster: Cluster<'a>,
    /// `node-a` and `node-b`.
    nodes: [Node; 2],
}

fn require() -> Result<()> {
    kubernetes::require().and_then(|()| replicas::require())
}

fn groups() -> Vec<Group> {
    vec![
        Group::with_fixture(CLUSTER_TESTS.iter().map(|(name, _)| *name), with_cluster),
        Group::serial([Test::with_pacer(
            "replicas: a rolling restart fails no request, and a lost replica only its own",
            replicas::test,
        )]),
    ]
}

fn with_cluster(pacer: &Pacer, session: &Session) -> Result<()> {
    Scratch::with(|scratch| {
        let cluster = Cluster::start(scratch)?;
        let nodes = [cluster.add_node("node-a", &[])?, cluster.add_node("node-b", &[])?];
        let fleet = Fleet { pacer, scratch, cluster, nodes };
        let failures = session.serve(|index| CLUSTER_TESTS[index].1(&fleet))?;
        anyhow::ensure!(failures == 0, "{failures} of the cluster's tests failed");
        Ok(())
    })
}

fn smoke(fleet: &Fleet) -> Result<()> {
    use pacer_rig::process::CommandExt;
    let Fleet { cluster, nodes, .. } = fleet;
    let _ = (fleet.pacer, fleet.scratch);
    cluster.add_namespace("smoke", "baseline")?;
    cluster.kubectl("create deployment web --namespace smoke --image web --replicas 2").read()?;
    let pods = cluster.scheduled_pods("smoke", "app=web", 2)?;
    anyhow::ensure!(nodes.iter().any(|node| pods[0]["spec"]["nodeName"] == node.name), "on no node");
    cluster.kubeconfig(&cluster.token(&pods[0])?).map(drop)
}
