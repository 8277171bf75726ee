//! The files that `serve` reads at its start, and again on SIGHUP, on `pacer reload`, or with `--watch` when they change.

use std::cell::Cell;
use std::future::pending;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use pacer_config::text::read_text;
use pacer_engine::Config as EngineConfig;
use pacer_proxy::{Http, ServerProxy};
use pacer_user::{ClassSet, Keyring, Listener, Name, ShaperConfig};
use tokio::signal::unix::Signal;
use tokio::sync::mpsc::Receiver;
use tokio::task::spawn_blocking;
use tokio::time::sleep;
use tracing::{error, info, warn};

use crate::keys::KeyArgs;
use crate::proxy_args::HttpArgs;
use crate::status::ReloadRequest;
use crate::watch::{self, Versions, Watch};
use crate::{describe, keys};

pub(crate) struct Files {
    pub classes: PathBuf,
    pub keys: KeyArgs,
    pub http: HttpArgs,
}

/// What the files hold.
pub(crate) struct Contents {
    pub classes: ClassSet,
    pub classes_text: String,
    pub shaper: ShaperConfig,
    pub keys: Keyring,
    pub http: Option<Http>,
}

impl Files {
    /// A directory of keys that cannot be listed counts as empty. Reading it will say why.
    pub(crate) fn versions(&self) -> Versions {
        let others = [&self.classes].into_iter().chain(&self.keys.revoked).chain(self.http.paths());
        Versions::of(keys::files(&self.keys.paths).unwrap_or_default().into_iter().chain(others.cloned()))
    }

    pub(crate) fn read(&self) -> Result<Contents> {
        let classes_text = read_text(&self.classes)?;
        let (mut classes, shaper) = ShaperConfig::parse_server(&classes_text, &self.classes)?;
        classes.policy.keys_per_client = keys::KEYS_PER_CLIENT;
        let keys = self.keys.load()?;
        let http = self.http.load(&classes.classes, &self.classes)?;
        Ok(Contents { classes, classes_text, shaper, keys, http })
    }
}

/// Logs the classes on offer, except those already in `before`.
pub(crate) fn log_classes(set: &ClassSet, before: &ClassSet, payload: usize, shaper: Option<&EngineConfig>) {
    for (class, options) in set.iter() {
        if !before.classes.contains(&class) || before.options_of(class.name) != options {
            info!("{}", describe::class(&class, &options, payload, shaper));
        }
    }
    if set.classes.iter().all(|class| class.name != Name::DEFAULT) {
        warn!("no class is named `default`, so each client must name one with --class");
    }
}

/// What the reloads so far have left.
#[derive(Default)]
pub(crate) struct Outcome {
    /// Whether the last one failed.
    pub is_stale: Cell<bool>,
    pub has_no_key: Cell<bool>,
}

/// Brings a running server up to date with its files.
pub(crate) struct Reloader<'a> {
    pub files: Arc<Files>,
    pub listener: &'a Listener,
    pub proxy: &'a ServerProxy,
    /// Those in force.
    pub classes: ClassSet,
    /// The `[shaper]` table as it was at the start.
    pub shaper_table: ShaperConfig,
    pub payload: usize,
    /// The settings of its shaper, unless that is a provider's.
    pub shaper: Option<EngineConfig>,
    pub is_recording: bool,
    pub watch: Option<Watch>,
    pub outcome: &'a Outcome,
}

impl Reloader<'_> {
    /// Reloads, one at a time, for ever.
    pub(crate) async fn run(mut self, mut hangups: Signal, mut requests: Receiver<ReloadRequest>) {
        loop {
            let request = tokio::select! {
                _ = hangups.recv() => None,
                () = self.changed() => None,
                Some(request) = requests.recv() => Some(request),
            };
            let outcome = self.reload().await.map_err(|error| format!("nothing has changed: {error:#}"));
            self.outcome.is_stale.set(outcome.is_err());
            match &outcome {
                Ok(summary) => info!("{summary}"),
                Err(error) => error!("{error}"),
            }
            if let Some(request) = request {
                request.answer(&outcome);
            }
        }
    }

    /// Waits until watched files should be read again. This is safe to cancel.
    async fn changed(&mut self) {
        let Some(watch) = &mut self.watch else { return pending().await };
        loop {
            sleep(watch::PERIOD).await;
            let files = Arc::clone(&self.files);
            if spawn_blocking(move || files.versions()).await.is_ok_and(|versions| watch.look(versions)) {
                return;
            }
        }
    }

    async fn reload(&mut self) -> Result<String> {
        // This thread hands cells to the shaper, so it must not wait for a disk.
        let files = Arc::clone(&self.files);
        let Contents { classes, shaper, keys, http, .. } = spawn_blocking(move || files.read()).await??;
        let file = self.files.classes.display();
        ensure!(
            !self.is_recording || classes.iter().eq(self.classes.iter()),
            "the log of --record describes the classes as they were; undo the change to {file}, or restart"
        );
        let applied = self.listener.reconfigure_with(&classes, &keys).await;
        applied.with_context(|| format!("cannot serve {file}"))?;
        if let Some((current, next)) = self.proxy.http().zip(http) {
            current.replace(next);
        }
        log_classes(&classes, &self.classes, self.payload, self.shaper.as_ref());
        self.classes = classes;
        self.outcome.has_no_key.set(keys::count(&keys) == 0);
        if self.outcome.has_no_key.get() {
            warn!("--key now names no *.key file that is not revoked, so no client is admitted");
        }
        self.proxy.refresh_names().await;
        Ok(self.summary(&keys, &shaper))
    }

    fn summary(&self, keyring: &Keyring, shaper: &ShaperConfig) -> String {
        let count = |number, one, many| format!("{number} {}", if number == 1 { one } else { many });
        let (keys, classes) = (
            count(keys::count(keyring), "key", "keys"),
            count(self.classes.classes.len(), "class", "classes"),
        );
        let rest = if *shaper == self.shaper_table { "" } else { "; the change to [shaper] takes a restart" };
        let revoked = match keyring.revoked.entries().len() {
            0 => String::new(),
            number => format!(", {}", count(number, "revoked name", "revoked names")),
        };
        format!("reloaded {keys}{revoked} and {classes}{rest}")
    }
}
