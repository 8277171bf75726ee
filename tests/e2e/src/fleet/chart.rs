//! What the chart makes of good and bad values.

use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use pacer_build::workspace;
use pacer_rig::kubernetes::items;
use pacer_rig::process::{CommandExt, wait_until};
use serde_json::{Value, json};

use super::Fleet;

/// A change to good values, and what its refusal must name.
const BAD_VALUES: &[(&str, &str)] = &[
    ("tenants.enabled=true", "'tenants'"),
    ("tenant.replica=3", "'replica'"),
    ("tenant.replicas=many", "/tenant/replicas"),
    ("tenant.service.port=70000", "/tenant/service/port"),
    ("tenant.drainSeconds=null", "'drainSeconds'"),
    ("tenant.memory=512m", "/tenant/memory"),
    ("tenant.shaper.epoch=250", "/tenant/shaper/epoch"),
    ("tenant.shaper.core=3", "'core'"),
    ("tenant.revoked={alice#1}", "/tenant/revoked/0"),
    ("tenant.autoscaling.targets.cpu=80", "'cpu'"),
    ("image.repository=example.com/pacer:1", "/image/repository"),
    ("provider.socketDir=/run/../etc", "/provider/socketDir"),
    ("tenant.enabled=false,provider.enabled=false", "tenant.enabled"),
    ("tenant.keySecret=", "tenant.keySecret"),
    ("tenant.classes=", "tenant.classes"),
    ("tenant.classes=[Shaper]", "tenant.shaper"),
    ("tenant.files.revoked=bob", "tenant.files"),
    ("tenant.drainSeconds=36", "tenant.terminationGracePeriodSeconds"),
    ("tenant.port=9464", "tenant.port"),
    ("tenant.initContainers[0].name=pacer,tenant.initContainers[0].image=a", "tenant.initContainers[0].name"),
    ("tenant.containers[0].name=pacer", "tenant.containers[0].name"),
    ("tenant.containers[0].ports[0].hostPort=80", "tenant.containers[0].ports"),
    ("tenant.exclusiveCores=1", "tenant.containers[0].resources.limits.cpu"),
    ("tenant.providerTenant=web,tenant.shaper.spin=false", "tenant.shaper"),
    ("tenant.shaper.xdp=eth0", "tenant.shaper.xdp"),
    ("tenant.autoscaling.enabled=true", "tenant.autoscaling.targets"),
    (
        "tenant.autoscaling.enabled=true,tenant.autoscaling.targets.tunnels=9,tenant.replicas=11",
        "maxReplicas",
    ),
    ("provider.virtualFunction.network=vf", "provider.virtualFunction.resource"),
    ("provider.agentPort=9464", "provider.agentPort"),
    ("provider.stateDir=/run", "provider.stateDir"),
];

/// The kinds of a tenant's objects.
const KINDS: &str =
    "configmaps,deployments,horizontalpodautoscalers,networkpolicies,poddisruptionbudgets,services";

pub(super) fn directory() -> PathBuf {
    workspace::root().join("packaging/helm/pacer")
}

/// The least that a tenant needs.
fn tenant() -> Value {
    json!({
        "enabled": true,
        "keySecret": "keys",
        "classes": "[class.default]\ndelay = '20ms'\nspacing = '1ms'\ncells = 40\n",
        "containers": [{ "name": "site", "image": "site" }],
    })
}

/// `helm`, with the chart and these values after its arguments.
fn helm(fleet: &Fleet, arguments: &str, values: &Value) -> Result<Command> {
    let mut helm = fleet.cluster.helm(arguments);
    helm.arg(directory()).arg("--values").arg(fleet.scratch.write("values.json", values.to_string())?);
    Ok(helm)
}

pub(super) fn bad_values(fleet: &Fleet) -> Result<()> {
    let good = json!({ "tenant": tenant(), "provider": { "enabled": true } });
    helm(fleet, "lint --strict --kube-version 1.33", &good)?.read()?;
    let refuse = |(change, name): &(&str, &str)| {
        let output =
            helm(fleet, "template --kube-version 1.33 web", &good)?.args(["--set", change]).output()?;
        let message = String::from_utf8_lossy(&output.stderr);
        ensure!(
            !output.status.success() && message.contains(name),
            "{change} drew no word of {name}: {message}"
        );
        Ok(())
    };
    let (first, second) = BAD_VALUES.split_at(BAD_VALUES.len() / 2);
    thread::scope(|scope| {
        let other = scope.spawn(|| first.iter().try_for_each(refuse));
        second.iter().try_for_each(refuse).and(other.join().expect("a check does not panic"))
    })?;

    let utf16: Vec<_> = "\u{feff}[class.default]\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    let file = format!("--set-file=tenant.classes={}", fleet.scratch.write("classes.toml", utf16)?.display());
    let refusal = helm(fleet, "template --kube-version 1.33 web", &good)?.arg(file).read();
    ensure!(refusal.is_err_and(|error| error.to_string().contains("tenant.classes is in UTF-16")));
    Ok(())
}

pub(super) fn lifecycle(fleet: &Fleet) -> Result<()> {
    let cluster = &fleet.cluster;
    let objects = || -> Result<Vec<Value>> {
        let get =
            format!("get {KINDS} --namespace cycle --selector app.kubernetes.io/instance=web --output json");
        Ok(items(&serde_json::from_str::<Value>(&cluster.kubectl(&get).read()?)?["items"]).cloned().collect())
    };
    let find = |objects: &[Value], kind: &str| {
        objects
            .iter()
            .find(|object| object["kind"] == kind)
            .cloned()
            .with_context(|| format!("there is no {kind}"))
    };
    cluster.add_namespace("cycle", "restricted")?;
    let mut values = json!({ "tenant": tenant() });
    helm(fleet, "install web --namespace cycle", &values)?.read()?;

    let pods = cluster.scheduled_pods("cycle", "app.kubernetes.io/instance=web", 2)?;
    let serve = &pods[0]["spec"]["containers"][0];
    ensure!(
        serve["image"] == concat!("localhost/pacer:", env!("CARGO_PKG_VERSION")),
        "it runs {}",
        serve["image"]
    );
    ensure!(serve["resources"]["limits"]["cpu"].is_null(), "a CPU quota would stop the shaper");
    ensure!(seconds_until_unready(serve) > 25, "kube-proxy would drop the flows of a pod that drains");
    let installed = objects()?;
    let policy = &find(&installed, "NetworkPolicy")?["spec"];
    let closed = json!({
        "podSelector": find(&installed, "Deployment")?["spec"]["selector"],
        "policyTypes": ["Ingress", "Egress"],
        "ingress": [{ "ports": [{ "protocol": "UDP", "port": 7443 }] }],
    });
    ensure!(*policy == closed, "the policy is {policy}");

    let refusal = helm(fleet, "upgrade web --namespace cycle --set tenant.drainSeconds=60", &values)?.read();
    ensure!(refusal.is_err_and(|error| error.to_string().contains("tenant.terminationGracePeriodSeconds")));

    // Every option at once, with text that would break out of unquoted YAML.
    let hostile = "a: {{ b }}\n---\n\"c\" # d";
    let scrapers = json!([{ "namespaceSelector": { "matchLabels": { "team": "monitoring" } } }]);
    let site =
        json!({ "name": "site", "image": "site", "resources": { "limits": { "cpu": 1, "memory": "1Gi" } } });
    let options = json!({
        "initContainers": [{ "name": "migrate", "image": "site", "resources": site["resources"] }],
        "containers": [site],
        "exclusiveCores": 2,
        "drainSeconds": 61,
        "terminationGracePeriodSeconds": 70,
        "maxUnavailable": "25%",
        "shaper": { "renew_packets": 1_048_576, "epoch": "500us" },
        "files": { "map.toml": hostile },
        "extraArgs": [hostile],
        "podAnnotations": { "note": hostile },
        "service": { "tcpPort": 443 },
        "autoscaling": { "enabled": true, "targets": { "exchangesPerSecond": 200, "cellsPerSecond": 1_000_000 } },
        "networkPolicy": { "scrapers": scrapers },
    });
    options
        .as_object()
        .into_iter()
        .flatten()
        .for_each(|(name, value)| values["tenant"][name] = value.clone());
    helm(fleet, "upgrade web --namespace cycle", &values)?.read()?;

    let is_new = |pod: &&Value| pod["metadata"]["annotations"]["note"] == hostile;
    let path = "/api/v1/namespaces/cycle/pods";
    let pods = cluster.wait_for(path, |pods| items(&pods["items"]).any(|pod| is_new(&pod)))?;
    let pod = items(&pods["items"]).find(is_new).context("the new pod has gone")?;
    let serve = &pod["spec"]["containers"][0];
    ensure!(
        pod["status"]["qosClass"] == "Guaranteed" && serve["resources"]["limits"]["cpu"] == "3",
        "it is {pod}"
    );
    ensure!(items(&serve["args"]).any(|argument| argument == hostile) && seconds_until_unready(serve) > 61);
    let order =
        items(&pod["spec"]["initContainers"]).map(|each| json!([each["name"], each["restartPolicy"]]));
    ensure!(order.collect::<Value>() == json!([["migrate", null], ["site", "Always"]]), "it is {pod}");
    let upgraded = objects()?;
    let files = &find(&upgraded, "ConfigMap")?["data"];
    let table =
        "[shaper]\ncores = \"last 2\"\nepoch = \"500us\"\nheartbeat = \"500ms\"\nrenew_packets = 1048576\n";
    let has_table = files["classes.toml"].as_str().is_some_and(|text| text.ends_with(table));
    ensure!(has_table && files["map.toml"] == hostile, "its files are {files}");
    let policy = &find(&upgraded, "NetworkPolicy")?["spec"];
    ensure!(policy["ingress"][1]["from"] == scrapers && policy["egress"].is_null(), "the policy is {policy}");
    let scaler = find(&upgraded, "HorizontalPodAutoscaler")?;
    let metrics: Vec<_> =
        items(&scaler["spec"]["metrics"]).map(|metric| &metric["pods"]["metric"]["name"]).collect();
    ensure!(metrics == ["pacer_serve_cells_sent", "pacer_serve_exchanges"], "it scales on {metrics:?}");

    cluster.helm("uninstall web --namespace cycle").read()?;
    wait_until("the objects to go", || Ok(objects()?.is_empty()))?;
    let is_going = |pod: &Value| pod["metadata"]["deletionTimestamp"].is_string();
    cluster.wait_for(path, |pods| items(&pods["items"]).all(is_going)).map(drop)
}

/// The least time from a container's last good answer until its kubelet has counted enough bad ones.
fn seconds_until_unready(container: &Value) -> u64 {
    let setting = |name| container["readinessProbe"][name].as_u64().unwrap_or(1);
    setting("periodSeconds") * (setting("failureThreshold") - 1)
}

pub(super) fn as_dependency(fleet: &Fleet) -> Result<()> {
    let parent = fleet.guide()?.dir;
    fs::create_dir(parent.join("charts"))?;
    symlink(directory(), parent.join("charts/pacer"))?;
    fs::create_dir(parent.join("templates"))?;
    fs::rename(parent.join("statefulset.yaml"), parent.join("templates/statefulset.yaml"))?;
    fs::write(parent.join("Chart.yaml"), "{apiVersion: v2, name: parent, version: 1.0.0}")?;
    let mut values = json!({ "pacer": { "tenant": tenant() } });
    values["pacer"]["tenant"]["deployment"] = false.into();
    fs::write(parent.join("values.yaml"), values.to_string())?;

    let cluster = &fleet.cluster;
    cluster.add_namespace("parent", "restricted")?;
    cluster.helm("install own --namespace parent").arg(&parent).read()?;
    let pods = cluster.scheduled_pods("parent", "app.kubernetes.io/instance=own", 1)?;
    ensure!(pods[0]["metadata"]["name"] == "own-0" && pods[0]["spec"]["containers"][0]["name"] == "pacer");
    ensure!(
        cluster.list("/apis/apps/v1/namespaces/parent/deployments")?.is_empty(),
        "it made a Deployment too"
    );
    Ok(())
}
