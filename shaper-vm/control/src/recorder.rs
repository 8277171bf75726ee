//! Keeps a supervisor's [`Meter`], serves it to scrapers, and saves its usage.

use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, anyhow};
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tracing::{error, info};

use crate::config::Config;
use crate::{Meter, Report, metrics, usage};

pub(crate) struct Recorder {
    shared: Arc<Shared>,
    /// A thread of its own, so that a slow disk blocks nothing else.
    writer: JoinHandle<Result<()>>,
    /// Dropping this has the writer save once more, and end.
    running: mpsc::Sender<()>,
    _listener: JoinSet<()>,
}

struct Shared {
    directory: PathBuf,
    interval: Duration,
    state: Mutex<State>,
}

struct State {
    meter: Meter,
    saved: Instant,
}

impl Recorder {
    pub(crate) async fn start(config: &Config) -> Result<Self> {
        let directory = usage::directory(&config.state_dir);
        usage::prepare(&directory)?;
        let state = Mutex::new(State { meter: Meter::default(), saved: Instant::now() });
        let shared = Arc::new(Shared { directory, interval: config.metering.usage_interval, state });

        let mut listening = JoinSet::new();
        if let Some(address) = config.metering.listen {
            let listener = TcpListener::bind(address).await.with_context(|| {
                format!("cannot listen on {address}; choose another `listen` in [metrics]")
            })?;
            info!("metrics are at http://{}/metrics", listener.local_addr()?);
            let shared = Arc::clone(&shared);
            listening.spawn(async { metrics::http::serve(listener, shared).await });
        }
        let ((running, stop), for_writer) = (mpsc::channel(), Arc::clone(&shared));
        let writer =
            thread::Builder::new().name("pacer-usage".into()).spawn(move || for_writer.save_until(&stop))?;
        Ok(Self { shared, writer, running, _listener: listening })
    }

    pub(crate) fn observe(&self, report: &Report) {
        self.shared.lock().meter.observe(report, SystemTime::now().into());
    }

    /// Returns once all that was observed is on the disk.
    pub(crate) fn close(self) -> Result<()> {
        drop(self.running);
        self.writer
            .join()
            .map_err(|_| anyhow!("the usage writer panicked"))?
            .context("the last usage is lost")
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn save_until(&self, stop: &mpsc::Receiver<()>) -> Result<()> {
        let (mut began, mut failing) = (Instant::now(), false);
        while stop.recv_timeout(self.interval.saturating_sub(began.elapsed()))
            == Err(RecvTimeoutError::Timeout)
        {
            began = Instant::now();
            let outcome = self.save();
            match &outcome {
                Err(error) if !failing => error!("{error:#}; usage is kept in memory until that is mended"),
                Ok(()) if failing => info!("usage is saved again"),
                _ => {}
            }
            failing = outcome.is_err();
        }
        self.save()
    }

    fn save(&self) -> Result<()> {
        let records = self.lock().meter.book.unsaved();
        usage::append(&self.directory, &records)?;
        let mut state = self.lock();
        state.meter.book.saved(records, SystemTime::now().into());
        state.saved = Instant::now();
        Ok(())
    }
}

/// A scrape never reaches the shaper, so no scraper can cost it a deadline.
impl metrics::http::Monitored for Shared {
    fn page(&self) -> String {
        let state = self.lock();
        metrics::render(&state.meter, self.interval, state.saved.elapsed())
    }

    /// The supervisor restarts its own shaper, and the thread that does so has got as far as this answer.
    fn is_live(&self) -> bool {
        true
    }

    fn is_ready(&self) -> bool {
        let Meter { kind, link, draining, .. } = &self.lock().meter;
        kind.is_some() && *link && !draining
    }
}
