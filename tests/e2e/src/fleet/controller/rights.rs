//! What the controller, an agent and a namespace's own administrator cannot do. The other parts show what they can.

use anyhow::{Context, Result};
use pacer_rig::process::{CommandExt, wait_until};
use serde_json::{Value, json};

use super::provider::{API, Provider, RELEASE, SOCKET_DIR, annotations, path};

/// In a refusal by RBAC. One by a policy has the policy's name.
const RBAC: &str = "is forbidden: User";

pub(super) fn check(provider: &Provider) -> Result<()> {
    // Each is a dry run, and is repeated until the API server has loaded the policy or the role.
    let answers = |token: &str, line: &str, body: Value, refusal: Option<&str>| {
        let (line, mut answer) = (format!("{line}?dryRun=All"), Value::Null);
        let waited = wait_until(&format!("{line} to be refused with {refusal:?}"), || {
            answer = provider.request(token, &line, &body)?;
            let message = answer["message"].as_str();
            Ok(refusal
                .map_or(message.is_none(), |words| message.is_some_and(|message| message.contains(words))))
        });
        waited.with_context(|| format!("it drew {answer}"))
    };
    let refused = |token: &str, line: &str, body: Value, words: &str| answers(token, line, body, Some(words));
    let (tenant, shaper) = (path("alice/shop"), format!("{API}/shapers/node-a"));
    let more = json!({ "metadata": { "annotations": annotations("ports=1-65535") } });

    let [controller, agent] = [provider.token("controller", None)?, provider.token("agent", Some("node-b"))?];
    for token in [&controller, &agent] {
        for line in [
            "GET /api/v1/secrets",
            "GET /api/v1/pods",
            "PATCH /api/v1/nodes/node-b",
            "PATCH /api/v1/namespaces/alice",
        ] {
            refused(token, line, json!({}), RBAC)?;
        }
        refused(token, &format!("PATCH {tenant}"), json!({}), RBAC)?;
    }

    let report = json!({ "status": { "tenants": [] } });
    refused(&agent, &format!("GET {API}/tenants"), Value::Null, RBAC)?;
    refused(&agent, &format!("PATCH {tenant}/status"), json!({}), RBAC)?;
    refused(&agent, &format!("PATCH {API}/shapers/node-b"), json!({}), RBAC)?;
    refused(&agent, "POST /api/v1/persistentvolumes", json!({}), RBAC)?;
    for token in [&agent, &provider.token("agent", None)?] {
        refused(
            token,
            &format!("PATCH {shaper}/status"),
            report.clone(),
            "only for the node that its token names",
        )?;
    }

    let id = "k8s-000000000000-000000000000";
    let volume = |name: &str, source: Value| {
        let mut spec = json!({
            "accessModes": ["ReadOnlyMany"],
            "capacity": { "storage": "1Mi" },
            "claimRef": { "namespace": "mallory", "name": "loot" },
        });
        spec.as_object_mut()
            .into_iter()
            .for_each(|spec| spec.extend(source.as_object().cloned().unwrap_or_default()));
        json!({ "metadata": { "name": name }, "spec": spec })
    };
    let host = |path: &str| json!({ "hostPath": { "path": path, "type": "Directory" } });
    let (create, name, directory) =
        ("POST /api/v1/persistentvolumes", format!("pacer-{id}"), format!("{SOCKET_DIR}/{id}"));
    answers(&controller, create, volume(&name, host(&directory)), None)?;
    for source in
        [host("/etc"), host(SOCKET_DIR), json!({ "nfs": { "server": "nfs.invalid", "path": directory } })]
    {
        refused(&controller, create, volume(&name, source), "only of the socket directory")?;
    }
    let others = provider.cluster.create("/api/v1/persistentvolumes", &volume("others", host("/srv")))?;
    let delete = "DELETE /api/v1/persistentvolumes/others";
    refused(&controller, delete, Value::Null, "only the volumes of tenants' sockets")?;
    provider.administer(delete, &Value::Null)?;
    let spec =
        json!({ "accessModes": ["ReadOnlyMany"], "resources": { "requests": others["spec"]["capacity"] } });
    let (claims, claim) = (
        "/api/v1/namespaces/alice/persistentvolumeclaims",
        json!({ "metadata": { "name": "data" }, "spec": spec }),
    );
    refused(&controller, &format!("POST {claims}"), claim.clone(), "only the claims of tenants' sockets")?;
    provider.cluster.create(claims, &claim)?;
    refused(
        &controller,
        &format!("DELETE {claims}/data"),
        Value::Null,
        "only the claims of tenants' sockets",
    )?;

    // One account may edit in Mallory's namespace, and do anything at all in Alice's.
    let accounts = format!("/api/v1/namespaces/{RELEASE}/serviceaccounts");
    provider.cluster.create(&accounts, &json!({ "metadata": { "name": format!("{RELEASE}-user") } }))?;
    for (namespace, role) in [("mallory", "edit"), ("alice", "cluster-admin")] {
        let binding = format!(
            "user --namespace {namespace} --clusterrole {role} --serviceaccount {RELEASE}:{RELEASE}-user"
        );
        provider.cluster.kubectl(&format!("create rolebinding {binding}")).read()?;
    }
    let user = provider.token("user", None)?;
    answers(&user, &format!("PATCH {}", path("mallory/web")), json!({ "spec": { "port": 7102 } }), None)?;
    answers(
        &user,
        "PATCH /api/v1/namespaces/alice",
        json!({ "metadata": { "annotations": { "note": "hello" } } }),
        None,
    )?;
    refused(&user, &format!("GET {shaper}"), Value::Null, RBAC)?;
    refused(
        &user,
        &format!("PATCH {tenant}/status"),
        json!({ "status": { "served": "" } }),
        "controller to write",
    )?;
    let less = json!({ "metadata": { "annotations": { "grant.pacer.internal/addresses": null } } });
    for (subresource, body) in [("", &more), ("", &less), ("/status", &more)] {
        refused(
            &user,
            &format!("PATCH /api/v1/namespaces/alice{subresource}"),
            body.clone(),
            "takes the verb `grant`",
        )?;
    }
    Ok(())
}
