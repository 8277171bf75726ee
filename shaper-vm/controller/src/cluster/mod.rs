//! The one controller of a cluster.
//!
//! Each pass [plans](plan) from the whole cluster as it is now, and writes what differs. A burst of changes so costs
//! one pass, and a controller that was killed needs nothing from its predecessor.

mod admission;
#[cfg(test)]
mod fixtures;
mod grant;
mod objects;
mod placement;
mod plan;
mod status;
mod volume;

use std::collections::HashMap;
use std::convert::Infallible;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::jiff::Timestamp;
use kube::Client;
use kube::core::PartialObjectMeta;
use kube::runtime::watcher::Config;
use pacer_control::Backoff;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout_at};
use tracing::{info, warn};

use self::objects::{Claim, Cluster, Namespace, Shaper, Tenant, Volume};
use self::plan::{Kind, Step, Target};
use crate::health::Readiness;
use crate::mirror::Mirror;
use crate::resource::{self, Labels, read_label};

/// The least pause between two passes.
const PAUSE: Duration = Duration::from_millis(50);
const CONCURRENT_WRITES: usize = 16;
/// News from its nodes is written to a tenant's status once in this time for each of them. Otherwise the restart of
/// N shapers would write N statuses of N entries.
const STATUS_PERIOD_PER_NODE: Duration = Duration::from_millis(20);
/// A pass writes at most so many such statuses, so that the next, which may take a tenant away, is not kept waiting.
const MAX_ROUTINE_WRITES: usize = 256;
/// How long the last write to an object is remembered.
const MEMORY: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The nodes' directory that is each supervisor's `socket_dir`
    #[arg(long, value_name = "DIR", value_parser = read_directory)]
    socket_dir: String,
    /// A label of the nodes that have a shaper; repeat it for several [default: all nodes]
    #[arg(long, value_name = "KEY=VALUE", value_parser = |text: &str| read_label(text).ok_or("expected KEY=VALUE"))]
    node_selector: Vec<(String, String)>,
}

fn read_directory(text: &str) -> Result<String, &'static str> {
    let path = text.trim_end_matches('/');
    path.starts_with('/').then(|| path.into()).ok_or("expected an absolute path, such as /run/pacer/tenants")
}

struct Mirrors {
    namespaces: Mirror<Namespace>,
    tenants: Mirror<Tenant>,
    nodes: Mirror<Labels>,
    shapers: Mirror<Shaper>,
    claims: Mirror<Claim>,
    volumes: Mirror<Volume>,
}

pub(crate) async fn run(options: Options, client: Client, readiness: &Readiness) -> Infallible {
    let mirrors = Mirrors {
        namespaces: Mirror::new::<core::Namespace>(&client),
        tenants: Mirror::new::<resource::Tenant>(&client),
        nodes: Mirror::new::<core::Node>(&client),
        shapers: Mirror::new::<resource::Shaper>(&client),
        claims: Mirror::new::<core::PersistentVolumeClaim>(&client),
        volumes: Mirror::new::<core::PersistentVolume>(&client),
    };
    let (all, changed) = (Config::default, &Notify::new());
    let own = || all().labels(&format!("{}={}", volume::LABEL.0, volume::LABEL.1));
    let selector: Vec<_> =
        options.node_selector.iter().map(|(key, value)| format!("{key}={value}")).collect();
    let labels = |node: PartialObjectMeta| Some(node.metadata.labels.unwrap_or_default());
    let mut controller = Controller { mirrors: &mirrors, options: &options, writes: HashMap::new() };
    tokio::select! {
        never = mirrors.namespaces.follow(all(), Namespace::read, changed) => never,
        never = mirrors.tenants.follow(all(), Tenant::read, changed) => never,
        never = mirrors.nodes.follow(all().labels(&selector.join(",")), labels, changed) => never,
        never = mirrors.shapers.follow(all(), Shaper::read, changed) => never,
        never = mirrors.claims.follow(own(), Claim::read, changed) => never,
        never = mirrors.volumes.follow(own(), Volume::read, changed) => never,
        never = controller.run(changed, readiness) => never,
    }
}

struct Controller<'a> {
    mirrors: &'a Mirrors,
    options: &'a Options,
    writes: HashMap<Target, LastWrite>,
}

struct LastWrite {
    at: Instant,
    failure: Option<Failure>,
}

struct Failure {
    message: String,
    backoff: Backoff,
    pause: Duration,
}

impl Controller<'_> {
    async fn run(&mut self, changed: &Notify, readiness: &Readiness) -> Infallible {
        loop {
            let start = Instant::now();
            let steps = self.plan();
            let planning = start.elapsed();
            readiness.set(steps.is_some());
            let wake = self.carry_out(steps.unwrap_or_default()).await;
            // The watches share this thread, and need their time.
            sleep(PAUSE.max(planning)).await;
            match wake {
                Some(wake) => drop(timeout_at(wake, changed.notified()).await),
                None => changed.notified().await,
            }
        }
    }

    /// `None` until every kind of object has been listed.
    fn plan(&self) -> Option<Vec<Step>> {
        let Mirrors { namespaces, tenants, nodes, shapers, claims, volumes } = self.mirrors;
        let cluster = Cluster {
            namespaces: &*namespaces.objects()?,
            tenants: &*tenants.objects()?,
            nodes: &*nodes.objects()?,
            shapers: &*shapers.objects()?,
            claims: &*claims.objects()?,
            volumes: &*volumes.objects()?,
        };
        let failure = |target: &Target| Some(self.writes.get(target)?.failure.as_ref()?.message.as_str());
        Some(plan::plan(cluster, self.options, failure, Timestamp::now()))
    }

    /// Returns when the next pass is due, even if nothing changes.
    async fn carry_out(&mut self, steps: Vec<Step>) -> Option<Instant> {
        let (now, mirrors) = (Instant::now(), self.mirrors);
        self.writes.retain(|_, last| now < last.at + MEMORY);
        let (mut due, mut later): (Vec<_>, Vec<_>) =
            steps.into_iter().partition(|step| self.due(step).is_none_or(|due| due <= now));
        due.sort_by_key(|step| step.nodes.map(|_| self.due(step)));
        let urgent = due.partition_point(|step| step.nodes.is_none());
        later.extend(due.drain(due.len().min(urgent + MAX_ROUTINE_WRITES)..));
        let mut wake = later.iter().map(|step| self.due(step).unwrap_or(now)).min();
        let writes = stream::iter(due).map(async |Step { target, write, .. }| {
            let outcome = match &target {
                (Kind::Tenant, key) => mirrors.tenants.write(key, write).await,
                (Kind::Shaper, key) => mirrors.shapers.write(key, write).await,
                (Kind::Claim, key) => mirrors.claims.write(key, write).await,
                (Kind::Volume, key) => mirrors.volumes.write(key, write).await,
            };
            (target, outcome)
        });
        let outcomes: Vec<_> = writes.buffer_unordered(CONCURRENT_WRITES).collect().await;
        for (target, outcome) in outcomes {
            // A failure changes no object, and yet belongs in a status.
            wake = outcome.is_err().then_some(now).or(wake);
            self.record(target, outcome);
        }
        tokio::join!(
            mirrors.tenants.catch_up(),
            mirrors.shapers.catch_up(),
            mirrors.claims.catch_up(),
            mirrors.volumes.catch_up()
        );
        wake
    }

    fn due(&self, step: &Step) -> Option<Instant> {
        let last = self.writes.get(&step.target)?;
        let period = || STATUS_PERIOD_PER_NODE * step.nodes.and_then(|it| it.try_into().ok()).unwrap_or(0);
        Some(last.at + last.failure.as_ref().map_or_else(period, |failure| failure.pause))
    }

    fn record(&mut self, target: Target, outcome: kube::Result<()>) {
        let ((kind, key), earlier) = (&target, self.writes.remove(&target).and_then(|last| last.failure));
        let failure = match outcome {
            Ok(()) => {
                earlier.inspect(|_| info!("{kind:?} {key} is written after all"));
                None
            }
            Err(error) => {
                let message =
                    if let kube::Error::Api(status) = error { status.message } else { error.to_string() };
                if earlier.as_ref().is_none_or(|earlier| earlier.message != message) {
                    warn!("cannot write {kind:?} {key}: {message}");
                }
                let mut backoff = earlier.map(|earlier| earlier.backoff).unwrap_or_default();
                Some(Failure { message, pause: backoff.pause(), backoff })
            }
        };
        self.writes.insert(target, LastWrite { at: Instant::now(), failure });
    }
}
