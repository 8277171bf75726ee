//! What a tenant asks for, and is told.

#![expect(clippy::duplicated_attributes, reason = "several columns have the same type")]

use std::net::{IpAddr, Ipv6Addr};

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Id, Labels, Memory, Time};

/// The user of Pacer's image.
const DEFAULT_USER: u32 = 65532;

/// What the tenant asks for, within the grant of its namespace.
#[derive(Clone, Debug, CustomResource, Serialize, Deserialize, JsonSchema)]
#[kube(group = "pacer.internal", version = "v1", kind = "Tenant", namespaced, status = "TenantStatus")]
#[kube(doc = "A UDP port and a socket on a provider's Pacer shapers.")]
#[kube(annotation("helm.sh/resource-policy", "keep"))]
#[kube(printcolumn(name = "Port", type_ = "integer", json_path = ".spec.port"))]
#[kube(printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[0].status"))]
#[kube(printcolumn(name = "Reason", type_ = "string", json_path = ".status.conditions[0].reason"))]
#[kube(printcolumn(name = "Served", type_ = "string", json_path = ".status.served"))]
#[kube(printcolumn(name = "Id", type_ = "string", json_path = ".status.id"))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[kube(printcolumn(
    name = "Message",
    type_ = "string",
    json_path = ".status.conditions[0].message",
    priority = 1
))]
#[schemars(extend("x-kubernetes-validations" = [
    {
        "rule": "has(self.nodeSelector) ? has(oldSelf.nodeSelector) && self.nodeSelector == oldSelf.nodeSelector \
                 : !has(oldSelf.nodeSelector)",
        "fieldPath": ".nodeSelector",
        "message": "cannot change, since the volume's node affinity cannot; label nodes, or make another Tenant",
    },
    {
        "rule": "!has(self.nodeSelector) || self.nodeSelector.all(key, size(key) <= 317)",
        "fieldPath": ".nodeSelector",
        "message": "has a key that is too long for a label",
    },
    {
        "rule": "has(self.parent) ? has(oldSelf.parent) && self.parent == oldSelf.parent : !has(oldSelf.parent)",
        "fieldPath": ".parent",
        "message": "cannot change; make another Tenant",
    },
]))]
pub(crate) struct TenantSpec {
    #[serde(flatten)]
    settings: Settings,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Settings {
    /// The UDP port that clients dial.
    #[schemars(with = "i32", range(min = 1, max = 65535))]
    pub(crate) port: u16,
    /// The address that clients dial, which each selected node must have. By default, all of a node's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "String", length(max = 45), extend("x-kubernetes-validations" = [
        { "rule": "isIP(self)", "message": "must be a plain IPv4 or IPv6 address" },
    ]))]
    pub(crate) address: Option<IpAddr>,
    /// The labels of the nodes whose shapers serve it. By default, all that have a shaper. It cannot change.
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    #[schemars(extend("maxProperties" = 16, "additionalProperties" = { "type": "string", "maxLength": 63 }))]
    pub(crate) node_selector: Labels,
    /// The user id of the container that uses the socket.
    #[serde(default = "default_user")]
    #[schemars(with = "i32", range(min = 1, max = 2_147_483_647))]
    pub(crate) user: u32,
    /// Cells sent in a second, on each node. By default, the grant's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "i64", range(min = 1, max = 4_294_967_295_u32))]
    pub(crate) max_rate: Option<u32>,
    /// The most that its region and its part of a shaper's heap may take, such as 32Mi. By default, the grant's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "String", regex(pattern = Memory::PATTERN))]
    pub(crate) memory: Option<Memory>,
    /// Tunnels at once, on each node. By default, the grant's, or as many as fit in its memory.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "i32", range(min = 1, max = 1_048_576))]
    pub(crate) tunnels: Option<u32>,
    /// Exchanges at once, on each node. By default, the grant's, or as many as fit in its memory.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "i32", range(min = 1, max = 1_048_576))]
    pub(crate) exchanges: Option<u32>,
    /// Classes. By default, the grant's, or as many as fit in its memory.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "i32", range(min = 1, max = 4096))]
    pub(crate) classes: Option<u32>,
    /// The least spacing that its classes may have, such as 100us. By default, the grant's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "String", regex(pattern = Time::PATTERN))]
    pub(crate) min_spacing: Option<Time>,
    /// Lets data cross between its guest and its tunnels only this often, from 1ms to 1s.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "String", length(max = 11), regex(pattern = Time::PATTERN), extend("x-kubernetes-validations" = [
        { "rule": "duration(self) >= duration('1ms')", "message": "must be from 1ms to 1s" },
    ]))]
    pub(crate) interval: Option<Time>,
    /// Whether its guest may open tunnels, to any address. By default, only if it has a parent.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "bool")]
    pub(crate) outward: Option<bool>,
    /// The Tenant of this namespace whose requests start this one's anchored calls. It cannot change.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "String", length(max = 253), regex(pattern = "^[a-z0-9][a-z0-9.-]*$"))]
    pub(crate) parent: Option<String>,
}

fn default_user() -> u32 {
    DEFAULT_USER
}

impl Settings {
    /// What the shaper binds.
    pub(crate) fn ip(&self) -> IpAddr {
        self.address.map_or(Ipv6Addr::UNSPECIFIED.into(), |address| address.to_canonical())
    }

    pub(crate) fn is_outward(&self) -> bool {
        self.outward.unwrap_or(self.parent.is_some())
    }

    /// The text of a `[tenant.NAME]` table.
    pub(crate) fn table(&self, parent: Option<&Id>) -> String {
        let text = |value: Option<String>| value.map(toml::Value::from);
        let entries = [
            (if self.ip().is_ipv4() { "address" } else { "address6" }, text(Some(self.ip().to_string()))),
            ("port", Some(u32::from(self.port).into())),
            ("user", Some(self.user.into())),
            ("max_rate", self.max_rate.map(Into::into)),
            ("memory", text(self.memory.map(|Memory(mebibytes)| format!("{mebibytes}M")))),
            ("tunnels", self.tunnels.map(Into::into)),
            ("exchanges", self.exchanges.map(Into::into)),
            ("classes", self.classes.map(Into::into)),
            ("min_spacing", text(self.min_spacing.map(Into::into))),
            ("interval", text(self.interval.map(Into::into))),
            ("outward", Some(self.is_outward().into())),
            ("parent", text(parent.map(Id::to_string))),
        ];
        entries.into_iter().filter_map(|(name, value)| Some(format!("{name} = {}\n", value?))).collect()
    }
}

/// What the provider has made of the spec. It says nothing of the tenant's guests or traffic.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct TenantStatus {
    /// The generation of the spec that this is about.
    pub(crate) observed_generation: i64,
    /// One condition, Ready: whether every selected shaper serves this spec, and the volume is there.
    pub(crate) conditions: Vec<Condition>,
    pub(crate) id: Option<Id>,
    /// How many of the selected shapers serve it, with this spec or an earlier one.
    pub(crate) served: String,
    /// What the shapers are given, with the grant's defaults. Earlier settings follow, while some shaper has not taken
    /// the first.
    #[schemars(length(max = 2))]
    pub(crate) accepted: Vec<Settings>,
    /// The last report of each selected shaper: at most 1,000, and those with a message first.
    pub(crate) nodes: Vec<NodeStatus>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Condition {
    pub(crate) r#type: String,
    pub(crate) status: String,
    pub(crate) reason: String,
    pub(crate) message: String,
    pub(crate) observed_generation: i64,
    #[schemars(extend("format" = "date-time"))]
    pub(crate) last_transition_time: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub(crate) struct NodeStatus {
    pub(crate) name: String,
    /// Where its shaper serves the tenant, if it does.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) address: Option<String>,
    /// Why it does not serve the first of the accepted settings.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) message: Option<String>,
}

#[cfg(test)]
mod tests {
    use pacer_control::config::Config;
    use serde_json::json;

    use super::*;

    #[test]
    fn the_supervisor_reads_every_setting() {
        let parent = Id::parse("k8s-000000000001-000000000001").unwrap();
        let table = |spec, parent| serde_json::from_value::<Settings>(spec).unwrap().table(parent);
        let child = json!({
            "port": 2, "address": "::ffff:192.0.2.7", "user": 7, "maxRate": 9, "memory": "1Gi", "tunnels": 3,
            "exchanges": 4, "classes": 5, "minSpacing": "100us", "interval": "10ms", "parent": "web",
        });
        let (first, second) = (table(json!({ "port": 1 }), None), table(child, Some(&parent)));
        let text = format!("[tenant.{parent}]\n{first}[tenant.child]\n{second}");
        let tenants = Config::parse(&text, "shaper.toml".as_ref()).unwrap().tenants;
        let [first, second] = &tenants[..] else { panic!("{tenants:?}") };
        assert_eq!([first, second].map(|it| it.dialled().to_string()), ["[::]:1", "192.0.2.7:2"]);
        assert_eq!([first, second].map(|it| it.user.as_deref()), [Some("65532"), Some("7")]);
        assert_eq!([first, second].map(|it| it.limits.outward), [false, true]);
        let limits = second.limits;
        assert_eq!((limits.geometry.tunnels, limits.geometry.lanes, limits.max_classes), (3, 4, 5));
        assert_eq!((limits.max_rate, limits.min_spacing), (Some(9), 100_000));
        assert_eq!(second.parent.as_deref(), Some(parent.as_str()));
        assert!(text.contains("interval = \"10ms\"") && text.contains("memory = \"1024M\""), "{text}");
    }
}
