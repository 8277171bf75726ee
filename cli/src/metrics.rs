//! The metrics and the health probes of `serve`. `docs/operate/metrics.md` lists them.
//!
//! They have a thread of their own, which answers from the last reading. The thread that relays flows would show by its
//! delays how busy it is.

use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use pacer_control::metrics::Page;
use pacer_control::metrics::http::{self, Monitored};
use pacer_user::{Leak, Limit, Status};
use tracing::info;

/// Between two readings.
pub(crate) const PERIOD: Duration = Duration::from_secs(1);
/// How long `serve` may be stuck, or its own shaper silent, before it asks to be restarted.
const MAX_STALL: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
#[group(skip)]
pub(crate) struct MetricsArgs {
    /// Serve /metrics, /livez and /readyz over plain HTTP here, for operators only
    #[arg(long, value_name = "IP:PORT")]
    metrics: Option<SocketAddr>,
    /// Add the metrics that show what Pacer hides: flows, their bytes, overruns and the leak ledger
    #[arg(long, requires = "metrics")]
    private_metrics: bool,
}

/// What `serve` knows of itself.
pub(crate) struct Reading {
    pub status: Status,
    pub tunnels: Option<usize>,
    pub has_own_shaper: bool,
    /// Whether it has a key, and its shaper has taken all of its classes.
    pub is_configured: bool,
    pub is_draining: bool,
    /// Whether the last reload failed.
    pub is_stale: bool,
}

pub(crate) struct Metrics {
    is_private: bool,
    state: Mutex<State>,
}

struct State {
    /// `None` until it serves.
    reading: Option<Reading>,
    last_progress: Instant,
}

impl MetricsArgs {
    pub(crate) fn start(&self) -> Result<Option<Arc<Metrics>>> {
        let Some(address) = self.metrics else { return Ok(None) };
        let listener = TcpListener::bind(address)
            .with_context(|| format!("cannot listen on TCP {address}; give --metrics another address"))?;
        listener.set_nonblocking(true)?;
        info!("metrics are at http://{}/metrics", listener.local_addr()?);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let listener = {
            let _context = runtime.enter();
            tokio::net::TcpListener::from_std(listener)?
        };
        let state = Mutex::new(State { reading: None, last_progress: Instant::now() });
        let metrics = Arc::new(Metrics { is_private: self.private_metrics, state });
        let serving = http::serve(listener, Arc::clone(&metrics));
        thread::Builder::new().name("pacer-metrics".into()).spawn(move || runtime.block_on(serving))?;
        Ok(Some(metrics))
    }
}

impl Metrics {
    pub(crate) fn observe(&self, reading: Reading) {
        let mut state = self.lock();
        // A restart would not bring a provider's shaper back.
        if reading.status.attached || !reading.has_own_shaper {
            state.last_progress = Instant::now();
        }
        state.reading = Some(reading);
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Monitored for Metrics {
    fn page(&self) -> String {
        let mut page = Page::default();
        page.single("pacer_serve_ready", "Whether it takes new clients.", u8::from(self.is_ready()));
        if let Some(reading) = &self.lock().reading {
            add_public(&mut page, reading);
            if self.is_private {
                add_private(&mut page, &reading.status);
            }
        }
        page.into()
    }

    /// A start either fails by itself, or waits for a provider's shaper.
    fn is_live(&self) -> bool {
        let state = self.lock();
        state.reading.is_none() || state.last_progress.elapsed() < MAX_STALL
    }

    fn is_ready(&self) -> bool {
        let is_serving =
            |reading: &Reading| reading.status.attached && reading.is_configured && !reading.is_draining;
        self.is_live() && self.lock().reading.as_ref().is_some_and(is_serving)
    }
}

/// The operator's own doing, and what an observer of the wire could count.
fn add_public(page: &mut Page, reading: &Reading) {
    let Status { traffic, baseline, .. } = reading.status;
    if let Some(tunnels) = reading.tunnels {
        page.single("pacer_serve_tunnels", "Tunnels that are up.", tunnels);
    }
    for (name, help, value) in [
        ("draining", "Whether a drain has begun.", reading.is_draining.into()),
        (
            "reload_failed",
            "Whether the last reload failed, so that older files are in force.",
            reading.is_stale.into(),
        ),
        ("tunnels_started_total", "Tunnels started.", traffic.tunnels),
        ("exchanges_total", "Exchanges started.", traffic.exchanges),
        ("cells_sent_total", "Cells sent, dummies and replacements included.", traffic.cells_sent),
        ("cells_received_total", "Authentic, new cells received.", traffic.cells_received),
        ("cells_lost_total", "Cells that the network lost.", traffic.cells_lost),
        ("sent_bytes_total", "UDP payload bytes sent, padding included.", traffic.bytes_sent),
        ("batches_total", "Batches that the shaper has sent.", baseline.batches),
        ("missed_deadlines_total", "Batches that were late.", baseline.misses),
    ] {
        page.single(&format!("pacer_serve_{name}"), help, value);
    }
}

fn add_private(page: &mut Page, Status { counters, ledger, refusals, .. }: &Status) {
    for (name, help, value) in [
        ("flows", "Flows that are open.", counters.open_flows),
        ("flows_started_total", "Flows started.", counters.flows),
        ("flows_failed_total", "Flows that were reset.", counters.failures),
        ("overruns_total", "Responses that were too large or too late.", counters.overruns),
        ("read_bytes_total", "Bytes of flows received.", counters.bytes_read),
        ("written_bytes_total", "Bytes of flows sent.", counters.bytes_written),
        ("payload_cells_total", "Cells sent that were not dummies.", counters.payload_cells),
    ] {
        page.single(&format!("pacer_private_{name}"), help, value);
    }
    let entries = Leak::ALL.map(|leak| (leak.name(), ledger.entry(leak)));
    let (counts, bits) =
        (entries.map(|(name, it)| (name, it.count)), entries.map(|(name, it)| (name, it.bits)));
    page.labelled("pacer_private_leaks_total", "Events in the leak ledger.", "kind", counts.into_iter());
    page.labelled("pacer_private_leaked_bits_total", "The most that those told.", "kind", bits.into_iter());
    let refused = Limit::ALL.iter().map(|&limit| (limit.name(), refusals.get(limit).count));
    page.labelled("pacer_private_refusals_total", "Clients refused at a limit.", "limit", refused);
}
