//! Creating, changing and deleting a Tenant does the same to both shapers, whatever is killed meanwhile.

use std::fs::File;
use std::net::{IpAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::process;

use anyhow::{Result, ensure};
use pacer_rig::http::{self, Page};
use pacer_rig::pacer::{Endpoint, NO_REALTIME};
use pacer_rig::process::wait_until;
use pacer_rig::tcp::{ANY_PORT, Server};
use serde_json::{Value, json};

use super::provider::{API, Provider, Shaper, claim_path, wait_for_probe};

const PAGE: Page = Page::new("/", 5000, 0);
const CLASS: &str = "[class.default]\nsteady = true\nspacing = '10ms'\n";

/// What a tenant's pod runs.
struct Pod {
    _serve: Endpoint,
    key: PathBuf,
    node: IpAddr,
    /// Like a mount, this holds on to the directory and not to its name.
    _directory: File,
    _origin: Server,
}

impl Pod {
    fn start(provider: &Provider, tenant: &str, shaper: &Shaper) -> Result<Self> {
        let (Provider { pacer, scratch, .. }, host) = (provider, &shaper.node.host);
        let directory = File::open(shaper.directory(&provider.volume(tenant)?)?)?;
        let socket = format!("/proc/{}/fd/{}/shaper.sock", process::id(), directory.as_raw_fd());
        let (origin, key) =
            (http::serve(host.open(|| TcpListener::bind(ANY_PORT))?, &[PAGE])?, pacer.keygen(scratch)?);
        let mut serve = host.enter(&pacer.command());
        serve.args(["serve", "--shaper", &socket, "--to", &origin.address.to_string(), "--key"]).arg(&key);
        let serve = pacer.start(
            scratch,
            "serve",
            serve.arg("--classes").arg(scratch.write("classes.toml", CLASS)?),
        )?;
        Ok(Self { _serve: serve, key, node: shaper.node.address, _directory: directory, _origin: origin })
    }

    /// Fetches the page from another host, and returns the client.
    fn visit(&self, provider: &Provider, port: u16) -> Result<Endpoint> {
        let Provider { pacer, scratch, cluster, .. } = provider;
        let mut connect = cluster.host.enter(&pacer.connect((self.node, port).into(), &self.key));
        connect.arg("--config").arg(scratch.write("client.toml", format!("[shaper]\n{NO_REALTIME}"))?);
        let client = pacer.dial(scratch, &mut connect)?;
        fetch(provider, &client).and(Ok(client))
    }
}

fn fetch(provider: &Provider, client: &Endpoint) -> Result<()> {
    PAGE.fetch(provider.cluster.host.open(|| TcpStream::connect(client.address))?)
}

/// A field of a tenant's report on each shaper, or null where there is no such tenant.
fn on_shapers(provider: &Provider, id: &str, pointer: &str) -> Result<Value> {
    let field = |shaper: &Shaper| Ok(shaper.admin.tenant(id)?.pointer(pointer).cloned().unwrap_or_default());
    provider.shapers.iter().map(field).collect()
}

fn expect(provider: &Provider, id: &str, pointer: &str, expected: Value) -> Result<()> {
    let found = on_shapers(provider, id, pointer)?;
    ensure!(found == expected, "the shapers have {found} at {pointer} of {id}, not {expected}");
    Ok(())
}

pub(super) fn check(provider: &mut Provider) -> Result<()> {
    provider.grant("grocer", "ports=7000-7009 tenants=5 outward=true")?;
    provider.shapers[0].admin.run("tenant add by-hand --address 127.0.0.1 --port 0")?;
    provider.create("grocer/web", json!({ "port": 7000 }))?;
    provider.create("grocer/calls", json!({ "port": 7001, "parent": "web" }))?;
    provider.create("grocer/doomed", json!({ "port": 7002 }))?;
    provider.create(
        "grocer/bystander",
        json!({ "port": 7003, "nodeSelector": { "kubernetes.io/hostname": "node-b" } }),
    )?;
    let (web, bystander) = (provider.served("grocer/web", 2)?, provider.served("grocer/bystander", 1)?);
    let (calls, doomed) = (provider.served("grocer/calls", 2)?, provider.served("grocer/doomed", 2)?);
    expect(provider, &web, "/terms/max_rate", json!([5000, 5000]))?;
    expect(provider, &bystander, "/address", json!([null, "[::]:7003"]))?;
    let affinity = &provider.volume("grocer/bystander")?["spec"]["nodeAffinity"]["required"];
    ensure!(
        affinity["nodeSelectorTerms"][0]["matchExpressions"][0]["values"] == json!(["node-b"]),
        "{affinity}"
    );

    let pods = provider
        .shapers
        .iter()
        .map(|it| Pod::start(provider, "grocer/web", it))
        .collect::<Result<Vec<_>>>()?;
    let visit_all =
        |provider: &Provider, port| pods.iter().try_for_each(|pod| pod.visit(provider, port).map(drop));
    visit_all(provider, 7000)?;
    let other_pod = Pod::start(provider, "grocer/bystander", &provider.shapers[1])?;
    let other_client = other_pod.visit(provider, 7003)?;
    let untouched = [&bystander, &calls, "by-hand"];
    let admissions = |provider: &Provider| -> Result<Vec<_>> {
        untouched.iter().map(|id| on_shapers(provider, id, "/admission")).collect()
    };
    let before = admissions(provider)?;

    refused_changes_leave_it_serving(provider, &web, &pods[0])?;
    visit_all(provider, 7004)?;
    changes_are_made_after_a_kill(provider, &web, &doomed)?;
    visit_all(provider, 7002)?;
    fetch(provider, &other_client)?;
    ensure!(admissions(provider)? == before, "another tenant was disturbed");

    provider.shapers[0].replace_supervisor(provider.scratch)?;
    wait_until("the tenants to be back", || Ok(!provider.shapers[0].admin.tenant(&calls)?.is_null()))?;
    pods[0].visit(provider, 7002)?;

    nodes_come_and_go(provider)?;
    for tenant in ["grocer/web", "grocer/calls", "grocer/late", "grocer/bystander"] {
        provider.delete(tenant)?;
    }
    for shaper in &provider.shapers {
        wait_until("the tenants to go", || Ok(shaper.admin.tenants()?.is_empty()))?;
    }
    for path in ["/api/v1/persistentvolumes", "/api/v1/namespaces/grocer/persistentvolumeclaims"] {
        let is_own = |object: &Value| object["spec"].to_string().contains(&web[..16]);
        wait_until("the volumes to go", || Ok(!provider.cluster.list(path)?.iter().any(is_own)))?;
    }
    Ok(())
}

/// Ends with the tenant on port 7004.
fn refused_changes_leave_it_serving(provider: &Provider, web: &str, pod: &Pod) -> Result<()> {
    let (client, admissions) = (pod.visit(provider, 7000)?, on_shapers(provider, web, "/admission")?);
    provider.change("grocer/web", json!({ "maxRate": 5001 }))?;
    provider.wait_for("grocer/web", "NotGranted")?;
    provider.change("grocer/web", json!({ "maxRate": 4000, "tunnels": 1_000_000 }))?;
    let is_refused =
        |node: &Value| node["message"].as_str().is_some_and(|it| it.contains("needs a `memory` of"));
    provider
        .wait_for_status("grocer/web", |it| is_refused(&it["nodes"][0]) && is_refused(&it["nodes"][1]))?;
    expect(provider, web, "/admission", admissions.clone())?;

    let obstacle = provider.shapers[0].node.host.open(|| UdpSocket::bind("127.0.0.1:7004"))?;
    provider.change("grocer/web", json!({ "port": 7004, "tunnels": null }))?;
    provider.wait_for_status("grocer/web", |status| {
        let [a, b] = [0, 1].map(|index| &status["nodes"][index]);
        let is_refused =
            a["message"].as_str().is_some_and(|message| message.contains("Address already in use"));
        is_refused && a["address"] == "[::]:7000" && *b == json!({ "name": "node-b", "address": "[::]:7004" })
    })?;
    ensure!(
        on_shapers(provider, web, "/admission")?[0] == admissions[0],
        "a refused change closed the tunnels"
    );
    fetch(provider, &client)?;
    drop(obstacle);
    provider.served("grocer/web", 2)?;
    expect(provider, web, "/terms/max_rate", json!([4000, 4000]))
}

/// Ends with the tenant on port 7002.
fn changes_are_made_after_a_kill(provider: &mut Provider, web: &str, doomed: &str) -> Result<()> {
    provider.kill()?;
    provider.delete("grocer/doomed")?;
    provider.change("grocer/web", json!({ "port": 7002, "classes": 9 }))?;
    provider.create("grocer/late", json!({ "port": 7005 }))?;

    let shaper = &provider.shapers[0];
    let mut deaf = provider.spawn_agent(shaper, "a-token-that-nobody-issued")?;
    deaf.wait_for_line("cannot watch shapers")?;
    wait_for_probe(&shaper.node.host, "livez", "200")?;
    wait_for_probe(&shaper.node.host, "readyz", "503")?;
    deaf.stop()?;
    ensure!(deaf.wait()?.success(), "the agent did not end well at SIGTERM");
    expect(provider, doomed, "/address", json!(["[::]:7002", "[::]:7002"]))?;

    provider.start_controller()?;
    provider.wait_for("grocer/late", "Pending")?;
    provider.start_agents()?;
    provider.served("grocer/web", 2)?;
    expect(provider, web, "/terms/classes", json!([9, 9]))?;
    expect(provider, &provider.served("grocer/late", 2)?, "/address", json!(["[::]:7005", "[::]:7005"]))?;
    expect(provider, doomed, "", json!([null, null]))?;
    wait_until("its claim to go", || Ok(provider.cluster.get(&claim_path("grocer/doomed"))?.is_none()))?;
    [&provider.cluster.host, &provider.shapers[0].node.host]
        .into_iter()
        .try_for_each(|it| wait_for_probe(it, "readyz", "200"))
}

/// The third node's agent reports once, before it has a tenant.
fn nodes_come_and_go(provider: &Provider) -> Result<()> {
    let shaper = format!("{API}/shapers/node-c");
    provider.cluster.create("/api/v1/nodes", &json!({ "metadata": { "name": "node-c" } }))?;
    provider.cluster.wait_for(&shaper, |_| true)?;
    provider.administer(&format!("PATCH {shaper}/status"), &json!({ "status": { "tenants": [] } }))?;
    provider
        .wait_for_status("grocer/web", |it| it["served"] == "2/3" && it["nodes"][0]["name"] == "node-c")?;
    provider.administer("DELETE /api/v1/nodes/node-c", &Value::Null)?;
    provider.served("grocer/web", 2)?;
    wait_until("its Shaper to go", || Ok(provider.cluster.get(&shaper)?.is_none()))
}
