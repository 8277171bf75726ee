//! Pacer on Kubernetes: the chart, the image and the controller, against a real control plane with no kubelet.

mod chart;
mod controller;
mod image;
mod pods;
pub mod replicas;

use std::os::unix::fs::symlink;
use std::thread;

use anyhow::{Result, ensure};
use pacer_build::tools::{self, DNSMASQ, NFT};
use pacer_build::{package, workspace};
use pacer_rig::kubernetes::{self, Cluster, Images, Node, Pod};
use pacer_rig::pacer::Pacer;
use pacer_rig::recipe::Recipe;
use pacer_rig::runner::{Group, Session, Suite, Test};
use pacer_rig::scratch::Scratch;
use serde_json::Value;

pub use self::controller::bench;

/// `cargo xtask test fleet`.
pub const SUITE: Suite = Suite {
    name: "fleet",
    about: "The chart, the image, the controller and replicas, on a Kubernetes control plane (needs root)",
    require,
    groups,
};

type Check = fn(&Fleet) -> Result<()>;

/// These share one cluster. Each has Kubernetes namespaces of its own, and uninstalls what is cluster-wide.
const CLUSTER_TESTS: &[(&str, Check)] = &[
    ("image: it is reproducible, has no shell, and is not root", |fleet| image::reproducible(fleet.scratch)),
    ("chart: bad values are refused with their name", chart::bad_values),
    ("chart: it installs, upgrades and uninstalls", chart::lifecycle),
    ("chart: a parent chart can run its pod", chart::as_dependency),
    ("pods: a tenant's carries a request, follows its files and drains", pods::tenant),
    ("pods: a provider's serve a tenant's, on the host's network and on a function", pods::provider),
    ("controller: two shapers follow their Tenants, and no namespace takes another's", controller::check),
];

/// What those tests share.
struct Fleet<'a> {
    pacer: &'a Pacer,
    scratch: &'a Scratch,
    cluster: Cluster<'a>,
    /// `node-a` and `node-b`.
    nodes: [Node; 2],
    images: Images,
}

impl Fleet<'_> {
    /// The commands and the files of `docs/operate/kubernetes.md`.
    fn guide(&self) -> Result<Recipe<'_>> {
        let mut guide = Recipe::open_page("docs/operate/kubernetes.md".into(), self.pacer, self.scratch)?;
        guide.programs.push(kubernetes::programs());
        symlink(workspace::root().join("packaging"), guide.dir.join("packaging"))?;
        Ok(guide)
    }

    /// Prepares a scheduled pod, whose images have the names on that page.
    fn pod(&self, object: Value) -> Result<Pod<'_>> {
        Pod::create(&self.cluster, &self.nodes, &self.images, object)
    }
}

fn require() -> Result<()> {
    package::require()?;
    tools::require(&[DNSMASQ, NFT])?;
    replicas::require()?;
    kubernetes::require()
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
        let (cluster, images) = thread::scope(|scope| {
            let images = scope.spawn(|| image::of_the_guide(pacer, scratch));
            anyhow::Ok((Cluster::start(scratch)?, images.join().expect("a build does not panic")?))
        })?;
        let nodes = [cluster.add_node("node-a", &[])?, cluster.add_node("node-b", &[])?];
        let fleet = Fleet { pacer, scratch, cluster, nodes, images };
        let failures = session.serve(|index| CLUSTER_TESTS[index].1(&fleet))?;
        ensure!(failures == 0, "{failures} of the cluster's tests failed");
        Ok(())
    })
}
