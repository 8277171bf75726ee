//! Keeps one shaper running.

mod changes;

use std::future::pending;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use pacer_admin::Status;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};
use tracing::{error, info, warn};

use crate::admin::{Change, ChangeQueue, Server};
use crate::config::{Additions, Config, Origin};
use crate::drain::Drain;
use crate::hosted::ShaperProcess;
use crate::live_tenants::LiveTenants;
use crate::recorder::Recorder;
use crate::report::{self, Report};
use crate::run_dir::RunDir;
use crate::shaper::Shaper;
use crate::tenants::Tenants;
use crate::vm::{Machine, Pool};
use crate::{Backoff, Failure};

/// How often the shaper is checked for an answer.
const CHECK_PERIOD: Duration = Duration::from_secs(1);
/// A shaper that lasted this long is restarted as promptly as the first.
const STABLE: Duration = Duration::from_secs(30);
/// How often a shaper that drains is asked whether it has finished.
const DRAIN_PERIOD: Duration = Duration::from_millis(250);
/// How long running exchanges have when the supervisor is told to stop.
const BRIEF_DRAIN: Duration = Duration::from_secs(2);
/// How long after a drain's deadline a shaper that does not answer is stopped anyway.
const DRAIN_GRACE: Duration = Duration::from_secs(2);

/// Runs the shaper that the file at `path` describes, until it has been drained. `stop` begins a brief drain.
/// SIGHUP reads the file's tenants again.
///
/// `ready` is called each time a shaper starts to serve. The first must start, with all the tenants of the file. A
/// later one is tried for as long as it takes, unless it refuses to run.
///
/// Call this on a thread that lasts: the VM is killed when the thread that started it ends.
pub async fn supervise(
    path: &Path,
    ready: impl FnMut(&Report),
    stop: impl Future<Output = ()>,
) -> Result<()> {
    let stop = async {
        stop.await;
        BRIEF_DRAIN
    };
    supervise_with(path, ready, stop).await
}

/// Like [`supervise`], where `stop` says how long running exchanges have.
pub async fn supervise_with(
    path: &Path,
    ready: impl FnMut(&Report),
    stop: impl Future<Output = Duration>,
) -> Result<()> {
    let sighup = signal(SignalKind::hangup())?;
    let (config, additions) = Config::load_with_additions(path)?;
    let socket_dir = additions.socket_dir.as_deref();
    let run_dir = RunDir::claim(&config.run_dir)?.with_socket_dir(socket_dir)?;
    if let Err(error) = pacer_hosted::check_region_protection() {
        warn!("{error}");
    }
    let (live_tenants, config) =
        if socket_dir.is_some() { LiveTenants::open_valid(config) } else { LiveTenants::open(config) }?;
    let (reports, readers) = watch::channel(Report::default());
    let report_wanted = Arc::new(Notify::new());
    let drain = Drain::default();
    let group = config.admin_group.as_deref();
    let (mut server, change_queue) = Server::open(
        &run_dir,
        group,
        readers,
        live_tenants.saved(),
        Arc::clone(&report_wanted),
        drain.clone(),
    )?;
    let mut supervisor = Supervisor {
        live_tenants,
        recorder: Recorder::start(&config).await?,
        change_queue,
        drain: drain.clone(),
        tunnels_left: None,
        tenants: Tenants::new(&config, &run_dir)?,
        path: path.into(),
        config,
        additions,
        run_dir: &run_dir,
        shaper: None,
        starts: 0,
        sighup,
        reports,
        report_wanted: Arc::clone(&report_wanted),
    };
    supervisor.publish(&Status::default());
    let outcome = tokio::select! {
        outcome = supervisor.run(ready) => outcome,
        never = server.serve() => match never {},
        never = async { drain.begin(stop.await); pending().await } => never,
        () = drain.overdue(DRAIN_GRACE) => Ok(()),
    };
    supervisor.stop_shaper().await;
    let ending = match supervisor.tunnels_left {
        Some(0) => "drained: every exchange finished".into(),
        Some(tunnels) => format!("drained: the time ran out, and {tunnels} tunnels were closed early"),
        None => "stopped: there was no shaper to drain, or it did not answer".into(),
    };
    let outcome = supervisor.close().await.and(outcome);
    let ending = outcome.as_ref().map(|()| ending).map_err(|error| format!("{error:#}"));
    ending.iter().for_each(|ending| info!("{ending}"));
    server.close(run_dir, ending).await;
    outcome
}

struct Supervisor<'a> {
    path: PathBuf,
    config: Config,
    additions: Additions,
    run_dir: &'a RunDir,
    tenants: Tenants,
    live_tenants: LiveTenants,
    recorder: Recorder,
    change_queue: ChangeQueue,
    drain: Drain,
    /// The tunnels that a drain last found still running.
    tunnels_left: Option<usize>,
    shaper: Option<Shaper>,
    /// Shapers that have become ready.
    starts: u64,
    sighup: Signal,
    reports: watch::Sender<Report>,
    /// A caller is waiting for a report.
    report_wanted: Arc<Notify>,
}

impl Supervisor<'_> {
    async fn run(&mut self, mut ready: impl FnMut(&Report)) -> Result<()> {
        let (mut backoff, drain) = (Backoff::default(), self.drain.clone());
        loop {
            let started = tokio::select! {
                biased;
                () = drain.begun() => return Ok(()),
                started = self.start() => started,
            };
            let failure = match started {
                Ok(()) => {
                    ready(&self.reports.borrow());
                    let since = Instant::now();
                    let Err(failure) = self.watch().await else { return Ok(()) };
                    if since.elapsed() >= STABLE {
                        backoff = Backoff::default();
                    }
                    failure
                }
                Err(lost @ Failure::Lost(_)) if self.starts > 0 => lost,
                // An interface that has gone may come back.
                Err(refusal) if self.starts > 0 && self.config.shaper.options.xdp.is_some() => refusal,
                Err(failure) => bail!(failure),
            };
            if drain.has_begun() {
                error!("{failure}");
                self.tunnels_left = None;
                return Ok(());
            }
            let pause = backoff.pause();
            error!("{failure}; a new shaper starts in {pause:?}");
            self.stop_shaper().await;
            let _ = timeout(pause, drain.begun()).await;
        }
    }

    async fn start(&mut self) -> Result<(), Failure> {
        self.tenants.reconcile(&self.config.tenants, self.run_dir, None).await?;
        let shaper = match (&self.config.vm, &mut self.tenants.pool) {
            (Some(vm), Some(pool)) => {
                let machine = Machine::boot(&self.config, vm, self.additions.cache, &pool.prepare()?).await?;
                pool.booted()?;
                // A transient failure under KVM must not turn into emulation.
                self.config.vm.iter_mut().for_each(|vm| vm.accel = Some(machine.accel));
                Shaper::Vm(Box::new(machine))
            }
            _ => Shaper::Hosted(
                ShaperProcess::spawn_with(&self.config.shaper.settings, &self.config.shaper.options).await?,
            ),
        };
        let shaper = self.shaper.insert(shaper);
        self.tenants.admit(shaper).await?;
        for (tenant, refusal) in self.tenants.refusals() {
            // A live tenant can be removed only while the supervisor runs.
            if self.starts == 0 && tenant.origin == Origin::File {
                return Err(Failure::Refused(refusal));
            }
            error!("{refusal}; `pacer shaper reload` tries again");
        }
        let status = shaper.status().await?;
        self.starts += 1;
        self.publish(&status);
        Ok(())
    }

    /// Serves until the shaper is drained or lost.
    async fn watch(&mut self) -> Result<(), Failure> {
        while !self.drain.has_begun() {
            let shaper = self.shaper.as_mut().ok_or_else(|| anyhow!("no shaper is running"))?;
            let change = tokio::select! {
                biased;
                exit = shaper.exited() => return Err(anyhow!("the shaper ended ({})", exit?).into()),
                () = self.drain.begun() => break,
                _ = self.sighup.recv() => Some((Change::Reload, None)),
                Some((change, reply_to)) = self.change_queue.next() => Some((change, Some(reply_to))),
                () = self.report_wanted.notified() => None,
                () = sleep(CHECK_PERIOD) => None,
            };
            // Read the counters before a change too, since a removed tenant's are lost.
            self.check().await?;
            let Some((change, reply_to)) = change else { continue };
            let outcome = match self.apply_change(change).await.map_err(anyhow::Error::downcast::<Failure>) {
                Ok(done) => Ok(done),
                Err(Err(refusal)) => Err(refusal),
                Err(Ok(failure)) => {
                    let reason = anyhow!("{failure}; see `pacer tenant list` when a new shaper has started");
                    if let Some(reply_to) = reply_to {
                        let _ = reply_to.send(Err(reason));
                    }
                    return Err(failure);
                }
            };
            let checked = self.check().await;
            match (reply_to, outcome) {
                (Some(reply_to), outcome) => drop(reply_to.send(outcome)),
                (None, Ok(done)) => info!("{done}"),
                (None, Err(refusal)) => error!("{refusal:#}"),
            }
            checked?;
        }
        self.run_drain().await
    }

    async fn run_drain(&mut self) -> Result<(), Failure> {
        info!("draining: no new tunnel or exchange is taken");
        let mut is_late = false;
        while let Some(shaper) = &mut self.shaper {
            self.tunnels_left = Some(shaper.drain().await?);
            self.check().await?;
            if is_late || self.tunnels_left == Some(0) {
                break;
            }
            is_late = timeout(DRAIN_PERIOD, self.drain.overdue(Duration::ZERO)).await.is_ok();
        }
        Ok(())
    }

    /// Checks that the shaper still answers, and publishes its counters.
    async fn check(&mut self) -> Result<(), Failure> {
        if let Some(shaper) = &mut self.shaper {
            let status = shaper.status().await?;
            self.publish(&status);
        }
        Ok(())
    }

    /// Saves the last usage, and gives up the tenants' sockets and regions, and the state directory.
    async fn close(self) -> Result<()> {
        self.tenants.close().await;
        self.recorder.close()
    }

    async fn stop_shaper(&mut self) {
        let shaper = self.shaper.take();
        self.tenants.shaper_lost();
        self.publish(&Status::default());
        if let Some(shaper) = shaper
            && let Err(error) = shaper.stop().await
        {
            warn!("cannot stop the shaper: {error}");
        }
    }

    fn publish(&self, status: &Status) {
        self.reports.send_replace(Report {
            version: report::VERSION,
            kind: self.shaper.as_ref().map(|shaper| shaper.kind().into()),
            pid: self.shaper.as_ref().and_then(Shaper::pid),
            restarts: self.starts.saturating_sub(1),
            draining: self.drain.has_begun(),
            epochs: status.epochs,
            missed: status.missed,
            margin: status.margin,
            link: status.link,
            spare_regions: self.tenants.pool.as_ref().map(Pool::spares),
            tenants: self.tenants.report(&status.tenants),
        });
        self.recorder.observe(&self.reports.borrow());
    }
}
