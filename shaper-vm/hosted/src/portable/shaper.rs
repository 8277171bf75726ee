//! The handle on a running portable shaper, and what its guest has of it.

use std::io;
use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use pacer_carrier::Carrier;
use pacer_engine::{Engine, TenantConfig};
use pacer_epoch::EpochLoop;

use super::alarm::Alarm;
use super::os;
use super::platform::{Portable, Resources, Shared};
use super::port::Port;
use super::region::Region;
use super::wakeup::Wakeup;
use crate::settings::{Settings, invalid};
use crate::status::Status;
use crate::worker::Worker;

/// A running shaper. Dropping it tells each peer that its tunnel is closed, and ends its threads.
pub struct Shaper {
    shared: Arc<Shared>,
    input: Arc<Wakeup>,
    thread_id: i32,
    is_realtime: bool,
    /// The epoch thread, then the worker.
    threads: Vec<JoinHandle<()>>,
}

/// What the guest holds.
pub struct Attachment {
    /// The memory that it shares with the shaper.
    pub region: Region,
    /// Rings each time the shaper has news.
    pub wake: Alarm,
    /// Tells the shaper of new commands.
    pub doorbell: Doorbell,
    /// The address that the shaper's socket is bound to at first.
    pub address: SocketAddr,
}

/// Tells a shaper that its guest has written commands.
pub struct Doorbell(Arc<Wakeup>);

impl Doorbell {
    /// This never waits.
    pub fn ring(&self) {
        self.0.raise();
    }
}

impl Shaper {
    /// Starts a shaper for one guest in this process, which dials. Each new attempt leaves from a new port, since a NAT's
    /// mapping can stick. With a `carrier`, it may fall back to TCP.
    ///
    /// It has no offloads, and pins no thread. A priority that the system refuses is logged, and shows in [`Self::status`].
    pub fn start_client(
        settings: &Settings,
        config: TenantConfig,
        carrier: Option<Carrier>,
    ) -> io::Result<(Self, Attachment)> {
        if !config.outward {
            return Err(invalid("the portable shaper is only for clients; a server needs Linux"));
        }
        if settings.core.is_some() {
            tracing::warn!("`core` in [shaper] has no effect: only Linux's own shaper is pinned");
        }
        let mut engine = Engine::new(settings.engine).map_err(invalid)?;
        let epochs = EpochLoop::new(&engine, settings.random_barrier()?, 0);
        let region = Region::new(config.geometry.words().map_err(invalid)?)?;
        let tenant = engine.add_tenant(region.clone(), config, getrandom::u64()?).map_err(invalid)?;

        let realtime = settings.realtime;
        let raise_priority = move || realtime.then(os::set_realtime);
        let (input, shared, wake) = (Arc::new(Wakeup::new()?), Arc::<Shared>::default(), Alarm::new()?);
        // A refusal is logged for the epoch thread, which meets the same.
        let port = Port::open(Arc::clone(&input), move || drop(raise_priority()))?;
        let outcomes = Arc::clone(&input);
        let (worker, worker_thread) = Worker::spawn(move || outcomes.raise())?;
        let (guest, doorbell, address) = (wake.trigger(), Doorbell(Arc::clone(&input)), port.address());
        let resources = Resources {
            tenant,
            port,
            carrier,
            worker,
            guest,
            input: Arc::clone(&input),
            shared: Arc::clone(&shared),
        };

        let (tuned, tuning) = mpsc::channel();
        let epoch_thread = thread::Builder::new().name("pacer-epoch".into()).spawn(move || {
            if tuned.send((os::thread_id(), raise_priority())).is_ok() {
                Portable::run(resources, epochs, engine);
            }
        })?;
        let (thread_id, priority) = tuning.recv().map_err(io::Error::other)?;
        if let Some(Err(error)) = &priority {
            tracing::info!(%error, "no real-time priority, so a busy machine will miss more deadlines");
        }
        let (is_realtime, threads) = (matches!(priority, Some(Ok(()))), vec![epoch_thread, worker_thread]);
        // The first batch gives the guest the shaper's first heartbeat.
        input.raise();
        Ok((
            Self { shared, input, thread_id, is_realtime, threads },
            Attachment { region, wake, doorbell, address },
        ))
    }

    /// The shaper's state. Reading it does not disturb the epoch thread.
    pub fn status(&self) -> Status {
        Status {
            running: !self.threads.iter().any(JoinHandle::is_finished),
            thread: self.thread_id,
            realtime: self.is_realtime,
            tenants: 1,
            ..self.shared.gauges.read()
        }
    }
}

impl Drop for Shaper {
    fn drop(&mut self) {
        self.shared.must_stop.store(true, Relaxed);
        self.input.raise();
        for thread in self.threads.drain(..) {
            // A panic has been reported already, by the thread that had it.
            let _ = thread.join();
        }
    }
}
