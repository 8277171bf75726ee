//! The socket at one side of a relay.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use rustix::io::Errno;
use rustix::net::sockopt::set_socket_linger;
use rustix::net::{SendFlags, send};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

#[cfg(target_os = "linux")]
use crate::unix::UnixConnection;

/// A connection whose peer reads a clean end of stream only after a shutdown. Dropped before that, it is reset.
pub(crate) enum Connection {
    /// It must come from [`crate::tcp`].
    Tcp(TcpStream),
    #[cfg(target_os = "linux")]
    Unix(UnixConnection),
}

impl From<TcpStream> for Connection {
    fn from(tcp: TcpStream) -> Self {
        Self::Tcp(tcp)
    }
}

trait Socket: AsyncRead + AsyncWrite + Unpin {}

impl<S: AsyncRead + AsyncWrite + Unpin> Socket for S {}

impl Connection {
    fn socket(&mut self) -> Pin<&mut dyn Socket> {
        Pin::new(match self {
            Self::Tcp(tcp) => tcp,
            #[cfg(target_os = "linux")]
            Self::Unix(unix) => unix.stream(),
        })
    }

    /// The stream is whole, so from here on a close must let the kernel finish sending it.
    fn close_cleanly_on_drop(&mut self) -> io::Result<()> {
        match self {
            Self::Tcp(tcp) => set_socket_linger(tcp, None)?,
            #[cfg(target_os = "linux")]
            Self::Unix(unix) => unix.close_cleanly_on_drop(),
        }
        Ok(())
    }
}

/// Under Wine, a read takes a reset for a clean end of stream. An empty write still reports it.
fn confirm_end(tcp: &TcpStream) -> io::Result<()> {
    match send(tcp, &[], SendFlags::empty()) {
        Err(reset @ Errno::CONNRESET) => Err(reset.into()),
        _ => Ok(()),
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let room = buffer.remaining();
        ready!(self.socket().poll_read(cx, buffer))?;
        Poll::Ready(match &*self {
            Self::Tcp(tcp) if cfg!(windows) && room > 0 && buffer.remaining() == room => confirm_end(tcp),
            _ => Ok(()),
        })
    }
}

impl AsyncWrite for Connection {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.socket().poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.socket().poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        // In this order, because macOS sets no option once both directions have ended.
        self.close_cleanly_on_drop()?;
        self.socket().poll_shutdown(cx)
    }
}
