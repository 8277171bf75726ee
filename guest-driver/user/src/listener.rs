//! The server's end.

use std::future::poll_fn;
use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::sync::Arc;

use pacer_abi::{Class, Key};
use pacer_core::{Error, TunnelInfo};
use pacer_hosted::Attachment;

use crate::cadence::Cadence;
use crate::config::Config;
use crate::driver::{Driver, Status, Topic};
use crate::stream::Stream;

/// Accepts flows from every client that holds one of its keys.
///
/// After a drop, new flows are reset and accepted ones carry on.
pub struct Listener {
    driver: Arc<Driver>,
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

    async fn configure(driver: Arc<Driver>, classes: &[Class], keys: &[Key]) -> io::Result<Self> {
        driver.call(|state| {
            state.accepting = true;
            state.cadence = Cadence::new(classes);
            state.guest.configure(classes, keys)
        })?;
        let listener = Self { driver };
        poll_fn(|cx| {
            listener.driver.poll(cx, Topic::Endpoint, |state| match state.journal.refusal.take() {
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
        self.driver.reattach(attachment)
    }

    /// Waits for a flow, and returns it with its tunnel: the peer, the class, and which key it used.
    ///
    /// This is safe to cancel: no flow is lost.
    pub async fn accept(&self) -> io::Result<(Stream, TunnelInfo)> {
        loop {
            let (flow, tunnel) = poll_fn(|cx| {
                self.driver.poll(cx, Topic::Endpoint, |state| {
                    let flow = state.guest.accept().ok_or(Error::WouldBlock)?;
                    Ok((flow, state.guest.flow_info(flow)))
                })
            })
            .await?;
            let stream = Stream::new(Arc::clone(&self.driver), flow);
            match tunnel {
                Some(tunnel) => return Ok((stream, tunnel)),
                // Its tunnel ended while it waited in the queue.
                None => stream.abort(),
            }
        }
    }

    /// The UDP address that clients dial.
    pub fn local_addr(&self) -> SocketAddr {
        self.driver.local_addr()
    }

    /// The bytes of payload in each of the shaper's cells, or `None` while there is no shaper.
    pub fn payload_size(&self) -> Option<usize> {
        self.driver.inspect(|state| state.guest.payload_size())
    }

    /// The traffic, the counters and the leak ledger so far.
    pub fn status(&self) -> io::Result<Status> {
        self.driver.status()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // A driver that has stopped accepts nothing anyway.
        let _ = self.driver.call(|state| {
            state.accepting = false;
            Ok(())
        });
    }
}
