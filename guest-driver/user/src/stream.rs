//! One flow, as an application sees it.

use std::fmt;
use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, ready};

use pacer_abi::Name;
use pacer_core::{Error, FlowId, TunnelInfo};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::task::coop;

use crate::clock;
use crate::driver::{Driver, Guest, Topic};

/// A reliable byte stream in each direction, like a TCP connection.
///
/// A read returns 0 only after the peer has shut down cleanly and all its bytes have been read.
/// Any loss, an overrun included, is an error instead. `&Stream` reads and writes too, so the two
/// directions can run side by side.
///
/// Dropping a stream closes it. What was written is still sent while the runtime lives, so await
/// [`Stream::delivered`] before a program ends. A stream dropped by a panic is reset.
pub struct Stream {
    driver: Arc<Driver>,
    flow: FlowId,
    abort_on_drop: AtomicBool,
}

impl Stream {
    pub(crate) fn new(driver: Arc<Driver>, flow: FlowId) -> Self {
        Self { driver, flow, abort_on_drop: AtomicBool::new(false) }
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
        self.driver.call(|state| state.guest.indicate(self.flow, class))?;
        self.driver.flush()
    }

    /// Waits until the peer's driver has confirmed every byte written so far.
    pub async fn delivered(&self) -> io::Result<()> {
        poll_fn(|cx| self.poll(cx, |guest| guest.delivered(self.flow))).await
    }

    /// Waits until the flow fails, without reading or writing it, and returns the reason.
    pub async fn failed(&self) -> io::Error {
        let failure = |guest: &mut Guest| Err(guest.failure(self.flow).unwrap_or(Error::WouldBlock));
        let Err(error) = poll_fn(|cx| self.poll::<std::convert::Infallible>(cx, failure)).await;
        error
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
        self.driver.inspect(|state| state.guest.flow_info(self.flow))
    }

    /// Spends the task's budget as tokio's sockets do, so that a busy stream lets the driver run.
    fn poll<T>(
        &self,
        cx: &mut Context<'_>,
        call: impl FnOnce(&mut Guest) -> Result<T, Error>,
    ) -> Poll<io::Result<T>> {
        let budget = ready!(coop::poll_proceed(cx));
        let result = ready!(self.driver.poll(cx, Topic::Flow(self.flow), |state| call(&mut state.guest)));
        budget.made_progress();
        Poll::Ready(result)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let abort = *self.abort_on_drop.get_mut() || std::thread::panicking();
        // This fails only if the driver has stopped, and the peer learns of that as a reset.
        let _ = self.driver.call(|state| {
            if abort {
                state.guest.abort(self.flow);
            }
            state.guest.close(self.flow);
            state.wake(Topic::Flow(self.flow));
            Ok(())
        });
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream").field("flow", &self.flow).finish_non_exhaustive()
    }
}

impl AsyncRead for &Stream {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if buf.remaining() == 0 {
            return Poll::Ready(Ok(()));
        }
        let read = ready!(self.poll(cx, |guest| guest.read(self.flow, buf.initialize_unfilled())))?;
        buf.advance(read);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for &Stream {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.poll(cx, |guest| guest.write(self.flow, buf, clock::now()))
    }

    /// Written bytes leave in their slots; nothing can hurry them.
    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    /// Ends this direction after the bytes already written. The other stays open.
    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll(cx, |guest| guest.shutdown(self.flow))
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
