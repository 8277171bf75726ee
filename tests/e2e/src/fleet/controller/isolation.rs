//! A resource in one namespace cannot take another's address or socket.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use pacer_build::tools::SETPRIV;
use pacer_rig::kubernetes::Cluster;
use pacer_rig::process::wait_until;
use serde_json::{Value, json};

use super::provider::{API, Provider, annotations, claim_path, path, resource};

const ALICE: u32 = 61_001;
const MALLORY: u32 = 61_002;

pub(super) fn check(provider: &mut Provider) -> Result<()> {
    let address = provider.shapers[0].node.address;
    let on_one_node = json!({ "kubernetes.io/hostname": "node-a" });
    // Mallory's is the older resource.
    provider.grant("mallory", "ports=7101 tenants=2 outward=true")?;
    provider.create("mallory/web", json!({ "port": 7101, "user": MALLORY }))?;
    let mallory = provider.served("mallory/web", 2)?;
    provider.grant("alice", &format!("ports=7100 addresses={address}"))?;
    let spec = json!({ "port": 7100, "address": address, "user": ALICE, "nodeSelector": on_one_node });
    provider.create("alice/shop", spec.clone())?;
    let alice = provider.served("alice/shop", 1)?;
    let tenants = |provider: &Provider| -> Result<Vec<_>> {
        let report =
            |id| provider.shapers[0].admin.tenant(id).map(|it| json!([it["address"], it["admission"]]));
        [&alice, &mallory].into_iter().map(|id| report(id)).collect()
    };
    let before = tenants(provider)?;

    bad_specs_are_refused(provider)?;
    provider.create("mallory/child", json!({ "port": 7101, "parent": "shop" }))?;
    provider.wait_for("mallory/child", "NoParent")?;
    provider.change("mallory/web", json!({ "port": 7100, "address": address }))?;
    provider.wait_for("mallory/web", "NotGranted")?;
    // Not even if the provider slips, and grants it the same port.
    let regrant = |namespace: &str, grant: Value| {
        provider.administer(
            &format!("PATCH /api/v1/namespaces/{namespace}"),
            &json!({ "metadata": { "annotations": grant } }),
        )
    };
    regrant("mallory", annotations("ports=7100-7101"))?;
    provider.wait_for("mallory/web", "AddressInUse")?;
    for wildcard in [json!("0.0.0.0"), json!("::"), Value::Null] {
        provider.change("mallory/web", json!({ "address": wildcard }))?;
        provider.wait_for("mallory/web", "AddressInUse")?;
    }
    ensure!(tenants(provider)? == before, "a shaper's tenants changed");
    regrant("mallory", json!({ "grant.pacer.internal/ports": "7102" }))?;
    for shaper in &provider.shapers {
        wait_until("what is no longer granted to go", || Ok(shaper.admin.tenant(&mallory)?.is_null()))?;
    }

    let volume = provider.volume("alice/shop")?;
    only_its_user_has_the_socket(&provider.shapers[0].directory(&volume)?)?;
    no_other_claim_gets_the_volume(provider, &volume)?;

    // The same names are used again, while nothing cleans up.
    provider.kill()?;
    provider.delete("alice/shop")?;
    provider.request(
        Cluster::ADMINISTRATOR,
        &format!("DELETE {}", claim_path("alice/shop")),
        &Value::Null,
    )?;
    wait_until("the claim to go", || Ok(provider.cluster.get(&claim_path("alice/shop"))?.is_none()))?;
    claim_in_vain(provider, "alice", &volume)?;
    provider.create("alice/shop", spec)?;
    provider.start_controller()?;
    provider.start_agents()?;
    provider.wait_for("alice/shop", "NoVolume")?;
    provider.administer(&format!("DELETE {}", claim_path("alice/shop")), &Value::Null)?;
    ensure!(provider.served("alice/shop", 1)? != alice, "the new Tenant has the old one's name");
    let directory = |volume: &Value| provider.shapers[0].directory(volume);
    ensure!(
        directory(&provider.volume("alice/shop")?)? != directory(&volume)?,
        "it has the old one's directory"
    );
    ensure!(fs::read_dir(directory(&volume)?)?.count() == 0, "the old directory still has a socket");
    Ok(())
}

/// By the API server, with the field's name.
fn bad_specs_are_refused(provider: &Provider) -> Result<()> {
    let create = format!("POST {API}/namespaces/mallory/tenants?fieldValidation=Strict");
    let change = format!("PATCH {}", path("mallory/web"));
    for (line, field, value) in [
        (&create, "port", json!(0)),
        (&create, "port", json!(65536 + 7100)),
        (&create, "address", json!("::ffff:198.18.0.2")),
        (&create, "address", json!("198.18.0.2/24")),
        (&create, "user", json!(0)),
        (&create, "memory", json!("32M")),
        (&create, "interval", json!("10us")),
        (&create, "parent", json!("alice/shop")),
        (&create, "group", json!(0)),
        (&create, "nodeSelector", json!({ "k".repeat(318): "a" })),
        (&change, "parent", json!("child")),
        (&change, "nodeSelector", json!({ "pool": "b" })),
    ] {
        let mut object = resource("web", json!({ "port": 7101 }));
        object["spec"][field] = value;
        let answer = provider.request(Cluster::ADMINISTRATOR, line, &object)?;
        let message = answer["message"].as_str().unwrap_or_default();
        ensure!(message.contains(&format!("spec.{field}")), "{} drew {answer}", object["spec"]);
    }
    Ok(())
}

fn only_its_user_has_the_socket(directory: &Path) -> Result<()> {
    let names: Vec<_> =
        fs::read_dir(directory)?.map(|entry| Ok(entry?.file_name())).collect::<Result<_>>()?;
    ensure!(names == ["shaper.sock"], "the volume holds {names:?}");
    for (user, command, succeeds) in [
        (ALICE, "test -w shaper.sock", true),
        (MALLORY, "test -w shaper.sock", false),
        (ALICE, "ln -s shaper.sock link", false),
        (ALICE, "rm shaper.sock", false),
    ] {
        let mut setpriv = SETPRIV.command();
        setpriv.args([&format!("--reuid={user}"), &format!("--regid={user}"), "--clear-groups"]);
        let output = setpriv.args(command.split(' ')).current_dir(directory).output()?;
        ensure!(output.status.success() == succeeds, "`{command}` as user {user}: {output:?}");
    }
    Ok(())
}

fn no_other_claim_gets_the_volume(provider: &Provider, volume: &Value) -> Result<()> {
    claim_in_vain(provider, "mallory", volume)?;
    ensure!(provider.volume("alice/shop")?["spec"] == volume["spec"], "the volume has changed hands");
    Ok(())
}

/// Asks for a volume with a claim of the right name, and waits for Kubernetes to refuse.
fn claim_in_vain(provider: &Provider, namespace: &str, volume: &Value) -> Result<()> {
    let spec = json!({
        "volumeName": volume["metadata"]["name"],
        "storageClassName": "",
        "accessModes": volume["spec"]["accessModes"],
        "resources": { "requests": volume["spec"]["capacity"] },
    });
    let namespace = format!("/api/v1/namespaces/{namespace}");
    let claim = json!({ "metadata": { "name": "pacer-shop" }, "spec": spec });
    let claim = provider.cluster.create(&format!("{namespace}/persistentvolumeclaims"), &claim)?;
    let uid = claim["metadata"]["uid"].as_str().context("the claim has no UID")?;
    let refusals = format!("{namespace}/events?fieldSelector=reason=FailedBinding,involvedObject.uid={uid}");
    wait_until("the claim to be refused", || Ok(!provider.cluster.list(&refusals)?.is_empty()))
}
