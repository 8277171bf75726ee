//! One flow, as an application sees it.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, ready};
use std::{fmt, io};

use pacer_abi::Name;
use pacer_core::{Error, TunnelInfo};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::driver::{self, Guest};
use crate::error::io_error;
use crate::{clock, kernel};

/// A reliable byte stream in each direction, like a TCP connection.
///
/// A read returns 0 only after the peer has shut down cleanly and all its bytes have been read.
/// Any loss, an overrun included, is an error instead. `&Stream` reads and writes too, so the two
/// directions can run side by side.
///
/// Dropping a stream closes it. What was written is still sent while the runtime lives, so await
/// [`Stream::delivered`] before a program ends. A stream dropped by a panic is reset.
pub struct Stream {
    pub(crate) flow: Flow,
    abort_on_drop: AtomicBool,
}

/// Where a stream's guest core runs.
pub(crate) enum Flow {
    Local(driver::Flow),
    Kernel(kernel::Flow),
}

impl Stream {
    pub(crate) fn new(flow: Flow) -> Self {
        Self { flow, abort_on_drop: AtomicBool::new(false) }
    }

    /// Gives a traffic indicator: the response to the current request is to use `class`.
    ///
    /// An observer sees which class was used. Call this before writing the response, and within the
    /// `indicator_at` of the tunnel's class. The indicator reaches the shaper before this returns.
    ///
    /// # Errors
    ///
    /// `InvalidInput` if the class is not one that may be named here, and `TimedOut` if it is too
    /// late. Either way the stream goes on in the tunnel's class.
    pub fn indicate(&self, class: Name) -> io::Result<()> {
        match &self.flow {
            Flow::Local(flow) => {
                flow.driver.call(|state| state.guest.indicate(flow.id, class))?;
                flow.driver.flush()
            }
            Flow::Kernel(flow) => flow.indicate(class),
        }
    }

    /// Waits until the peer's driver has confirmed every byte written so far.
    pub async fn delivered(&self) -> io::Result<()> {
        match &self.flow {
            Flow::Local(flow) => poll_fn(|cx| flow.poll(cx, |guest, id| guest.delivered(id))).await,
            Flow::Kernel(flow) => flow.delivered().await,
        }
    }

    /// Waits until the flow fails, without reading or writing it, and returns the reason.
    pub async fn failed(&self) -> io::Error {
        match &self.flow {
            Flow::Local(flow) => {
                let failure = |guest: &mut Guest, id| guest.failure(id).ok_or(Error::WouldBlock);
                poll_fn(|cx| flow.poll(cx, failure)).await.map_or_else(|error| error, io_error)
            }
            Flow::Kernel(flow) => flow.failed().await,
        }
    }

    /// Resets the flow. Bytes not yet delivered are discarded, and the peer gets an error.
    pub fn abort(self) {
        self.set_abort_on_drop(true);
    }

    /// Makes a drop reset the flow, as a zero `SO_LINGER` does for TCP.
    ///
    /// Set this while a response is incomplete, so that an early return or a cancelled task cannot
    /// pass off a part of it as the whole.
    pub fn set_abort_on_drop(&self, abort: bool) {
        self.abort_on_drop.store(abort, Ordering::Relaxed);
    }

    /// The tunnel that carries this flow, while there is one.
    pub fn tunnel(&self) -> Option<TunnelInfo> {
        match &self.flow {
            Flow::Local(flow) => flow.driver.inspect(|state| state.guest.flow_info(flow.id)),
            Flow::Kernel(flow) => flow.tunnel(),
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let abort = *self.abort_on_drop.get_mut() || std::thread::panicking();
        match &self.flow {
            Flow::Local(flow) => flow.close(abort),
            Flow::Kernel(flow) if abort => flow.abort(),
            Flow::Kernel(_) => {}
        }
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream").field("tunnel", &self.tunnel()).finish_non_exhaustive()
    }
}

impl AsyncRead for &Stream {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if buf.remaining() == 0 {
            return Poll::Ready(Ok(()));
        }
        let read = ready!(match &self.flow {
            Flow::Local(flow) => flow.poll(cx, |guest, id| guest.read(id, buf.initialize_unfilled())),
            Flow::Kernel(flow) => flow.poll_read(cx, buf.initialize_unfilled()),
        })?;
        buf.advance(read);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for &Stream {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        match &self.flow {
            Flow::Local(flow) => flow.poll(cx, |guest, id| guest.write(id, buf, clock::now())),
            Flow::Kernel(flow) => flow.poll_write(cx, buf),
        }
    }

    /// Written bytes leave in their slots; a flush cannot send them sooner.
    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    /// Ends this direction after the bytes already written. The other stays open.
    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        match &self.flow {
            Flow::Local(flow) => flow.poll(cx, Guest::shutdown),
            Flow::Kernel(flow) => Poll::Ready(flow.shutdown()),
        }
    }
}

impl AsyncRead for Stream {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut &*self).poll_read(cx, buf)
    }
}

impl AsyncWrite for Stream {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut &*self).poll_write(cx, buf)
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut &*self).poll_flush(cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut &*self).poll_shutdown(cx)
    }
}
