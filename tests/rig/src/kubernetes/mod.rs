//! A Kubernetes control plane in a network namespace of its own: etcd, the API server, the controller manager and the
//! scheduler.
//!
//! There is no kubelet, which would take over the machine's cgroups. So workloads get their pods, pods pass admission
//! and are bound to [`Node`]s, and claims bind, but a pod starts only when a test runs it as a [`Pod`].

mod control_plane;
mod image;
mod pod;
mod sandbox;
mod volume;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU8, Ordering};

use anyhow::{Context, Result, ensure};
use pacer_build::tools::{self, BUSYBOX, CURL, IP, NSENTER, OPENSSL, SKOPEO, UMOCI};
use serde_json::{Value, json};

use self::control_plane::ControlPlane;
pub use self::image::{Image, ImageConfig};
use self::pod::text;
pub use self::pod::{Images, Pod, items, port};
use crate::curl::{self, CurlExt};
use crate::netns::Namespace;
use crate::process::{CommandExt, wait_for, wait_until};
use crate::scratch::Scratch;

/// Where `.ci/run` installs conda-forge's builds. Debian has no API server.
const PREFIX: &str = "/opt/pacer-test-kubernetes";
const PROGRAMS: [&str; 6] =
    ["etcd", "helm", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubectl"];
const BRIDGE: &str = "cluster0";

/// Fails, and says what to install, unless a [`Cluster`] can start.
pub fn require() -> Result<()> {
    ensure!(
        PROGRAMS.iter().all(|name| programs().join(name).is_file()),
        "Kubernetes is not installed. Run: micromamba create --prefix {PREFIX} --channel conda-forge \
         etcd kubernetes-helm=4 kubernetes-client=1.34 kubernetes-server=1.34"
    );
    tools::require(&[BUSYBOX, CURL, IP, NSENTER, OPENSSL, SKOPEO, UMOCI])?;
    crate::require_root()
}

/// The directory that has `kubectl` and `helm`.
pub fn programs() -> PathBuf {
    Path::new(PREFIX).join("bin")
}

fn program(name: &str) -> Command {
    Command::new(programs().join(name))
}

/// A running control plane, with RBAC, service-account tokens and the default admission plugins.
pub struct Cluster<'a> {
    control_plane: ControlPlane,
    /// The control plane's host. It reaches every host that has [joined](Self::join).
    pub host: Namespace,
    scratch: &'a Scratch,
    /// The home of `kubectl` and `helm`, which keep caches there.
    home: PathBuf,
    next_host: AtomicU8,
}

/// A host on the cluster's network, and its Node object.
pub struct Node {
    /// The object's name.
    pub name: String,
    /// Its network namespace.
    pub host: Namespace,
    /// Its address, on [`Cluster::DEVICE`].
    pub address: IpAddr,
    /// Stands for the root of its file system, in its pods' `hostPath` volumes.
    pub root: PathBuf,
}

impl<'a> Cluster<'a> {
    /// Where every host reaches the API server. Hosts get addresses from `.2` up in this /24, and those from `.100` up
    /// are free for tests.
    pub const API_SERVER: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(198, 18, 0, 1)), 6443);
    /// The name of each joined host's device.
    pub const DEVICE: &'static str = "eth0";
    /// The administrator's bearer token.
    pub const ADMINISTRATOR: &'static str = control_plane::TOKEN;

    /// Returns once workloads get their pods.
    pub fn start(scratch: &'a Scratch) -> Result<Self> {
        let host = Namespace::new()?;
        host.ip(&format!("link add name {BRIDGE} address 02:00:00:00:01:01 type bridge"))?;
        host.ip(&format!("address add {}/24 dev {BRIDGE}", Self::API_SERVER.ip()))?;
        host.ip(&format!("link set dev {BRIDGE} up"))?;
        let control_plane = ControlPlane::start(scratch, &host)?;
        let cluster = Self { control_plane, host, scratch, home: scratch.path("home"), next_host: 2.into() };
        cluster.wait_for_namespace("default").and(Ok(cluster))
    }

    /// The file of the certificate that the API server's is verified against.
    pub fn certificate(&self) -> &Path {
        &self.control_plane.certificate
    }

    /// The variables that give `kubectl` and `helm` the administrator's credentials, and none of the user's settings.
    pub fn environment(&self) -> [(&str, &Path); 2] {
        [("HOME", &self.home), ("KUBECONFIG", &self.control_plane.kubeconfig)]
    }

    fn administer(&self, name: &str, arguments: &str) -> Command {
        let mut command = self.host.enter(&program(name));
        command.args(arguments.split_whitespace()).env_clear().envs(self.environment());
        command
    }

    /// The administrator's `kubectl`, with arguments that spaces separate. Add `--as` to act as another.
    pub fn kubectl(&self, arguments: &str) -> Command {
        self.administer("kubectl", arguments)
    }

    /// The administrator's `helm`, with arguments that spaces separate.
    pub fn helm(&self, arguments: &str) -> Command {
        self.administer("helm", arguments)
    }

    /// The `kubectl` that creates or changes an object.
    pub fn applying(&self, object: &Value) -> Result<Command> {
        let mut command = self.kubectl("apply --server-side --force-conflicts --validate=strict --filename");
        command.arg(self.scratch.write("object.json", object.to_string())?);
        Ok(command)
    }

    /// Runs that command.
    pub fn apply(&self, object: &Value) -> Result<()> {
        self.applying(object)?.read().map(drop)
    }

    /// The object or the list at a path such as `/api/v1/namespaces/default/pods`, or `None` if there is none. It costs
    /// a tenth of a `kubectl`, so poll with this.
    pub fn get(&self, path: &str) -> Result<Option<Value>> {
        let answer: Value = serde_json::from_str(&self.request(path).arg("--no-fail").read()?)?;
        if answer["kind"] != "Status" {
            return Ok(Some(answer));
        }
        ensure!(answer["reason"] == "NotFound", "cannot get {path}: {}", answer["message"]);
        Ok(None)
    }

    /// The items of the list at `path`.
    pub fn list(&self, path: &str) -> Result<Vec<Value>> {
        let mut list = self.get(path)?.with_context(|| format!("there is no {path}"))?;
        Ok(serde_json::from_value(list["items"].take())?)
    }

    /// Waits until the object at `path` exists and `condition` holds for it, and returns it.
    pub fn wait_for(&self, path: &str, condition: impl Fn(&Value) -> bool) -> Result<Value> {
        let mut last = Value::Null;
        let found = wait_for(path, || {
            last = self.get(path)?.unwrap_or_default();
            Ok((!last.is_null() && condition(&last)).then(|| last.clone()))
        });
        found.with_context(|| format!("it was last {last}"))
    }

    /// Creates an object in the collection at `path`, and returns what the API server made of it.
    pub fn create(&self, path: &str, object: &Value) -> Result<Value> {
        let mut request = self.request(path);
        let answer = request.args(["--no-fail", "--json", &object.to_string()]).read()?;
        let answer: Value = serde_json::from_str(&answer)?;
        ensure!(answer["status"] != "Failure", "cannot create in {path}: {}", answer["message"]);
        Ok(answer)
    }

    fn request(&self, path: &str) -> Command {
        let mut curl = self.host.enter(&curl::command());
        curl.trust(self.certificate()).args(["--oauth2-bearer", control_plane::TOKEN]);
        curl.arg(format!("https://{}{path}", Self::API_SERVER));
        curl
    }

    /// Creates a Kubernetes namespace that enforces this Pod Security Standard: `restricted`, `baseline` or `privileged`.
    pub fn add_namespace(&self, name: &str, standard: &str) -> Result<()> {
        let labels = json!({ "pod-security.kubernetes.io/enforce": standard });
        self.create("/api/v1/namespaces", &json!({ "metadata": { "name": name, "labels": labels } }))?;
        self.wait_for_namespace(name)
    }

    /// No pod is admitted to a namespace before it has its service account.
    fn wait_for_namespace(&self, name: &str) -> Result<()> {
        self.wait_for(&format!("/api/v1/namespaces/{name}/serviceaccounts/default"), |_| true).map(drop)
    }

    /// Links a host to the cluster's network, and returns its address there.
    pub fn join(&self, host: &Namespace) -> Result<IpAddr> {
        let (number, device) = (self.next_host.fetch_add(1, Ordering::Relaxed), Self::DEVICE);
        let address = Ipv4Addr::new(198, 18, 0, number);
        let peer = format!("peer name {device} netns {}", host.path());
        self.host.ip(&format!("link add name port{number} master {BRIDGE} up type veth {peer}"))?;
        host.ip(&format!("address add {address}/24 dev {device}"))?;
        host.ip(&format!("link set dev {device} up"))?;
        wait_until("the link", || Ok(host.ip(&format!("link show dev {device}"))?.contains("state UP")))?;
        Ok(address.into())
    }

    /// Joins a new host, and registers it as a ready Linux node with room for any pod and these further labels.
    pub fn add_node(&self, name: &str, labels: &[(&str, &str)]) -> Result<Node> {
        let host = Namespace::new()?;
        let address = self.join(&host)?;
        let standard = [("kubernetes.io/hostname", name), ("kubernetes.io/os", "linux")];
        let labels: Value = standard.iter().chain(labels).copied().collect();
        let resources = json!({ "cpu": "64", "memory": "256Gi", "pods": "110" });
        let status = json!({
            "addresses": [{ "type": "InternalIP", "address": address }],
            "capacity": resources,
            "allocatable": resources,
            "conditions": [{ "type": "Ready", "status": "True" }],
        });
        self.create(
            "/api/v1/nodes",
            &json!({ "metadata": { "name": name, "labels": labels }, "status": status }),
        )?;
        Ok(Node { name: name.into(), host, address, root: self.scratch.path(name) })
    }

    /// A token of a pod's service account, as a kubelet would get for it. It names the pod and its node.
    pub fn token(&self, pod: &Value) -> Result<String> {
        let (namespace, account) =
            (text(&pod["metadata"]["namespace"])?, text(&pod["spec"]["serviceAccountName"])?);
        let bound = json!({ "apiVersion": "v1", "kind": "Pod", "name": pod["metadata"]["name"] });
        let path = format!("/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token");
        let answer = self.create(&path, &json!({ "spec": { "boundObjectRef": bound } }))?;
        Ok(answer["status"]["token"].as_str().context("the API server gave no token")?.into())
    }

    /// Removes a pod's object at once. Otherwise it would wait for a kubelet to say that it has stopped.
    pub fn remove_pod(&self, pod: &Value) -> Result<()> {
        let (namespace, name) = (text(&pod["metadata"]["namespace"])?, text(&pod["metadata"]["name"])?);
        let mut request =
            self.request(&format!("/api/v1/namespaces/{namespace}/pods/{name}?gracePeriodSeconds=0"));
        request.args(["--request", "DELETE"]).read().map(drop)
    }

    /// Writes a kubeconfig for the bearer of `token`, and returns its path.
    pub fn kubeconfig(&self, token: &str) -> Result<PathBuf> {
        control_plane::write_kubeconfig(self.scratch, self.certificate(), token)
    }

    /// Waits until exactly `count` pods of a namespace match a label selector, are bound to nodes and are not being
    /// deleted, and returns them.
    pub fn scheduled_pods(&self, namespace: &str, selector: &str, count: usize) -> Result<Vec<Value>> {
        let path = format!("/api/v1/namespaces/{namespace}/pods?labelSelector={selector}");
        let is_scheduled = |pod: &Value| {
            pod["spec"]["nodeName"].is_string() && pod["metadata"]["deletionTimestamp"].is_null()
        };
        let found = wait_for(&format!("{count} pods at {path}"), || {
            let pods: Vec<_> = self.list(&path)?.into_iter().filter(is_scheduled).collect();
            Ok((pods.len() == count).then_some(pods))
        });
        found.with_context(|| {
            let mut events = self.kubectl(&format!("events --types=Warning --namespace {namespace}"));
            events.read().unwrap_or_default()
        })
    }
}
