//! The server's end.

use std::future::poll_fn;
use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::path::Path;
use std::sync::Arc;

use pacer_abi::{Class, Key};
use pacer_core::{Error, Record, TunnelInfo};
use pacer_hosted::Attachment;

use crate::cadence::Cadence;
use crate::config::Config;
use crate::driver::{Driver, State, Status, Topic};
use crate::kernel;
use crate::stream::Stream;

/// Accepts flows from every client that holds one of its keys.
///
/// After a drop, new flows are reset and accepted ones carry on.
pub struct Listener(Core);

/// Where a listener's guest core runs.
enum Core {
    Local(Arc<Driver>),
    Kernel(kernel::Listener),
}

impl Listener {
    /// Listens on a UDP address, with a hosted shaper on threads of this process.
    ///
    /// The shaper then shares the application's address space and allocator, and stops when it
    /// stops. To keep the two apart, run the shaper elsewhere and use [`Listener::attach`].
    pub async fn bind(address: SocketAddr, config: &Config, keys: &[Key]) -> io::Result<Self> {
        let (shaper, attachment) = config.shaper.start(UdpSocket::bind(address)?)?;
        Self::configure(Driver::spawn(attachment, Some(shaper))?, &config.classes, keys).await
    }

    /// Listens through a shaper that is already running. Returns once it has the classes and keys.
    pub async fn attach(attachment: Attachment, classes: &[Class], keys: &[Key]) -> io::Result<Self> {
        Self::configure(Driver::spawn(attachment, None)?, classes, keys).await
    }

    /// Listens through the kernel driver, such as `/dev/pacer0`. Returns once its shaper has the classes and
    /// keys, which takes `CAP_NET_ADMIN`. Flows then keep moving while this process is stopped.
    pub async fn device(path: impl AsRef<Path>, classes: &[Class], keys: &[Key]) -> io::Result<Self> {
        Ok(Self(Core::Kernel(kernel::Listener::open(path.as_ref(), classes, keys).await?)))
    }

    async fn configure(driver: Arc<Driver>, classes: &[Class], keys: &[Key]) -> io::Result<Self> {
        driver.call(|state| {
            state.accepting = true;
            state.cadence = Cadence::new(classes);
            state.guest.configure(classes, keys)
        })?;
        let listener = Self(Core::Local(Arc::clone(&driver)));
        poll_fn(|cx| {
            driver.poll(cx, Topic::Endpoint, |state| match state.journal.refusal.take() {
                Some(refusal) => Ok(Err(io::Error::new(io::ErrorKind::InvalidInput, refusal))),
                None if state.guest.is_configured() => Ok(Ok(())),
                None => Err(Error::WouldBlock),
            })
        })
        .await??;
        Ok(listener)
    }

    /// Moves to a new shaper after the old one has died. Open flows are reset; classes, keys,
    /// counters and the ledger are kept.
    pub fn reattach(&self, attachment: Attachment) -> io::Result<()> {
        match &self.0 {
            Core::Local(driver) => driver.reattach(attachment),
            Core::Kernel(_) => {
                Err(io::Error::new(io::ErrorKind::Unsupported, "the kernel driver attaches by itself"))
            }
        }
    }

    /// Waits for a flow, and returns it with its tunnel: the peer, the class, and which key it used.
    ///
    /// This is safe to cancel: no flow is lost.
    pub async fn accept(&self) -> io::Result<(Stream, TunnelInfo)> {
        loop {
            let stream = match &self.0 {
                Core::Local(driver) => {
                    let accept = |state: &mut State| state.guest.accept().ok_or(Error::WouldBlock);
                    Stream::new(
                        Arc::clone(driver),
                        poll_fn(|cx| driver.poll(cx, Topic::Endpoint, accept)).await?,
                    )
                }
                Core::Kernel(listener) => Stream::in_kernel(listener.accept().await?),
            };
            match stream.tunnel() {
                Some(tunnel) => return Ok((stream, tunnel)),
                // Its tunnel ended while it waited in the queue.
                None => stream.abort(),
            }
        }
    }

    /// The UDP address that clients dial. A kernel driver is not told it, and gives `0.0.0.0:0`.
    pub fn local_addr(&self) -> SocketAddr {
        match &self.0 {
            Core::Local(driver) => driver.local_addr(),
            Core::Kernel(_) => SocketAddr::from(([0; 4], 0)),
        }
    }

    /// The bytes of payload in each of the shaper's cells, or `None` while there is no shaper.
    pub fn payload_size(&self) -> Option<usize> {
        match &self.0 {
            Core::Local(driver) => driver.inspect(|state| state.guest.payload_size()),
            Core::Kernel(listener) => listener.payload_size(),
        }
    }

    /// The traffic, the counters and the leak ledger so far.
    pub fn status(&self) -> io::Result<Status> {
        match &self.0 {
            Core::Local(driver) => driver.status(),
            Core::Kernel(listener) => listener.status(),
        }
    }

    /// Starts the profiler's trace, with room for this many records between two calls of
    /// [`take_trace`](Self::take_trace), or stops it with 0. The trace holds exactly what Pacer hides.
    pub fn start_trace(&self, records: usize) -> io::Result<()> {
        match &self.0 {
            Core::Local(driver) => driver.call(|state| state.guest.start_trace(records)),
            Core::Kernel(listener) => listener.start_trace(records),
        }
    }

    /// The records of the trace since the last call.
    pub fn take_trace(&self) -> io::Result<Vec<Record>> {
        match &self.0 {
            Core::Local(driver) => {
                driver.call(|state| Ok(std::iter::from_fn(|| state.guest.poll_trace()).collect()))
            }
            Core::Kernel(listener) => listener.take_trace(),
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let Core::Local(driver) = &self.0 else { return };
        // A driver that has stopped accepts nothing anyway.
        let _ = driver.call(|state| {
            state.accepting = false;
            Ok(())
        });
    }
}
