//! Running a Pod object as a kubelet would: its own commands, users, capabilities, volumes and probes, in the kubelet's
//! order. Its resources and its seccomp profile are not applied, and nothing is restarted.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::Signal;
use rustix::thread::CapabilitySet;
use serde_json::Value;

use super::image::Image;
use super::sandbox::{Mount, Sandbox};
use super::volume::Volumes;
use super::{Cluster, Node};
use crate::curl;
use crate::netns::Namespace;
use crate::process::{CommandExt, Process, signal};

/// Images, by the names that pods give them.
pub type Images = BTreeMap<&'static str, Image>;

/// A pod on its node. Dropping it stops its containers.
pub struct Pod<'a> {
    /// In the order of their start.
    containers: Vec<(Value, Process)>,
    /// Its object.
    pub object: Value,
    /// Its node.
    pub node: &'a Node,
    /// Its address on the cluster's network.
    pub address: IpAddr,
    /// `None` if it has the node's.
    own_network: Option<Namespace>,
    cluster: &'a Cluster<'a>,
    images: &'a Images,
    volumes: Volumes<'a>,
    /// Each volume's directory, as a mount that has no target yet.
    sources: BTreeMap<String, Mount>,
}

impl<'a> Pod<'a> {
    /// Makes the network and the volumes of a scheduled pod, on its node among `nodes`.
    pub fn create(
        cluster: &'a Cluster<'a>,
        nodes: &'a [Node],
        images: &'a Images,
        object: Value,
    ) -> Result<Self> {
        let node =
            nodes.iter().find(|node| object["spec"]["nodeName"] == node.name).context("no such node")?;
        let own_network = (object["spec"]["hostNetwork"] != true).then(Namespace::new).transpose()?;
        let address = own_network.as_ref().map_or(Ok(node.address), |network| cluster.join(network))?;
        let volumes = Volumes { cluster, node_root: node.root.clone(), dir: cluster.scratch.path("volumes") };
        let (containers, sources) = Default::default();
        let mut pod =
            Self { containers, object, node, address, own_network, cluster, images, volumes, sources };
        pod.sync_volumes().and(Ok(pod))
    }

    /// Its network namespace.
    pub fn network(&self) -> &Namespace {
        self.own_network.as_ref().unwrap_or(&self.node.host)
    }

    /// Brings the files of its Secrets and ConfigMaps up to date.
    pub fn sync_volumes(&mut self) -> Result<()> {
        for volume in items(&self.object["spec"]["volumes"]) {
            let name = text(&volume["name"])?;
            let (source, read_only) =
                self.volumes.sync(&self.object, volume).with_context(|| format!("in the volume {name}"))?;
            self.sources.insert(name.into(), Mount { source, target: String::new(), read_only });
        }
        Ok(())
    }

    /// Starts its containers, and returns once each has passed its readiness and liveness probes.
    pub fn start(mut self) -> Result<Self> {
        let spec = self.object["spec"].clone();
        for container in items(&spec["initContainers"]) {
            ensure!(container["restartPolicy"] == "Always", "the rig runs no init container but a sidecar");
            self.containers.push((container.clone(), self.spawn(container)?));
            self.wait_for_probe(text(&container["name"])?, "startupProbe", true)?;
        }
        for container in items(&spec["containers"]) {
            self.containers.push((container.clone(), self.spawn(container)?));
        }
        for container in items(&spec["initContainers"]).chain(items(&spec["containers"])) {
            for probe in ["startupProbe", "readinessProbe", "livenessProbe"] {
                self.wait_for_probe(text(&container["name"])?, probe, true)?;
            }
        }
        Ok(self)
    }

    /// The first process of a container.
    pub fn process(&mut self, name: &str) -> Result<&mut Process> {
        let index = self.index(name)?;
        Ok(&mut self.containers[index].1)
    }

    /// Runs a command with a container's files and rights, as `kubectl exec` does, and returns its output.
    pub fn exec(&self, name: &str, command: &[&str]) -> Result<String> {
        let mut process = self.spawn_beside(name, command)?;
        let status = process.wait()?;
        ensure!(status.success(), "{command:?} failed ({status}): {}", process.log()?);
        process.log()
    }

    /// Like [`Self::exec`], in the background.
    pub fn spawn_beside(&self, name: &str, command: &[&str]) -> Result<Process> {
        let mut container = self.containers[self.index(name)?].0.clone();
        (container["command"], container["args"]) = (command.into(), Value::Null);
        self.spawn(&container)
    }

    /// Waits until a container's `readinessProbe`, or another, has this result. One that it lacks passes.
    pub fn wait_for_probe(&mut self, name: &str, probe: &str, passes: bool) -> Result<()> {
        let index = self.index(name)?;
        let (container, process) = &mut self.containers[index];
        let what = format!("the {probe} of {name} to {}", if passes { "pass" } else { "fail" });
        process.wait_for(&what, |_| {
            Ok((run_probe(&self.node.host, self.address, container, &container[probe])? == passes)
                .then_some(()))
        })
    }

    /// Sends SIGTERM to its containers, but not yet to its sidecars.
    pub fn begin_termination(&self) -> Result<()> {
        let mut main = self.containers.iter().filter(|(container, _)| container["restartPolicy"] != "Always");
        main.try_for_each(|(_, process)| signal(process.id(), Signal::SIGTERM))
    }

    /// Waits for those to exit with 0, stops the sidecars in reverse order, and removes the object.
    pub fn finish_termination(mut self) -> Result<()> {
        while let Some((container, mut process)) = self.containers.pop() {
            if container["restartPolicy"] == "Always" {
                signal(process.id(), Signal::SIGTERM)?;
            }
            let status = process.wait()?;
            ensure!(status.success(), "the container {} ended with {status}", container["name"]);
        }
        self.cluster.remove_pod(&self.object)
    }

    /// Both of those.
    pub fn terminate(self) -> Result<()> {
        self.begin_termination().and_then(|()| self.finish_termination())
    }

    fn index(&self, name: &str) -> Result<usize> {
        let index = self.containers.iter().position(|(container, _)| container["name"] == name);
        index.with_context(|| format!("the pod runs no container {name}"))
    }

    fn spawn(&self, container: &Value) -> Result<Process> {
        let image = text(&container["image"])?;
        let image = self.images.get(image).with_context(|| format!("there is no image {image}"))?;
        let (name, command) = (text(&container["name"])?, self.command(container, image)?);
        self.sandbox(container, image)?.spawn(self.cluster.scratch, self.network(), name, command)
    }

    fn command(&self, container: &Value, image: &Image) -> Result<Command> {
        let mut variables = BTreeMap::from([
            ("KUBERNETES_SERVICE_HOST", Cluster::API_SERVER.ip().to_string()),
            ("KUBERNETES_SERVICE_PORT", Cluster::API_SERVER.port().to_string()),
        ]);
        for variable in items(&container["env"]) {
            let value = text(&variable["value"])
                .or_else(|_| field(&self.object, &variable["valueFrom"]["fieldRef"]))?;
            variables.insert(text(&variable["name"])?, value.into());
        }
        let expand = |word: &Value| {
            let word = word.as_str().unwrap_or_default().to_owned();
            variables.iter().fold(word, |word, (name, value)| word.replace(&format!("$({name})"), value))
        };
        let [command, args] =
            ["command", "args"].map(|list| items(&container[list]).map(expand).collect::<Vec<_>>());
        let words = match (command.is_empty(), args.is_empty()) {
            (true, true) => [&image.config.entrypoint[..], &image.config.cmd].concat(),
            (true, false) => [&image.config.entrypoint[..], &args].concat(),
            (false, _) => [command, args].concat(),
        };
        let mut command = Command::new(words.first().context("the container has no command")?);
        command.args(&words[1..]).env_clear();
        command.envs(image.config.env.iter().filter_map(|variable| variable.split_once('='))).envs(variables);
        Ok(command)
    }

    fn sandbox<'i>(&self, container: &Value, image: &'i Image) -> Result<Sandbox<'i>> {
        let (own, shared) = (&container["securityContext"], &self.object["spec"]["securityContext"]);
        let setting = |name: &str| own.get(name).unwrap_or(&shared[name]);
        let (user, group) = image.config.user.split_once(':').context("the image names no user and group")?;
        let user = id(setting("runAsUser")).unwrap_or(user.parse()?);
        ensure!(user != 0 || *setting("runAsNonRoot") != true, "the container would run as root");

        ensure!(own["capabilities"]["drop"][0] == "ALL", "the rig has no default capabilities: drop ALL");
        let capability =
            |name| CapabilitySet::from_name(text(name)?).with_context(|| format!("no capability {name}"));

        let resolver = format!("nameserver {}\n", Cluster::API_SERVER.ip());
        let mut mounts = Vec::new();
        for (target, contents) in [("/etc/hosts", "127.0.0.1 localhost\n"), ("/etc/resolv.conf", &resolver)] {
            let source = self.cluster.scratch.write("etc", contents)?;
            mounts.push(Mount { source, target: target.into(), read_only: true });
        }
        for mount in items(&container["volumeMounts"]) {
            ensure!(mount["subPath"].is_null(), "a kubelet never updates a subPath, and the rig has none");
            let Mount { source, read_only, .. } = self.sources[text(&mount["name"])?].clone();
            let (target, read_only) =
                (text(&mount["mountPath"])?.into(), read_only || mount["readOnly"] == true);
            mounts.push(Mount { source, target, read_only });
        }
        Ok(Sandbox {
            root: &image.root,
            read_only: own["readOnlyRootFilesystem"] == true,
            mounts,
            user,
            group: id(setting("runAsGroup")).unwrap_or(group.parse()?),
            more_groups: id(&shared["fsGroup"]).into_iter().collect(),
            capabilities: items(&own["capabilities"]["add"]).map(capability).collect::<Result<_>>()?,
            no_new_privileges: own["allowPrivilegeEscalation"] == false,
        })
    }
}

/// Probes a container from its node.
fn run_probe(node: &Namespace, address: IpAddr, container: &Value, probe: &Value) -> Result<bool> {
    let target = |action: &Value| port(container, &action["port"]).map(|port| SocketAddr::new(address, port));
    if let Some(action) = probe.get("httpGet") {
        let url = format!("http://{}{}", target(action)?, text(&action["path"])?);
        Ok(node.enter(&curl::command()).arg(url).read().is_ok())
    } else if let Some(action) = probe.get("tcpSocket") {
        let target = target(action)?;
        Ok(node.open(|| TcpStream::connect(target)).is_ok())
    } else if probe.is_null() {
        Ok(true)
    } else {
        bail!("the rig cannot run the probe {probe}")
    }
}

/// The number of a container's port, given its number or its name.
pub fn port(container: &Value, port: &Value) -> Result<u16> {
    let named = items(&container["ports"]).find(|other| other["name"] == *port);
    let number = named.map_or(port, |named| &named["containerPort"]);
    serde_json::from_value(number.clone()).with_context(|| format!("the container has no port {port}"))
}

/// What a `fieldRef` selects in a pod.
pub(super) fn field<'v>(pod: &'v Value, reference: &Value) -> Result<&'v str> {
    text(text(&reference["fieldPath"])?.split('.').fold(pod, |value, name| &value[name]))
}

/// The items of a list, which may be absent.
pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

pub(super) fn text(value: &Value) -> Result<&str> {
    value.as_str().with_context(|| format!("{value} is no text"))
}

pub(super) fn id(value: &Value) -> Option<u32> {
    value.as_u64()?.try_into().ok()
}
