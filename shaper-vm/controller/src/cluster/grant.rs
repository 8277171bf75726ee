//! What a provider lets one namespace have, which it says in annotations on the Namespace.

use std::fmt::Display;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use ipnet::IpNet;
use pacer_abi::MAX_CLASSES;

use crate::resource::{Labels, Memory, Settings, Time, read_label, selects};

const PREFIX: &str = "grant.pacer.internal/";

/// A range of IPv6 addresses, in which those of IPv4 are mapped. So an address has one form, and a wildcard is a range.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Addresses(RangeInclusive<u128>);

impl Addresses {
    const ALL: Self = Self(0..=u128::MAX);

    fn of(network: IpNet) -> Self {
        let number = |address| match address {
            IpAddr::V4(address) => address.to_ipv6_mapped().to_bits(),
            IpAddr::V6(address) => address.to_bits(),
        };
        Self(number(network.network())..=number(network.broadcast()))
    }

    fn contains(&self, other: &Self) -> bool {
        self.0.start() <= other.0.start() && other.0.end() <= self.0.end()
    }

    fn overlaps(&self, other: &Self) -> bool {
        self.0.start() <= other.0.end() && other.0.start() <= self.0.end()
    }
}

/// All that a tenant's UDP socket receives.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Endpoint {
    addresses: Addresses,
    pub(super) port: u16,
}

impl Endpoint {
    pub(super) fn of(settings: &Settings) -> Self {
        let addresses = match settings.ip() {
            IpAddr::V4(address) if address.is_unspecified() => Addresses::of(IpNet::V4(Default::default())),
            IpAddr::V6(address) if address.is_unspecified() => Addresses::ALL,
            address => Addresses::of(address.into()),
        };
        Self { addresses, port: settings.port }
    }

    pub(super) fn overlaps(&self, other: &Self) -> bool {
        self.port == other.port && self.addresses.overlaps(&other.addresses)
    }
}

/// Each quota holds for each `Tenant` on each node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Grant {
    ports: Vec<RangeInclusive<u16>>,
    addresses: Vec<Addresses>,
    nodes: Labels,
    outward: bool,
    pub(super) tenants: u32,
    max_rate: u32,
    memory: Memory,
    tunnels: Option<u32>,
    exchanges: Option<u32>,
    classes: Option<u32>,
    min_spacing: Option<Time>,
}

impl Grant {
    /// `None` if no annotation is a grant's.
    pub(super) fn read(annotations: &Labels) -> Result<Option<Self>, String> {
        let own =
            annotations.iter().filter_map(|(key, text)| Some((key.strip_prefix(PREFIX)?, text.as_str())));
        let mut own = Annotations(own.collect());
        if own.0.is_empty() {
            return Ok(None);
        }
        let ports = own.take("ports", "ports and ranges, such as 7443,7500-7509", list(read_ports))?;
        let addresses =
            own.take("addresses", "addresses and networks, such as 192.0.2.16/28", list(read_network))?;
        let nodes = own.take("nodes", "labels, such as pool=a,zone=b", list(read_label))?;
        let outward = own.take("outward", "true or false", |text| text.to_lowercase().parse().ok())?;
        let memory = own.take("memory", "a size in Mi or Gi, such as 32Mi", |text| text.parse().ok())?;
        let min_spacing =
            own.take("min-spacing", "a time up to 1s, such as 100us", |text| text.parse().ok())?;
        let (tenants, max_rate) = (own.count("tenants", u32::MAX)?, own.count("max-rate", u32::MAX)?);
        let (tunnels, exchanges) = (own.count("tunnels", 1 << 20)?, own.count("exchanges", 1 << 20)?);
        let classes = own.count("classes", MAX_CLASSES.try_into().unwrap_or(u32::MAX))?;
        if let Some((name, _)) = own.0.first() {
            return Err(format!("the annotation {PREFIX}{name} is unknown; correct or remove it"));
        }
        let missing = |name| format!("the annotation {PREFIX}{name} is missing; add it");
        Ok(Some(Self {
            ports: ports.ok_or_else(|| missing("ports"))?,
            addresses: addresses.unwrap_or(vec![Addresses::ALL]),
            nodes: nodes.into_iter().flatten().collect(),
            outward: outward.unwrap_or(false),
            tenants: tenants.unwrap_or(1),
            max_rate: max_rate.ok_or_else(|| missing("max-rate"))?,
            memory: memory.ok_or_else(|| missing("memory"))?,
            tunnels,
            exchanges,
            classes,
            min_spacing,
        }))
    }

    /// Whether it has any part of `endpoint`.
    pub(super) fn overlaps(&self, endpoint: &Endpoint) -> bool {
        self.has_port(endpoint.port) && self.addresses.iter().any(|it| it.overlaps(&endpoint.addresses))
    }

    fn has_port(&self, port: u16) -> bool {
        self.ports.iter().any(|ports| ports.contains(&port))
    }

    /// `spec` with the grant's quotas for those that it lacks, or why it asks for too much.
    pub(super) fn admit(&self, spec: &Settings) -> Result<Settings, String> {
        fn check<T: PartialEq + Display>(
            field: &str,
            asked: Option<T>,
            given: Option<T>,
        ) -> Result<(), String> {
            match asked.zip(given) {
                Some((asked, given)) if asked != given => {
                    Err(format!("spec.{field} is {asked}, and the namespace is granted {given}"))
                }
                _ => Ok(()),
            }
        }
        let given = self.limit(spec)?;
        check("maxRate", spec.max_rate, given.max_rate)?;
        check("memory", spec.memory, given.memory)?;
        check("tunnels", spec.tunnels, given.tunnels)?;
        check("exchanges", spec.exchanges, given.exchanges)?;
        check("classes", spec.classes, given.classes)?;
        check("minSpacing", spec.min_spacing, given.min_spacing)?;
        Ok(given)
    }

    /// `settings` with their quotas cut to the grant's, or why no quota would do.
    pub(super) fn limit(&self, settings: &Settings) -> Result<Settings, String> {
        fn least<T: Ord>(asked: Option<T>, granted: Option<T>) -> Option<T> {
            asked.into_iter().chain(granted).min()
        }
        let endpoint = Endpoint::of(settings);
        if !self.has_port(endpoint.port) {
            return Err(format!(
                "spec.port is {}, which is not in the namespace's {PREFIX}ports",
                endpoint.port
            ));
        }
        if !self.addresses.iter().any(|it| it.contains(&endpoint.addresses)) {
            return Err(format!("spec.address must be one of the namespace's {PREFIX}addresses"));
        }
        if !selects(&self.nodes, &settings.node_selector) {
            return Err(format!("spec.nodeSelector must have the labels in the namespace's {PREFIX}nodes"));
        }
        if settings.is_outward() && !self.outward {
            return Err(format!("spec.outward and spec.parent need the namespace to have {PREFIX}outward"));
        }
        Ok(Settings {
            max_rate: least(settings.max_rate, Some(self.max_rate)),
            memory: least(settings.memory, Some(self.memory)),
            tunnels: least(settings.tunnels, self.tunnels),
            exchanges: least(settings.exchanges, self.exchanges),
            classes: least(settings.classes, self.classes),
            min_spacing: settings.min_spacing.max(self.min_spacing),
            ..settings.clone()
        })
    }
}

/// The names and values that have yet to be read.
struct Annotations<'a>(Vec<(&'a str, &'a str)>);

impl Annotations<'_> {
    fn take<T>(
        &mut self,
        name: &str,
        expected: &str,
        read: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>, String> {
        let Some(index) = self.0.iter().position(|&(other, _)| other == name) else { return Ok(None) };
        let value = read(self.0.remove(index).1.trim());
        value.map(Some).ok_or_else(|| format!("the annotation {PREFIX}{name} must be {expected}"))
    }

    fn count(&mut self, name: &str, most: u32) -> Result<Option<u32>, String> {
        let read = |text: &str| text.parse().ok().filter(|count| (1..=most).contains(count));
        self.take(name, &format!("a whole number from 1 to {most}"), read)
    }
}

fn list<T>(read: fn(&str) -> Option<T>) -> impl Fn(&str) -> Option<Vec<T>> {
    move |text| text.split(',').map(|item| read(item.trim())).collect()
}

fn read_ports(text: &str) -> Option<RangeInclusive<u16>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let ports = first.trim().parse().ok()?..=last.trim().parse().ok()?;
    (!ports.is_empty() && !ports.contains(&0)).then_some(ports)
}

/// `192.0.2.7/24` is refused: it could mean the address, as in `shaper.toml`, or its whole network.
fn read_network(text: &str) -> Option<Addresses> {
    let network = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from)).ok()?;
    (network == network.trunc()).then(|| Addresses::of(network))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::cluster::fixtures::{grant, settings};

    #[test]
    fn a_bad_grant_is_refused_with_its_annotation() {
        assert_eq!(Grant::read(&Labels::from([("other/ports".into(), "1".into())])), Ok(None));
        let bad = [
            "ports=0",
            "ports=0-9",
            "ports=9-1",
            "ports=65536",
            "ports=",
            "ports=1,",
            "addresses=192.0.2.7/24",
            "addresses=",
            "addresses=host",
            "memory=32M",
            "memory=0Mi",
            "max-rate=0",
            "max-rate=1k",
            "classes=4097",
            "tenants=-1",
            "outward=yes",
            "nodes=pool",
            "nodes=a!=b",
            "min-spacing=5",
            "maxrate=1",
        ];
        for annotation in bad {
            let name = annotation.split('=').next().unwrap();
            assert!(grant(annotation).unwrap_err().contains(&format!("{PREFIX}{name} ")), "{annotation}");
        }
        let alone = Labels::from([(format!("{PREFIX}ports"), "1".into())]);
        assert!(Grant::read(&alone).unwrap_err().contains("max-rate is missing"));
    }

    #[test]
    fn no_form_of_an_address_leads_outside_the_grant() {
        for (granted, address, is_admitted) in [
            ("192.0.2.16/28", json!("192.0.2.31"), true),
            ("192.0.2.16/28", json!("::ffff:192.0.2.16"), true),
            ("192.0.2.16/28", json!("192.0.2.32"), false),
            ("192.0.2.16/28", json!("::ffff:192.0.2.32"), false),
            ("192.0.2.16/28", json!("::192.0.2.16"), false),
            ("192.0.2.16/28", Value::Null, false),
            ("0.0.0.0/1", json!("0.0.0.0"), false),
            ("0.0.0.0/1", json!("::ffff:0.0.0.0"), false),
            ("0.0.0.0/0", json!("0.0.0.0"), true),
            ("0.0.0.0/0", json!("::"), false),
            ("::/1", json!("::"), false),
            ("192.0.2.7,2001:db8::/64", json!("2001:db8::7"), true),
            ("::/0", Value::Null, true),
        ] {
            let grant = grant(&format!("addresses={granted}")).unwrap().unwrap();
            let admitted = grant.admit(&settings(json!({ "port": 1, "address": address })));
            assert_eq!(admitted.is_ok(), is_admitted, "{address} in {granted}");
        }
    }

    #[test]
    fn each_quota_is_a_default_and_a_limit() {
        let grant = grant("tunnels=5 exchanges=6 classes=7 min-spacing=1ms nodes=pool=a").unwrap().unwrap();
        let admit = |field: &str, value| {
            let mut spec = json!({ "port": 1, "nodeSelector": { "pool": "a", "zone": "b" } });
            spec[field] = value;
            grant.admit(&settings(spec)).map(|given| json!(given)[field].clone())
        };
        for (field, granted, within, beyond) in [
            ("maxRate", json!(1000), json!(999), json!(1001)),
            ("memory", json!("32Mi"), json!("31Mi"), json!("1Gi")),
            ("tunnels", json!(5), json!(4), json!(6)),
            ("exchanges", json!(6), json!(5), json!(7)),
            ("classes", json!(7), json!(6), json!(8)),
            ("minSpacing", json!("1ms"), json!("2ms"), json!("999us")),
        ] {
            assert_eq!(admit(field, Value::Null), Ok(granted));
            assert_eq!(admit(field, within.clone()), Ok(within));
            assert!(admit(field, beyond).unwrap_err().starts_with(&format!("spec.{field} is")));
        }
        for (field, value) in [
            ("port", json!(0)),
            ("port", json!(10)),
            ("outward", json!(true)),
            ("parent", json!("web")),
            ("nodeSelector", json!({})),
            ("nodeSelector", json!({ "pool": "b" })),
        ] {
            assert!(admit(field, value).unwrap_err().contains(&format!("spec.{field}")), "{field}");
        }
    }
}
