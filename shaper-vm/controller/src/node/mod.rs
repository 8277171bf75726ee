//! The agent beside each shaper.

mod reconcile;
mod supervisor;

use std::convert::Infallible;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use kube::api::DynamicObject;
use kube::runtime::watcher;
use kube::{Client, ResourceExt};
use serde_json::json;
use tokio::sync::Notify;
use tokio::time::timeout;
use tracing::warn;

use self::reconcile::Reconciler;
use self::supervisor::{AdminSocket, Supervisor};
use crate::health::Readiness;
use crate::mirror::{self, Key, Mirror, Write};
use crate::resource::{Outcome, Shaper, ShaperSpec, ShaperStatus};

/// How often the supervisor is checked, since it tells nobody of a restart.
const PERIOD: Duration = Duration::from_secs(1);
/// The pause after a status that could not be written, so that a fleet does not press an API server that is in trouble.
const REPORT_PAUSE: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub(crate) struct Options {
    /// This node's name
    #[arg(long, value_name = "NAME")]
    node: String,
    /// The supervisor's `run_dir`
    #[arg(long, value_name = "DIR")]
    run_dir: PathBuf,
}

#[derive(Clone, PartialEq)]
struct Object {
    uid: String,
    spec: ShaperSpec,
    status: Option<ShaperStatus>,
}

impl Object {
    fn read(mut object: DynamicObject) -> Option<Self> {
        let spec =
            mirror::take(&mut object, "spec").inspect_err(|error| warn!("cannot read the Shaper: {error}"));
        Some(Self { uid: object.uid()?, spec: spec.ok()?, status: mirror::take(&mut object, "status").ok() })
    }
}

pub(crate) async fn run(
    Options { node, run_dir }: Options,
    client: Client,
    readiness: &Readiness,
) -> Infallible {
    let (shapers, changed) = (Mirror::new::<Shaper>(&client), Notify::new());
    let own = watcher::Config::default().fields(&format!("metadata.name={node}"));
    let mut agent = Agent {
        key: Key::global(&node),
        shapers: &shapers,
        supervisor: AdminSocket(run_dir),
        reconciler: Reconciler::default(),
        trouble: None,
        next_report: Instant::now(),
    };
    let work = async {
        loop {
            readiness.set(agent.pass().await);
            let _ = timeout(PERIOD, changed.notified()).await;
        }
    };
    tokio::select! {
        never = shapers.follow(own, Object::read, &changed) => never,
        never = work => never,
    }
}

struct Agent<'a> {
    key: Key,
    shapers: &'a Mirror<Object>,
    supervisor: AdminSocket,
    reconciler: Reconciler,
    /// What was last logged about the supervisor.
    trouble: Option<String>,
    next_report: Instant,
}

impl Agent<'_> {
    /// Returns whether it has heard from both the API server and the supervisor.
    async fn pass(&mut self) -> bool {
        let Some(object) = self.shapers.objects().map(|objects| objects.get(&self.key).cloned()) else {
            return false;
        };
        // Only a list of tenants removes one. The lack of a list changes nothing.
        let Some(Object { uid, spec, status }) = object else {
            return self.supervisor.tenants().await.is_ok();
        };
        let outcomes = self.reconciler.run(&self.supervisor, &spec.tenants, Instant::now()).await;
        let trouble = outcomes.as_ref().err().map(|error| format!("{error:#}"));
        if trouble != self.trouble {
            trouble.iter().for_each(|trouble| warn!("{trouble}"));
            self.trouble = trouble;
        }
        let unserved = |tenant| Outcome::unserved(tenant, Some("the shaper is not running"));
        let report = ShaperStatus {
            tenants: outcomes.unwrap_or_else(|_| spec.tenants.iter().map(unserved).collect()),
        };
        if status.as_ref() != Some(&report) && Instant::now() >= self.next_report {
            let patch = json!({ "metadata": { "uid": uid }, "status": report });
            if let Err(error) = self.shapers.write(&self.key, Write::PatchStatus(patch)).await {
                warn!("cannot write the status of Shaper {}: {error}", self.key);
                self.next_report = Instant::now() + REPORT_PAUSE;
            }
            self.shapers.catch_up().await;
        }
        self.trouble.is_none()
    }
}
