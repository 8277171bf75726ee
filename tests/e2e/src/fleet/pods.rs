//! The chart's pods, run from the image, by the commands of `docs/operate/kubernetes.md`.

use std::fs;
use std::io::ErrorKind;
use std::net::{SocketAddr, TcpStream};
use std::thread;

use anyhow::{Context, Result, ensure};
use pacer_build::tools::{DNSMASQ, NFT};
use pacer_rig::curl::{self, CurlExt};
use pacer_rig::kubernetes::{self, Cluster, Pod, items};
use pacer_rig::netns::{Link, Namespace};
use pacer_rig::pacer::Endpoint;
use pacer_rig::process::{CommandExt, Process, wait_until};
use pacer_rig::recipe::Recipe;
use rustix::thread::CapabilitySet;
use serde_json::json;

use super::image::PAGE;
use super::{Fleet, chart};

/// In place of the page's, since a busy machine would miss its deadlines. A drain begins within the `delay` of `slow`.
const CLASSES: &str = "\
    [class.default]\ndelay = '500ms'\nspacing = '1ms'\ncells = 40\nrequest_delay = '100ms'\n\
    [class.slow]\ndelay = '1500ms'\nspacing = '1ms'\ncells = 40\nrequest_delay = '100ms'\n";

pub(super) fn tenant(fleet: &Fleet) -> Result<()> {
    let (cluster, guide) = (&fleet.cluster, fleet.guide()?);
    fs::write(guide.dir.join("classes.toml"), CLASSES)?;
    for step in
        ["create namespace demo", "label namespace demo", "keygen", "create secret", "helm install web"]
    {
        administer(fleet, &guide, step, "")?;
    }
    let mut pod =
        fleet.pod(cluster.scheduled_pods("demo", "app.kubernetes.io/instance=web", 2)?.remove(0))?.start()?;
    ensure_rights(&mut pod, "pacer", 65532, CapabilitySet::empty())?;

    let host = client_host(cluster, &pod)?;
    guide.run(&host, "pacer issue")?;
    let mut alice = guide.start(&host, "pacer connect")?;
    alice.wait_for_tunnel(1)?;
    PAGE.check(guide.command(&host, "curl")?.strict().read()?.as_bytes())?;
    let status = pod.exec("pacer", &["pacer", "status"])?;
    ensure!(status.contains("alice"), "the pod's status is: {status}");
    names_resolve(fleet, &pod)?;

    // A new key in the Secret and a revocation in the ConfigMap, under the same process.
    let bob = fleet.pacer.keygen(fleet.scratch)?;
    let patch = json!({ "stringData": { "bob.key": fs::read_to_string(&bob)? } }).to_string();
    cluster.kubectl("patch secret web-keys --namespace demo --patch").arg(patch).read()?;
    administer(fleet, &guide, "tenant.revoked", "")?;
    let deployment = cluster.wait_for("/apis/apps/v1/namespaces/demo/deployments/web", |_| true)?;
    ensure!(deployment["metadata"]["generation"] == 1, "a revocation would restart the pods");
    pod.sync_volumes()?;
    alice.process.wait_for_line("revoked")?;
    let mut connect = host.enter(&fleet.pacer.connect((Link::SERVER_V4, 7443).into(), &bob));
    let bob = fleet.pacer.dial(fleet.scratch, connect.args(["--class", "slow"]))?;

    // The application outlives the drain, and the drain outlives the exchange.
    let before = exchanges(&pod)?;
    thread::scope(|scope| {
        let request = scope.spawn(|| fetch(&host, &bob));
        wait_until("the exchange", || Ok(exchanges(&pod)? > before))?;
        pod.terminate()?;
        request.join().expect("a request does not panic")
    })?;
    cluster.helm("uninstall web --namespace demo").read().map(drop)
}

/// Runs a command of the page as the cluster's administrator, with more arguments.
fn administer(fleet: &Fleet, guide: &Recipe, step: &str, more: &str) -> Result<()> {
    let mut command = guide.command(&fleet.cluster.host, step)?;
    command.envs(fleet.cluster.environment()).args(more.split_whitespace()).read().map(drop)
}

/// A host from which the page's address leads to `pod`, by the ports of its Service.
fn client_host(cluster: &Cluster, pod: &Pod) -> Result<Namespace> {
    let service = &cluster.wait_for("/api/v1/namespaces/demo/services/web", |_| true)?["spec"];
    let mut selector = service["selector"].as_object().context("the Service selects nothing")?.iter();
    ensure!(
        selector.all(|(name, value)| pod.object["metadata"]["labels"][name] == *value),
        "it selects other pods"
    );
    let port = &service["ports"][0];
    let target = kubernetes::port(&pod.object["spec"]["containers"][0], &port["targetPort"])?;

    let (host, address) = (Namespace::new()?, Link::SERVER_V4);
    cluster.join(&host)?;
    host.ip(&format!("route add {address} dev {}", Cluster::DEVICE))?;
    let rule = format!("ip daddr {address} udp dport {} dnat to {}:{target}", port["port"], pod.address);
    let table =
        format!("table ip service {{ chain out {{ type nat hook output priority -100; {rule}; }}; }}");
    host.enter(&NFT.command()).arg(table).read().and(Ok(host))
}

fn fetch(host: &Namespace, client: &Endpoint) -> Result<()> {
    PAGE.fetch(host.open(|| TcpStream::connect(client.address))?)
}

fn exchanges(pod: &Pod) -> Result<u64> {
    let url = format!("http://{}:9464/metrics", pod.address);
    let page = pod.node.host.enter(&curl::command()).arg(url).read()?;
    let count = page.lines().find_map(|line| line.strip_prefix("pacer_serve_exchanges_total "));
    Ok(count.context("the metrics count no exchanges")?.parse()?)
}

/// Fails unless a container's process has this user and just these capabilities, and cannot write to its root.
fn ensure_rights(pod: &mut Pod, container: &str, user: u32, capabilities: CapabilitySet) -> Result<()> {
    let capabilities = capabilities.bits();
    let process = procfs::process::Process::new(pod.process(container)?.id().try_into()?)?;
    let status = process.status()?;
    let rights = (status.euid, status.capeff, status.capbnd, status.nonewprivs);
    ensure!(
        rights == (user, capabilities, Some(capabilities), Some(1)),
        "{container} has the rights {rights:x?}"
    );
    let written = fs::write(format!("/proc/{}/root/file", process.pid), "");
    ensure!(written.is_err_and(|error| error.kind() == ErrorKind::ReadOnlyFilesystem));
    Ok(())
}

/// The image has no resolver but glibc's own.
fn names_resolve(fleet: &Fleet, pod: &Pod) -> Result<()> {
    let options = format!(
        "--keep-in-foreground --conf-file=/dev/null --pid-file= --log-facility=- --no-resolv --no-hosts \
         --local=/test/ --host-record=web.test,{}",
        pod.address
    );
    let mut dnsmasq = fleet.cluster.host.enter(&DNSMASQ.command());
    let mut dnsmasq = Process::spawn(fleet.scratch, "dnsmasq", dnsmasq.args(options.split_whitespace()))?;
    dnsmasq.wait_for_line("started")?;
    let serve = "pacer serve --listen web.test:0 --to localhost:8080 --status /tmp/second.sock \
                 --key /etc/pacer/keys --classes /etc/pacer/config/classes.toml";
    let mut second = pod.spawn_beside("pacer", &serve.split_whitespace().collect::<Vec<_>>())?;
    let address: SocketAddr = second.wait_for_line("listening on ")?.parse()?;
    ensure!(address.ip() == pod.address, "web.test resolved to {address}");
    Ok(())
}

pub(super) fn provider(fleet: &Fleet) -> Result<()> {
    const GRANT: &str = "grant.pacer.internal";
    const TENANT: &str = "/apis/pacer.internal/v1/namespaces/guest/tenants/web";
    let (cluster, guide) = (&fleet.cluster, fleet.guide()?);
    let provider_pods = |component: &str, count| {
        cluster.scheduled_pods("pacer-system", &format!("app.kubernetes.io/component={component}"), count)
    };
    for step in ["create namespace pacer-system", "label namespace pacer-system", "helm install pacer"] {
        administer(fleet, &guide, step, "")?;
    }
    let controller = fleet.pod(provider_pods("controller", 1)?.remove(0))?.start()?;
    let shapers = provider_pods("shaper", 2)?.into_iter().map(|shaper| fleet.pod(shaper)?.start());
    let mut shapers = shapers.collect::<Result<Vec<_>>>()?;
    let privileges = CapabilitySet::LINUX_IMMUTABLE | CapabilitySet::SYS_NICE;
    ensure_shaper(&mut shapers[0], privileges)?;

    cluster.add_namespace("guest", "restricted")?;
    let grant = [("ports", "7443"), ("max-rate", "20000"), ("memory", "32Mi")];
    cluster
        .kubectl("annotate namespace guest")
        .args(grant.map(|(name, value)| format!("{GRANT}/{name}={value}")))
        .read()?;
    let tenant = |spec| {
        let metadata = json!({ "name": "web", "namespace": "guest" });
        cluster.apply(&json!({ "apiVersion": "pacer.internal/v1", "kind": "Tenant", "metadata": metadata, "spec": spec }))
    };
    tenant(json!({ "port": 7443 }))?;
    let key = fleet.pacer.keygen(fleet.scratch)?;
    cluster.kubectl("create secret generic web-keys --namespace guest --from-file").arg(&key).read()?;
    fs::write(guide.dir.join("classes.toml"), CLASSES)?;
    administer(
        fleet,
        &guide,
        "helm install web",
        "--namespace guest --set tenant.providerTenant=web,tenant.replicas=3",
    )?;

    // Two nodes have two sockets, so the third pod must wait.
    let guests = cluster.scheduled_pods("guest", "pacer.internal/tenant=web", 2)?;
    cluster.wait_for("/api/v1/namespaces/guest/pods", |pods| {
        let reasons =
            items(&pods["items"]).filter_map(|pod| pod["status"]["conditions"][0]["message"].as_str());
        reasons.filter(|reason| reason.contains("2 node(s) didn't match pod anti-affinity rules")).count()
            == 1
    })?;
    let node = shapers[0].node;
    let guest =
        guests.iter().find(|guest| guest["spec"]["nodeName"] == node.name).context("two share a node")?;
    let mut guest = fleet.pod(guest.clone())?.start()?;
    ensure_rights(&mut guest, "pacer", 65532, CapabilitySet::empty())?;
    let host = Namespace::new()?;
    cluster.join(&host)?;
    let request = |server| {
        let mut connect = host.enter(&fleet.pacer.connect(SocketAddr::new(server, 7443), &key));
        fetch(&host, &fleet.pacer.dial(fleet.scratch, &mut connect)?)
    };
    request(node.address).context("through the host's network")?;

    // An upgrade moves the shaper to a function and to AF_XDP. The guest's pod stays, and joins the new one.
    let resources = json!({ "intel.com/sriov_netdevice": "1" });
    let patch = json!({ "status": { "capacity": resources, "allocatable": resources } }).to_string();
    cluster.kubectl(&format!("patch node {} --subresource status --patch", node.name)).arg(patch).read()?;
    let mut upgrade = cluster.helm("upgrade pacer --namespace pacer-system --reuse-values");
    upgrade.arg(chart::directory()).arg("--values").arg(guide.dir.join("function.yaml")).read()?;
    let daemons = "/apis/apps/v1/namespaces/pacer-system/daemonsets/pacer-shaper";
    cluster.wait_for(daemons, |daemons| daemons["status"]["observedGeneration"] == 2)?;
    shapers.into_iter().try_for_each(Pod::terminate)?;
    guest.wait_for_probe("pacer", "readinessProbe", false)?;
    guest.wait_for_probe("pacer", "livenessProbe", true)?;
    let shaper = fleet.pod(provider_pods("shaper", 1)?.remove(0))?;
    let attachment = &shaper.object["metadata"]["annotations"]["k8s.v1.cni.cncf.io/networks"];
    ensure!(attachment == "pacer-vf@net1" && shaper.address != node.address, "it is {}", shaper.object);
    attach_function(shaper.network(), &host)?;
    tenant(json!({ "port": 7443, "address": Link::SERVER_V4 }))?;
    let mut shaper = shaper.start()?;
    let xdp =
        CapabilitySet::BPF | CapabilitySet::IPC_LOCK | CapabilitySet::NET_ADMIN | CapabilitySet::NET_RAW;
    ensure_shaper(&mut shaper, privileges | xdp)?;
    guest.wait_for_probe("pacer", "readinessProbe", true)?;
    request(Link::SERVER_V4).context("through the function")?;

    cluster.helm("uninstall web --namespace guest").read()?;
    guest.terminate()?;
    cluster.kubectl("delete pods --namespace guest --all --force").read()?;
    cluster.kubectl("delete tenant web --namespace guest").read()?;
    wait_until("the tenant's volume to go", || {
        Ok(cluster.get(TENANT)?.is_none() && cluster.list("/api/v1/persistentvolumes")?.is_empty())
    })?;
    // The grant would keep the port from other tests' namespaces.
    cluster
        .kubectl("annotate namespace guest")
        .args(grant.map(|(name, _)| format!("{GRANT}/{name}-")))
        .read()?;
    cluster.helm("uninstall pacer --namespace pacer-system").read()?;
    [shaper, controller].into_iter().try_for_each(Pod::terminate)?;
    let kinds =
        "clusterroles,clusterrolebindings,configmaps,daemonsets,deployments,validatingadmissionpolicies";
    let mut left = cluster.kubectl(&format!("get {kinds} --namespace pacer-system --output name"));
    wait_until("all but the guards of grants and statuses to go", || {
        let names = left.read()?;
        let names =
            names.lines().filter(|name| name.contains("pacer")).filter_map(|name| name.rsplit('/').next());
        Ok(names.eq(["pacer-grants", "pacer-statuses"]))
    })
}

/// Fails unless a provider's pod can have exclusive cores, and its shaper has just these capabilities and misses none.
fn ensure_shaper(pod: &mut Pod, capabilities: CapabilitySet) -> Result<()> {
    ensure!(
        pod.object["status"]["qosClass"] == "Guaranteed",
        "its class is {}",
        pod.object["status"]["qosClass"]
    );
    ensure_rights(pod, "shaper", 0, capabilities)?;
    ensure_rights(pod, "agent", 65532, CapabilitySet::empty())?;
    let log = pod.process("shaper")?.log()?;
    ensure!(!log.contains("CAP_LINUX_IMMUTABLE") && !log.contains("CAP_SYS_NICE"), "the shaper says: {log}");
    Ok(())
}

/// What Multus and the function's `ipam` would do, with a veth to `client`.
fn attach_function(pod: &Namespace, client: &Namespace) -> Result<()> {
    pod.ip(&format!("link add name net1 type veth peer name net1 netns {}", client.path()))?;
    for (host, address) in [(pod, Link::SERVER_V4), (client, Link::CLIENT_V4)] {
        host.ip(&format!("address add {address}/24 dev net1"))?;
        host.ip("link set dev net1 up")?;
    }
    wait_until("the link", || Ok(pod.ip("link show dev net1")?.contains("state UP")))
}
