//! What the controller and an agent cost with 1,000 nodes.
//!
//! One node has a real agent and supervisor. For the others, this writes what their agents would.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};
use std::{fs, slice, thread};

use anyhow::{Context, Result, ensure};
use pacer_rig::curl::{self, CurlExt};
use pacer_rig::kubernetes::Cluster;
use pacer_rig::pacer::Pacer;
use pacer_rig::process::{CommandExt, Process, cpu_time};
use pacer_rig::scratch::Scratch;
use ring::digest::{SHA256, digest};
use serde_json::{Value, json};

use super::provider::{API, Provider, annotations, path, resource};

const NODES: usize = 1000;
/// Each has as many of the tenants. Were all nodes in pools, the API server would need more than two cores.
const POOLS: usize = 10;
const POOL_SIZE: usize = 5;
const NAMESPACES: usize = 100;
const TENANTS: usize = 1000;
/// One more tenant, which is on every node.
const WIDE: &str = "wide/web";
const REAL_NODE: &str = "node-0";
const IDLE: Duration = Duration::from_secs(10);
const TIME_LIMIT: Duration = Duration::from_secs(1800);

/// Measures, and prints the figures.
pub fn bench(pacer: &Pacer) -> Result<()> {
    Scratch::with(|scratch| {
        let cluster = Cluster::start(scratch)?;
        let node = cluster.add_node(REAL_NODE, &[("pool", "0")])?;
        let mut provider = Provider::start(pacer, scratch, &cluster, slice::from_ref(&node))?;
        println!("{NODES} nodes, {TENANTS} Tenants on {POOL_SIZE} of them each, and one on every node");
        provider.kill()?;
        populate(&provider)?;
        provider.start_controller()?;
        provider.start_agents()?;
        phase(&provider, "Serving them all", || converge(&provider))?;
        print_memory(&provider)?;
        print_sizes(&provider)?;
        phase(&provider, "Idle", || {
            thread::sleep(IDLE);
            Ok(())
        })?;
        for (name, tenant, nodes) in
            [("Changing one on a pool", "n1/t1", POOL_SIZE), ("Changing the one on every node", WIDE, NODES)]
        {
            phase(&provider, name, || {
                provider.change(tenant, json!({ "maxRate": 1234 }))?;
                wait(|| Ok(report(&provider)? && is_served(&get(&provider, &path(tenant))?, nodes)))?;
                wait(|| Ok(shapers(&provider)?.iter().all(|it| !has_fallback(it))))
            })?;
        }
        print_memory(&provider)
    })
}

fn print_sizes(provider: &Provider) -> Result<()> {
    for (name, path) in [
        ("The Shaper of a node in a pool", format!("{API}/shapers/{REAL_NODE}")),
        ("A Tenant on a pool", path("n1/t1")),
        ("The Tenant on every node", path(WIDE)),
    ] {
        println!("{name}: {} bytes", get(provider, &path)?.to_string().len());
    }
    Ok(())
}

fn populate(provider: &Provider) -> Result<()> {
    let pool = |index: usize| json!({ "pool": (index % POOLS).to_string() });
    let nodes = (1..NODES).map(|index| {
        let labels = if index < POOLS * POOL_SIZE { pool(index) } else { json!({}) };
        ("/api/v1/nodes".into(), json!({ "metadata": { "name": format!("node-{index}"), "labels": labels } }))
    });
    let each = TENANTS / NAMESPACES;
    let namespaces = (0..NAMESPACES).map(|index| {
        let first = 10_000 + index * each;
        let grant = annotations(&format!("ports={first}-{} tenants={each}", first + each - 1));
        (
            "/api/v1/namespaces".into(),
            json!({ "metadata": { "name": format!("n{index}"), "annotations": grant } }),
        )
    });
    send(provider, "POST", nodes.chain(namespaces))?;
    provider.grant("wide", "ports=7443")?;
    provider.create(WIDE, json!({ "port": 7443 }))?;
    let tenants = (0..TENANTS).map(|index| {
        let (namespace, place) = (index % NAMESPACES, index / NAMESPACES);
        let spec = json!({ "port": 10_000 + namespace * each + place, "nodeSelector": pool(index) });
        (format!("{API}/namespaces/n{namespace}/tenants"), resource(&format!("t{index}"), spec))
    });
    send(provider, "POST", tenants)
}

fn converge(provider: &Provider) -> Result<()> {
    let assigned = |shaper: &Value| items(&shaper["spec"]["tenants"]).len();
    wait(|| Ok(shapers(provider)?.iter().map(assigned).sum::<usize>() == TENANTS * POOL_SIZE + NODES))?;
    report(provider)?;
    wait(|| {
        let nodes = |tenant: &Value| if tenant["spec"]["nodeSelector"].is_null() { NODES } else { POOL_SIZE };
        Ok(provider.cluster.list(&format!("{API}/tenants"))?.iter().all(|it| is_served(it, nodes(it))))
    })
}

fn is_served(tenant: &Value, nodes: usize) -> bool {
    let status = &tenant["status"];
    status["observedGeneration"] == tenant["metadata"]["generation"]
        && status["conditions"][0]["status"] == "True"
        && status["served"] == format!("{nodes}/{nodes}")
}

fn has_fallback(shaper: &Value) -> bool {
    items(&shaper["spec"]["tenants"]).iter().any(|tenant| items(&tenant["settings"]).len() > 1)
}

/// Writes the statuses that the agents would. Returns whether none had news.
fn report(provider: &Provider) -> Result<bool> {
    let outcome = |tenant: &Value| {
        let table = tenant["settings"][0].as_str().unwrap_or_default();
        let revision = hex::encode(&digest(&SHA256, table.as_bytes()).as_ref()[..8]);
        let port = table.lines().find_map(|line| line.strip_prefix("port = ")).unwrap_or_default();
        json!({ "id": tenant["id"], "wanted": revision, "serving": revision, "address": format!("[::]:{port}") })
    };
    let patch = |shaper: &Value| {
        let name = shaper["metadata"]["name"].as_str().filter(|&name| name != REAL_NODE)?;
        let status =
            json!({ "tenants": items(&shaper["spec"]["tenants"]).iter().map(outcome).collect::<Value>() });
        (shaper["status"] != status)
            .then(|| (format!("{API}/shapers/{name}/status"), json!({ "status": status })))
    };
    let patches: Vec<_> = shapers(provider)?.iter().filter_map(patch).collect();
    let is_quiet = patches.is_empty();
    Ok(is_quiet || send(provider, "PATCH", patches).map(|()| false)?)
}

/// Sends each body to its path, through one curl.
fn send(
    provider: &Provider,
    method: &str,
    requests: impl IntoIterator<Item = (String, Value)>,
) -> Result<()> {
    let Provider { scratch, cluster, .. } = provider;
    let kind = if method == "PATCH" { "merge-patch+json" } else { "json" };
    let request = |(path, body): (String, Value)| {
        let options = [
            ("url", format!("https://{}{path}", Cluster::API_SERVER)),
            ("cacert", cluster.certificate().display().to_string()),
            ("oauth2-bearer", Cluster::ADMINISTRATOR.into()),
            ("noproxy", "*".into()),
            ("request", method.into()),
            ("header", format!("Content-Type: application/{kind}")),
            ("data-binary", format!("@{}", scratch.write("body.json", body.to_string())?.display())),
        ];
        Ok(options.map(|(name, value)| format!("{name} = {value:?}\n")).concat() + "fail\n")
    };
    let config = requests.into_iter().map(request).collect::<Result<Vec<_>>>()?.join("next\n");
    cluster
        .host
        .enter(&curl::command())
        .arg("--config")
        .arg(scratch.write("requests", config)?)
        .read()
        .map(drop)
}

/// Runs `work`, and prints what it cost.
fn phase(provider: &Provider, name: &str, work: impl FnOnce() -> Result<()>) -> Result<()> {
    let times = || {
        processes(provider)?
            .map(|(_, process)| cpu_time(process.id()))
            .into_iter()
            .collect::<Result<Vec<_>>>()
    };
    let (writes_before, times_before, start) = (writes(provider)?, times()?, Instant::now());
    work()?;
    println!("{name}: {:.1?}", start.elapsed());
    for (((name, _), after), before) in processes(provider)?.iter().zip(times()?).zip(times_before) {
        println!("  {name}'s processor time: {:.0?}", after - before);
    }
    for (request, count) in writes(provider)? {
        let count = count - writes_before.get(&request).unwrap_or(&0);
        if count > 0 {
            println!("  {request}: {count}");
        }
    }
    Ok(())
}

fn processes<'a>(provider: &'a Provider) -> Result<[(&'static str, &'a Process); 2]> {
    let (controller, agent) =
        provider.controller.as_ref().zip(provider.shapers[0].agent.as_ref()).context("none runs")?;
    Ok([("the controller", controller), ("the agent", agent)])
}

fn print_memory(provider: &Provider) -> Result<()> {
    for (name, process) in processes(provider)? {
        let status = fs::read_to_string(format!("/proc/{}/status", process.id()))?;
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).context("no VmHWM")?;
        println!("Peak resident memory of {name}: {}", peak.trim());
    }
    Ok(())
}

/// The API server's counts of writes to Pacer's resources, by verb and resource.
fn writes(provider: &Provider) -> Result<BTreeMap<String, u64>> {
    let mut counts = BTreeMap::new();
    for line in
        api_server_metrics(provider)?.lines().filter(|line| line.starts_with("apiserver_request_total{"))
    {
        let label =
            |name| line.split_once(&format!(",{name}=\"")).and_then(|(_, rest)| rest.split('"').next());
        let [group, verb, resource, part] =
            ["group", "verb", "resource", "subresource"].map(|it| label(it).unwrap_or_default());
        if group == "pacer.internal" && !["GET", "LIST", "WATCH"].contains(&verb) {
            let count: u64 = line.rsplit(' ').next().unwrap_or_default().parse()?;
            *counts.entry(format!("{verb} {resource} {part}").trim_end().to_owned()).or_default() += count;
        }
    }
    Ok(counts)
}

fn api_server_metrics(provider: &Provider) -> Result<String> {
    let mut curl = provider.cluster.host.enter(&curl::command());
    curl.trust(provider.cluster.certificate()).args(["--oauth2-bearer", Cluster::ADMINISTRATOR]);
    curl.arg(format!("https://{}/metrics", Cluster::API_SERVER)).read()
}

fn get(provider: &Provider, path: &str) -> Result<Value> {
    provider.cluster.get(path)?.with_context(|| format!("there is no {path}"))
}

fn shapers(provider: &Provider) -> Result<Vec<Value>> {
    provider.cluster.list(&format!("{API}/shapers"))
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// Each look costs the API server a list, so they are seldom.
fn wait(mut condition: impl FnMut() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    while !condition()? {
        ensure!(start.elapsed() < TIME_LIMIT, "the cluster has not settled after {TIME_LIMIT:?}");
        thread::sleep(Duration::from_secs(2));
    }
    Ok(())
}
