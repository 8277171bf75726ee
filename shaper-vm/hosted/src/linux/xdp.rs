//! Sending and receiving through AF_XDP, in place of the tenants' sockets.

use std::io;
use std::net::SocketAddr;

use pacer_abi::{Nanos, SECONDS};
use pacer_engine::{Batch, Miss, TenantId};
use pacer_epoch::{ForkJoin, RateLimit, Release, Staged};
use pacer_timing::{Clock, Grid};
use pacer_xdp::{Mode, Port, Route, SendError, Steering, Transmitter, TxQueue};
use rustix::io::Errno;

use super::clock::Monotonic;
use super::net::Primer;
use super::transmitters::SpinThenSleep;
use crate::settings::Settings;
use crate::worker::{LogEvent, Worker};

/// Something for the log. Each `total` counts frames since the start.
pub(crate) enum Event {
    Unsent { cause: Cause, total: u64 },
    Shed { total: u64 },
}

#[derive(Clone, Copy)]
pub(crate) enum Cause {
    Link(SendError),
    Kernel(Errno),
}

impl Event {
    pub(crate) fn log(self) {
        match self {
            Self::Unsent { cause: Cause::Link(SendError::NoRoute(to)), total } => {
                tracing::warn!(%to, total, "cannot send: give the `xdp` interface a default route, with a gateway");
            }
            Self::Unsent { cause: Cause::Link(error), total } => {
                tracing::warn!(%error, total, "cannot send: counting it as loss");
            }
            Self::Unsent { cause: Cause::Kernel(error), total } => {
                tracing::warn!(%error, total, "the `xdp` interface does not send: check its link");
            }
            Self::Shed { total } => {
                tracing::warn!(
                    total,
                    "more frames arrive than can be read: dropping the busiest addresses' first"
                );
            }
        }
    }
}

/// The epoch thread's side of an interface.
pub(crate) struct Xdp {
    pub(crate) port: Port<TenantId>,
    /// By core.
    outboxes: Vec<FrameOutbox>,
    grid: Grid,
    unsent: u64,
    shed: u64,
    /// The latest event of each kind that is not in the log yet.
    unlogged: [(Option<Event>, RateLimit<{ 10 * SECONDS }>); 2],
}

impl Xdp {
    /// Attaches to an interface, and logs the mode that it gives.
    pub(crate) fn open(
        name: &str,
        settings: &Settings,
        cores: usize,
        grid: Grid,
    ) -> io::Result<(Self, Steering)> {
        let (port, steering) = pacer_xdp::open(name, cores, settings.engine.batch_limit)?;
        tracing::info!("AF_XDP on {steering}");
        if let Mode::Generic(Some(refusal)) = steering.mode() {
            tracing::warn!("falling back to generic XDP, which is slower: {refusal}");
        }
        let outboxes = (0..cores).map(|_| FrameOutbox::new(settings)).collect();
        Ok((Self { port, outboxes, grid, unsent: 0, shed: 0, unlogged: Default::default() }, steering))
    }

    /// The link layer's time, which must not show how long the shaper has worked in this epoch.
    fn last_boundary(&self) -> Nanos {
        self.grid.after(Monotonic.now()).saturating_sub(self.grid.epoch())
    }

    /// As [`Port::receive`].
    pub(crate) fn receive(
        &mut self,
        limit: usize,
        deliver: impl FnMut(TenantId, SocketAddr, &mut [u8], Nanos),
    ) -> bool {
        self.port.receive(limit, self.last_boundary(), deliver)
    }

    /// As [`Port::stage_control`].
    pub(crate) fn stage_control(&mut self) -> bool {
        self.port.stage_control(self.last_boundary())
    }

    /// As [`pacer_epoch::Platform::send`].
    pub(crate) fn send(
        &mut self,
        cores: &mut ForkJoin<SpinThenSleep>,
        batches: &[Batch],
        releases: &mut [Release],
        boundary: Nanos,
    ) {
        for (core, (outbox, batch)) in self.outboxes.iter_mut().zip(batches).enumerate() {
            let routes = batch.packets().iter();
            outbox
                .load(routes.map(|it| self.port.route(core, it.tenant, it.to, batch.datagram(it), boundary)));
        }
        let work = self.outboxes.iter_mut().zip(self.port.transmitters()).zip(batches).zip(releases);
        let work = work.map(|(((outbox, queue), batch), release)| {
            (queue.has_output() || !batch.is_empty()).then_some((outbox, queue, batch, release))
        });
        cores
            .run(work, |(outbox, queue, batch, release)| release.run(outbox.stage(queue, batch), &Monotonic));
    }

    /// The batches that the NIC has held up since the last call.
    pub(crate) fn take_misses(&mut self) -> impl Iterator<Item = Miss> {
        let late = self.outboxes.iter_mut().flat_map(|outbox| 0..std::mem::take(&mut outbox.late_batches));
        late.map(|_| Miss { epochs_late: 1, turn_bits: 0, by_host: true })
    }

    /// Logs the frames that were lost in either direction, and returns how many have not been sent since the start.
    pub(crate) fn report(&mut self, worker: &mut Worker, now: Nanos) -> u64 {
        let [(unsent, _), (shed, _)] = &mut self.unlogged;
        let refused = self.outboxes.iter_mut().filter_map(|outbox| outbox.refused.take());
        let dropped = self.port.transmitters().iter_mut().filter_map(Transmitter::take_loss);
        let refused = refused.map(|(frames, error)| (frames, Cause::Link(error)));
        for (frames, cause) in refused.chain(dropped.map(|loss| (loss.frames, Cause::Kernel(loss.error)))) {
            self.unsent += frames as u64;
            *unsent = Some(Event::Unsent { cause, total: self.unsent });
        }
        if let frames @ 1.. = self.port.take_shed() {
            self.shed += frames as u64;
            *shed = Some(Event::Shed { total: self.shed });
        }
        for (event, warnings) in &mut self.unlogged {
            if let Some(event) = event.take_if(|_| warnings.allows(now)) {
                worker.log(LogEvent::Xdp(event));
            }
        }
        self.unsent
    }
}

/// What one core needs to turn its batch into frames.
#[repr(align(128))]
pub(crate) struct FrameOutbox {
    /// For each packet. `None` if it has no route, or waits in the link layer for one.
    routes: Vec<Option<Route>>,
    primer: Option<Primer>,
    /// Those that the NIC had not taken whole by the next, since this was last taken.
    late_batches: u64,
    /// How many packets have been refused since this was last taken, and why the last one was.
    pub(crate) refused: Option<(usize, SendError)>,
}

impl FrameOutbox {
    pub(crate) fn new(settings: &Settings) -> Self {
        let routes = Vec::with_capacity(settings.engine.batch_limit);
        Self { routes, primer: Primer::if_wanted(settings.spin), late_batches: 0, refused: None }
    }

    /// Takes what [`Port::route`] says of each packet of the next batch.
    pub(crate) fn load(&mut self, routes: impl Iterator<Item = Result<Option<Route>, SendError>>) {
        self.routes.clear();
        self.routes
            .extend(routes.map(|route| route.inspect_err(|&error| refuse(&mut self.refused, error)).ok()?));
    }

    /// Writes that batch's frames. The kernel sees nothing yet.
    pub(crate) fn stage<'a>(
        &'a mut self,
        queue: &'a mut Transmitter,
        batch: &Batch,
    ) -> impl Staged + use<'a> {
        self.late_batches += u64::from(queue.is_behind());
        queue.room();
        for (route, packet) in self.routes.iter().zip(batch.packets()) {
            if let Some(Err(error)) = route.map(|route| route.stage(queue, batch.datagram(packet))) {
                refuse(&mut self.refused, error);
            }
        }
        let first_len = batch.packets().first().map_or(0, |packet| packet.len);
        StagedFrames { queue, bytes: batch.bytes().len(), first_len, primer: self.primer.as_mut() }
    }
}

fn refuse(refused: &mut Option<(usize, SendError)>, error: SendError) {
    *refused = Some((1 + refused.map_or(0, |(count, _)| count), error));
}

struct StagedFrames<'a> {
    queue: &'a mut Transmitter,
    bytes: usize,
    first_len: usize,
    primer: Option<&'a mut Primer>,
}

impl Staged for StagedFrames<'_> {
    fn bytes(&self) -> usize {
        self.bytes
    }

    fn needs_priming(&self) -> bool {
        self.primer.is_some()
    }

    /// An empty kick stops short of the kernel's buffers and queues, which copy mode uses as a socket does.
    fn prime(&mut self) {
        self.primer.iter_mut().for_each(|primer| primer.prime_copy(self.first_len));
        self.queue.prime();
    }

    fn send_time(&self) -> Nanos {
        self.queue.release_time()
    }

    #[inline]
    fn send(self) {
        self.queue.release();
    }
}
