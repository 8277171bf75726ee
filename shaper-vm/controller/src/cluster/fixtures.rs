//! A cluster in memory, whose agents answer at once.

use k8s_openapi::jiff::Timestamp;
use kube::api::DynamicObject;
use serde_json::{Value, json};

use super::Options;
use super::grant::Grant;
use super::objects::{Claim, Cluster, Namespace, Shaper, Tenant, Volume};
use super::plan::{Kind, Step, plan};
use crate::mirror::{Key, Objects, Write};
use crate::resource::{Assignment, Labels, Outcome, Revision, Settings, TenantStatus};

pub(super) fn settings(spec: Value) -> Settings {
    serde_json::from_value(spec).unwrap()
}

/// A grant of the ports 1 to 9, with these further `NAME=VALUE`s.
pub(super) fn grant(annotations: &str) -> Result<Option<Grant>, String> {
    let pairs = "ports=1-9 max-rate=1000 memory=32Mi".split(' ').chain(annotations.split_whitespace());
    let pairs = pairs.map(|pair| pair.split_once('=').unwrap());
    Grant::read(&pairs.map(|(name, value)| (format!("grant.pacer.internal/{name}"), value.into())).collect())
}

fn key(path: &str) -> Key {
    path.split_once('/').map(|(namespace, name)| Key::new(namespace, name)).unwrap()
}

pub(super) struct World {
    pub(super) options: Options,
    namespaces: Objects<Namespace>,
    pub(super) tenants: Objects<Tenant>,
    pub(super) nodes: Objects<Labels>,
    pub(super) shapers: Objects<Shaper>,
    pub(super) claims: Objects<Claim>,
    pub(super) volumes: Objects<Volume>,
    /// No shaper takes these.
    pub(super) busy_ports: Vec<u16>,
    pub(super) dead_agents: Vec<Key>,
    clock: i64,
}

impl World {
    /// Each node's name is its number, and so is its label `name`.
    pub(super) fn with_nodes(count: usize) -> Self {
        let node = |name: String| (Key::global(&name), Labels::from([("name".into(), name)]));
        Self {
            options: Options { socket_dir: "/sockets".into(), node_selector: Vec::new() },
            namespaces: Objects::new(),
            tenants: Objects::new(),
            nodes: (0..count).map(|number| node(number.to_string())).collect(),
            shapers: Objects::new(),
            claims: Objects::new(),
            volumes: Objects::new(),
            busy_ports: Vec::new(),
            dead_agents: Vec::new(),
            clock: 0,
        }
    }

    fn uid(&mut self) -> String {
        self.clock += 1;
        format!("{:012x}", self.clock)
    }

    /// Like the other changes, this first lets the earlier ones take effect.
    pub(super) fn grant(&mut self, namespace: &str, annotations: &str) {
        self.settle();
        let key = Key::global(namespace);
        let uid = self.namespaces.remove(&key).map_or_else(|| self.uid(), |earlier| earlier.uid);
        self.namespaces.insert(key, Namespace { uid, grant: grant(annotations) });
    }

    /// Creates or edits the tenant `NAMESPACE/NAME`.
    pub(super) fn put(&mut self, path: &str, spec: Value) {
        if self.tenants.contains_key(&key(path)) {
            self.settle();
        }
        let new = Tenant::read(self.object(&key(path), json!({ "spec": spec }))).unwrap();
        let tenant = match self.tenants.remove(&key(path)) {
            Some(old) => Tenant { spec: new.spec, generation: old.generation + 1, ..old },
            None => new,
        };
        self.tenants.insert(key(path), tenant);
    }

    pub(super) fn delete(&mut self, path: &str) {
        self.settle();
        self.tenants.remove(&key(path));
    }

    pub(super) fn status(&mut self, path: &str) -> TenantStatus {
        self.settle();
        self.tenants[&key(path)].status.clone()
    }

    /// A tenant's reason, and the ports of its accepted settings.
    pub(super) fn summary(&mut self, path: &str) -> String {
        let TenantStatus { conditions, accepted, .. } = self.status(path);
        format!("{} {:?}", conditions[0].reason, Vec::from_iter(accepted.iter().map(|it| it.port)))
    }

    /// Runs the controller and the agents until they write no more, and returns how often the controller did.
    pub(super) fn settle(&mut self) -> usize {
        let mut writes = 0;
        for _ in 0..20 {
            self.run_agents();
            let now = Timestamp::from_second(self.clock).unwrap();
            let Self { namespaces, tenants, nodes, shapers, claims, volumes, options, .. } = &*self;
            let steps = plan(
                Cluster { namespaces, tenants, nodes, shapers, claims, volumes },
                options,
                |_| None,
                now,
            );
            if steps.is_empty() {
                return writes;
            }
            writes += steps.len();
            steps.into_iter().for_each(|step| self.write(step));
        }
        panic!("the controller never stops writing");
    }

    fn run_agents(&mut self) {
        let is_free =
            |text: &&String| self.busy_ports.iter().all(|port| !text.contains(&format!("port = {port}\n")));
        let outcome = |tenant: &Assignment| {
            let serving = tenant.settings.iter().find(is_free);
            let refusal = (serving != tenant.settings.first()).then_some("busy");
            let (address, serving) =
                (serving.map(|_| "somewhere".into()), serving.map(|text| Revision::of(text)));
            (tenant.id.clone(), Outcome { serving, address, ..Outcome::unserved(tenant, refusal) })
        };
        for (_, shaper) in self.shapers.iter_mut().filter(|(node, _)| !self.dead_agents.contains(node)) {
            shaper.outcomes = Some(shaper.assigned.iter().flatten().map(outcome).collect());
        }
    }

    fn object(&mut self, key: &Key, mut body: Value) -> DynamicObject {
        let (uid, created) = (self.uid(), Timestamp::from_second(self.clock).unwrap().to_string());
        body["metadata"] =
            json!({ "name": key.name, "uid": uid, "generation": 1, "creationTimestamp": created });
        serde_json::from_value(body).unwrap()
    }

    fn write(&mut self, Step { target: (kind, key), write, .. }: Step) {
        let body = match write {
            Write::Create(body) | Write::Patch(body) | Write::PatchStatus(body) => body,
            Write::Delete(uid) => {
                self.shapers.retain(|_, it| it.uid != uid);
                self.claims.retain(|_, it| it.uid != uid);
                return self.volumes.retain(|_, it| it.uid != uid);
            }
        };
        let object = self.object(&key, body);
        match kind {
            Kind::Tenant => self.tenants.get_mut(&key).unwrap().status = Tenant::read(object).unwrap().status,
            Kind::Shaper => {
                let outcomes = self.shapers.remove(&key).and_then(|earlier| earlier.outcomes);
                self.shapers.insert(key, Shaper { outcomes, ..Shaper::read(object).unwrap() });
            }
            Kind::Claim => assert!(self.claims.insert(key, Claim::read(object).unwrap()).is_none()),
            Kind::Volume => assert!(self.volumes.insert(key, Volume::read(object).unwrap()).is_none()),
        }
    }
}
