//! The provider's side: the chart's resources, roles and policies, the controller, and each node's supervisor and agent.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use pacer_build::workspace;
use pacer_rig::admin::Admin;
use pacer_rig::curl::{self, CurlExt};
use pacer_rig::kubernetes::{Cluster, Node};
use pacer_rig::netns::Namespace;
use pacer_rig::pacer::{NO_REALTIME, Pacer};
use pacer_rig::process::{CommandExt, Process, wait_for};
use pacer_rig::scratch::Scratch;
use serde_json::{Value, json};

/// The release, and its namespace.
pub(super) const RELEASE: &str = "control";
/// As a node sees it.
pub(super) const SOCKET_DIR: &str = "/sockets";
pub(super) const API: &str = "/apis/pacer.internal/v1";
const HEALTH: &str = "127.0.0.1:9465";

pub(super) struct Provider<'a> {
    pub(super) pacer: &'a Pacer,
    pub(super) scratch: &'a Scratch,
    pub(super) cluster: &'a Cluster<'a>,
    manifest: PathBuf,
    pub(super) controller: Option<Process>,
    pub(super) shapers: Vec<Shaper<'a>>,
}

pub(super) struct Shaper<'a> {
    pub(super) node: &'a Node,
    /// What stands for the node's `/`.
    pub(super) root: PathBuf,
    pub(super) admin: Admin<'a>,
    pub(super) supervisor: Process,
    pub(super) agent: Option<Process>,
}

impl<'a> Provider<'a> {
    pub(super) fn start(
        pacer: &'a Pacer,
        scratch: &'a Scratch,
        cluster: &'a Cluster<'a>,
        nodes: &'a [Node],
    ) -> Result<Self> {
        let values = format!("--set provider.enabled=true --set provider.socketDir={SOCKET_DIR}");
        let parts =
            ["crds", "rbac", "admission"].map(|part| format!("--show-only=templates/provider-{part}.yaml"));
        let mut helm = cluster.helm(&format!("template {RELEASE} --namespace {RELEASE} {values}"));
        let manifest = helm.arg(workspace::root().join("packaging/helm/pacer")).args(parts).read()?;
        let manifest = scratch.write("provider.yaml", manifest)?;
        cluster.add_namespace(RELEASE, "restricted")?;
        cluster
            .kubectl("apply --server-side --force-conflicts --warnings-as-errors --filename")
            .arg(&manifest)
            .read()?;
        for resource in ["tenants", "shapers"] {
            cluster.wait_for(&format!("{API}/{resource}"), |_| true)?;
        }
        let shaper = |node: &'a Node| {
            let root = scratch.path(&node.name);
            let admin = Admin { pacer, file: root.join("shaper.toml") };
            fs::create_dir(&root)?;
            fs::write(&admin.file, format!("socket_dir = '.{SOCKET_DIR}'\n[shaper]\n{NO_REALTIME}"))?;
            Ok(Shaper { supervisor: supervise(scratch, node, &admin)?, node, root, admin, agent: None })
        };
        let shapers = nodes.iter().map(shaper).collect::<Result<_>>()?;
        let mut provider = Self { pacer, scratch, cluster, manifest, controller: None, shapers };
        provider.start_controller()?;
        provider.start_agents().and(Ok(provider))
    }

    pub(super) fn start_controller(&mut self) -> Result<()> {
        let arguments = ["cluster", "--socket-dir", SOCKET_DIR];
        self.controller =
            Some(self.spawn(&self.cluster.host, &arguments, &self.token("controller", None)?)?);
        Ok(())
    }

    pub(super) fn start_agents(&mut self) -> Result<()> {
        for index in 0..self.shapers.len() {
            let shaper = &self.shapers[index];
            let agent = self.spawn_agent(shaper, &self.token("agent", Some(&shaper.node.name))?)?;
            self.shapers[index].agent = Some(agent);
        }
        Ok(())
    }

    pub(super) fn spawn_agent(&self, Shaper { node, root, .. }: &Shaper, token: &str) -> Result<Process> {
        let run_dir = format!("--run-dir={}/run", root.display());
        self.spawn(&node.host, &["node", "--node", &node.name, &run_dir], token)
    }

    fn spawn(&self, host: &Namespace, arguments: &[&str], token: &str) -> Result<Process> {
        let mut command = host.enter(&Command::new(self.pacer.path().with_file_name("pacer-controller")));
        command
            .args(arguments)
            .args(["--health", HEALTH])
            .env_clear()
            .env("KUBECONFIG", self.cluster.kubeconfig(token)?);
        Process::spawn(self.scratch, &format!("controller-{}", arguments[0]), &mut command)
    }

    /// Kills the controller and every agent.
    pub(super) fn kill(&mut self) -> Result<()> {
        let agents = self.shapers.iter_mut().map(|shaper| &mut shaper.agent);
        agents
            .chain([&mut self.controller])
            .filter_map(Option::take)
            .try_for_each(|mut process| process.kill())
    }

    /// A token of one of the chart's service accounts. A pod's would name its node in the same way.
    pub(super) fn token(&self, account: &str, node: Option<&str>) -> Result<String> {
        let bound = node.map(|name| json!({ "apiVersion": "v1", "kind": "Node", "name": name }));
        let path = format!("/api/v1/namespaces/{RELEASE}/serviceaccounts/{RELEASE}-{account}/token");
        let answer = self.cluster.create(&path, &json!({ "spec": { "boundObjectRef": bound } }))?;
        Ok(answer["status"]["token"].as_str().context("the API server gave no token")?.into())
    }

    /// Sends `METHOD PATH`, and returns the answer, even if that is a refusal. A patch is a JSON merge patch.
    pub(super) fn request(&self, token: &str, line: &str, body: &Value) -> Result<Value> {
        let (method, path) = line.split_once(' ').context("no method")?;
        let mut curl = self.cluster.host.enter(&curl::command());
        curl.trust(self.cluster.certificate()).args([
            "--no-fail",
            "--oauth2-bearer",
            token,
            "--request",
            method,
        ]);
        if method == "PATCH" {
            curl.args(["--header", "Content-Type: application/merge-patch+json"]);
        }
        if !body.is_null() {
            curl.args(["--json", &body.to_string()]);
        }
        Ok(serde_json::from_str(&curl.arg(format!("https://{}{path}", Cluster::API_SERVER)).read()?)?)
    }

    /// The same as the cluster's administrator, where a refusal is an error.
    pub(super) fn administer(&self, line: &str, body: &Value) -> Result<Value> {
        let answer = self.request(Cluster::ADMINISTRATOR, line, body)?;
        ensure!(answer["status"] != "Failure", "{line}: {}", answer["message"]);
        Ok(answer)
    }

    /// Makes a namespace with a grant of these `NAME=VALUE`s, besides a rate and memory.
    pub(super) fn grant(&self, namespace: &str, grant: &str) -> Result<()> {
        let metadata = json!({ "name": namespace, "annotations": annotations(grant) });
        self.cluster.create("/api/v1/namespaces", &json!({ "metadata": metadata })).map(drop)
    }

    /// Each of these takes a tenant as `NAMESPACE/NAME`.
    pub(super) fn create(&self, tenant: &str, spec: Value) -> Result<()> {
        let path = path(tenant);
        let (collection, name) = path.rsplit_once('/').context("no name")?;
        self.cluster.create(collection, &resource(name, spec)).map(drop)
    }

    pub(super) fn change(&self, tenant: &str, spec: Value) -> Result<()> {
        self.administer(&format!("PATCH {}", path(tenant)), &json!({ "spec": spec })).map(drop)
    }

    pub(super) fn delete(&self, tenant: &str) -> Result<()> {
        self.administer(&format!("DELETE {}", path(tenant)), &Value::Null).map(drop)
    }

    /// Waits until the status is about the latest spec and gives this reason, and returns it.
    pub(super) fn wait_for(&self, tenant: &str, reason: &str) -> Result<Value> {
        self.wait_for_status(tenant, |status| status["conditions"][0]["reason"] == reason)
    }

    pub(super) fn wait_for_status(&self, tenant: &str, condition: impl Fn(&Value) -> bool) -> Result<Value> {
        let holds = |it: &Value| {
            it["status"]["observedGeneration"] == it["metadata"]["generation"] && condition(&it["status"])
        };
        Ok(self.cluster.wait_for(&path(tenant), holds)?["status"].take())
    }

    /// Waits until so many shapers serve the latest spec, and returns their name for the tenant.
    pub(super) fn served(&self, tenant: &str, shapers: usize) -> Result<String> {
        let served = format!("{shapers}/{shapers}");
        let status = self.wait_for_status(tenant, |it| {
            it["conditions"][0]["status"] == "True" && it["served"] == served
        })?;
        Ok(status["id"].as_str().context("the status has no id")?.into())
    }

    /// Waits until a tenant's claim is bound, and returns the volume.
    pub(super) fn volume(&self, tenant: &str) -> Result<Value> {
        let claim =
            self.cluster.wait_for(&claim_path(tenant), |claim| claim["status"]["phase"] == "Bound")?;
        let name = claim["spec"]["volumeName"].as_str().context("the claim names no volume")?;
        self.cluster.wait_for(&format!("/api/v1/persistentvolumes/{name}"), |_| true)
    }

    /// Leaves no Tenant, volume or definition.
    pub(super) fn uninstall(mut self) -> Result<()> {
        self.administer(&format!("DELETE /api/v1/namespaces/{RELEASE}"), &Value::Null)?;
        self.kill()?;
        let own = "--selector app.kubernetes.io/managed-by=pacer-controller";
        self.cluster.kubectl(&format!("delete pvc,pv --all-namespaces --wait=false {own}")).read()?;
        self.cluster.kubectl("delete --ignore-not-found --filename").arg(&self.manifest).read().map(drop)
    }
}

impl Shaper<'_> {
    /// Kills the supervisor, and starts one that has lost its state.
    pub(super) fn replace_supervisor(&mut self, scratch: &Scratch) -> Result<()> {
        self.supervisor.kill()?;
        fs::remove_dir_all(self.root.join("state"))?;
        self.supervisor = supervise(scratch, self.node, &self.admin)?;
        Ok(())
    }

    /// The directory that a kubelet would mount for a volume.
    pub(super) fn directory(&self, volume: &Value) -> Result<PathBuf> {
        let path = volume["spec"]["hostPath"]["path"].as_str().context("the volume has no host path")?;
        Ok(self.root.join(path.trim_start_matches('/')))
    }
}

fn supervise(scratch: &Scratch, node: &Node, admin: &Admin) -> Result<Process> {
    let mut supervisor =
        Process::spawn(scratch, "shaper", &mut node.host.enter(&admin.command("shaper run")))?;
    supervisor.wait_for_line("ready").and(Ok(supervisor))
}

/// Waits until the controller or the agent on `host` answers a probe with this status.
pub(super) fn wait_for_probe(host: &Namespace, probe: &str, status: &str) -> Result<()> {
    wait_for(&format!("{probe} to be {status}"), || {
        let mut curl = host.enter(&curl::command());
        curl.args(["--no-fail", "--write-out", "%{http_code}"]).arg(format!("http://{HEALTH}/{probe}"));
        Ok(curl.read().is_ok_and(|answer| answer.ends_with(status)).then_some(()))
    })
}

pub(super) fn annotations(grant: &str) -> Value {
    let pairs = ["max-rate=5000", "memory=16Mi"]
        .into_iter()
        .chain(grant.split(' '))
        .filter_map(|it| it.split_once('='));
    pairs.map(|(name, value)| (format!("grant.pacer.internal/{name}"), value)).collect()
}

pub(super) fn resource(name: &str, spec: Value) -> Value {
    json!({ "apiVersion": "pacer.internal/v1", "kind": "Tenant", "metadata": { "name": name }, "spec": spec })
}

pub(super) fn path(tenant: &str) -> String {
    format!("{API}/namespaces/{}", tenant.replace('/', "/tenants/"))
}

pub(super) fn claim_path(tenant: &str) -> String {
    format!("/api/v1/namespaces/{}", tenant.replace('/', "/persistentvolumeclaims/pacer-"))
}
