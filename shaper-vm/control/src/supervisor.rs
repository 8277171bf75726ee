//! Keeps one shaper running.

use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use pacer_admin::Status;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::{Notify, watch};
use tokio::time::sleep;
use tracing::{error, info, warn};

use crate::config::Config;
use crate::hosted::ShaperProcess;
use crate::report::{self, Report};
use crate::run_dir::RunDir;
use crate::shaper::Shaper;
use crate::tenants::Tenants;
use crate::vm::{Machine, Pool};
use crate::{Backoff, Failure};

/// How often the shaper must show that it still answers.
const CHECK_PERIOD: Duration = Duration::from_secs(1);
/// A shaper that lasted this long is restarted as promptly as the first.
const STABLE: Duration = Duration::from_secs(30);

/// Runs the shaper that the file at `path` describes, until `stop`. SIGHUP reads the file's tenants again.
///
/// `ready` is called each time a shaper starts to serve. The first must start, with all its tenants. A
/// later one is tried for as long as it takes, unless it refuses to run.
///
/// Call this on a thread that lasts: the VM is killed when the thread that started it ends.
pub async fn supervise(
    path: &Path,
    ready: impl FnMut(&Report),
    stop: impl Future<Output = ()>,
) -> Result<()> {
    let hangups = signal(SignalKind::hangup())?;
    let config = Config::load(path)?;
    let run_dir = RunDir::claim(&config.run_dir)?;
    let status_socket = run_dir.listen(report::SOCKET)?;
    let (reports, readers) = watch::channel(Report::default());
    let wanted = Arc::new(Notify::new());
    let mut supervisor = Supervisor {
        tenants: Tenants::new(&config, &run_dir)?,
        path: path.into(),
        config,
        run_dir: &run_dir,
        shaper: None,
        starts: 0,
        hangups,
        reports,
        wanted: Arc::clone(&wanted),
    };
    supervisor.publish(&Status::default());
    let outcome = tokio::select! {
        Err(error) = supervisor.run(ready) => Err(error),
        never = report::serve(&status_socket, readers, wanted) => never,
        () = stop => Ok(()),
    };
    supervisor.stop_shaper().await;
    supervisor.tenants.close().await;
    outcome
}

struct Supervisor<'a> {
    path: PathBuf,
    config: Config,
    run_dir: &'a RunDir,
    tenants: Tenants,
    shaper: Option<Shaper>,
    /// Shapers that have become ready.
    starts: u64,
    hangups: Signal,
    reports: watch::Sender<Report>,
    /// Somebody is waiting for a report.
    wanted: Arc<Notify>,
}

impl Supervisor<'_> {
    async fn run(&mut self, mut ready: impl FnMut(&Report)) -> Result<Infallible> {
        let mut backoff = Backoff::default();
        loop {
            let failure = match self.start().await {
                Ok(()) => {
                    ready(&self.reports.borrow());
                    let since = Instant::now();
                    let Err(failure) = self.watch().await;
                    if since.elapsed() >= STABLE {
                        backoff = Backoff::default();
                    }
                    failure
                }
                Err(lost @ Failure::Lost(_)) if self.starts > 0 => lost,
                Err(failure) => bail!(failure),
            };
            let pause = backoff.pause();
            error!("{failure}; a new shaper starts in {pause:?}");
            self.stop_shaper().await;
            sleep(pause).await;
        }
    }

    async fn start(&mut self) -> Result<(), Failure> {
        self.tenants.reconcile(&self.config.tenants, self.run_dir, None).await?;
        let shaper = match (&self.config.vm, &mut self.tenants.pool) {
            (Some(vm), Some(pool)) => {
                let machine = Machine::boot(&self.config, vm, &pool.prepare()?).await?;
                // A passing failure under KVM must not turn into emulation.
                self.config.vm.iter_mut().for_each(|vm| vm.accel = Some(machine.accel));
                Shaper::Vm(Box::new(machine))
            }
            _ => Shaper::Hosted(ShaperProcess::spawn(&self.config.shaper.settings).await?),
        };
        let shaper = self.shaper.insert(shaper);
        self.tenants.admit(shaper, &self.config).await?;
        for refusal in self.tenants.refusals() {
            if self.starts == 0 {
                return Err(Failure::Refused(refusal));
            }
            error!("{refusal}; send SIGHUP to try again");
        }
        let status = shaper.status().await?;
        self.starts += 1;
        self.publish(&status);
        Ok(())
    }

    /// Serves until the shaper is lost.
    async fn watch(&mut self) -> Result<Infallible, Failure> {
        while let Some(shaper) = &mut self.shaper {
            let hangup = tokio::select! {
                biased;
                exit = shaper.exited() => return Err(anyhow!("the shaper ended ({})", exit?).into()),
                _ = self.hangups.recv() => true,
                () = self.wanted.notified() => false,
                () = sleep(CHECK_PERIOD) => false,
            };
            if hangup && reload(&self.path, &mut self.config) {
                self.tenants.reconcile(&self.config.tenants, self.run_dir, Some(shaper)).await?;
                self.tenants.admit(shaper, &self.config).await?;
                self.tenants.refusals().for_each(|refusal| error!("{refusal}"));
                info!("reloaded {}", self.path.display());
            }
            let status = shaper.status().await?;
            self.publish(&status);
        }
        Err(anyhow!("no shaper is running").into())
    }

    async fn stop_shaper(&mut self) {
        let shaper = self.shaper.take();
        self.tenants.orphan();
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
            epochs: status.epochs,
            missed: status.missed,
            margin: status.margin,
            link: status.link,
            spare_regions: self.tenants.pool.as_ref().map(Pool::spares),
            tenants: self.tenants.report(&status.tenants),
        });
    }
}

/// Takes the file's tenants into `config`, and says whether it could.
fn reload(path: &Path, config: &mut Config) -> bool {
    let mut new = match Config::load(path) {
        Ok(new) => new,
        Err(error) => {
            error!("{error} (nothing has changed)");
            return false;
        }
    };
    // The tenants were checked against the file's network, so they suit no other.
    if new.vm.as_ref().map(|vm| &vm.network) != config.vm.as_ref().map(|vm| &vm.network) {
        error!(
            "{}: another network needs a restart of `pacer shaper run` (nothing has changed)",
            path.display()
        );
        return false;
    }
    config.tenants.clone_from(&new.tenants);
    if let Some((new, old)) = new.vm.as_mut().zip(config.vm.as_ref()) {
        new.accel = new.accel.or(old.accel);
    }
    if new != *config {
        warn!(
            "{}: only tenants are reloaded; the rest needs a restart of `pacer shaper run`",
            path.display()
        );
    }
    true
}
