//! Connections to a Unix socket, and the nearest thing to a reset that one has.
//!
//! There is no `SO_LINGER` here: a close looks like the end of a whole stream. The one exception is a close with input
//! unread, which Linux reports to the peer as `ECONNRESET`. So a connection whose stream is cut short stays open and
//! silent until the peer writes, or gives up by itself.

use std::io::{self, ErrorKind};
use std::path::Path;
use std::time::Duration;

use rustix::net::{RecvFlags, recv};
use tokio::io::Interest;
use tokio::net::UnixStream;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tracing::warn;

use crate::tcp::CONNECT_TIMEOUT;

/// Between attempts to connect to a listener whose backlog is full.
const RETRY_PAUSE: Duration = Duration::from_millis(5);
/// How long a reset waits for the peer. It outlasts the minute after which nginx and Apache give up on a request.
const RESET_TIMEOUT: Duration = Duration::from_secs(90);
/// Bounds the descriptors that waiting resets take.
static WAITING_RESETS: Semaphore = Semaphore::const_new(1024);

/// Resets its peer when it is dropped, as far as that can be done.
pub(crate) struct UnixConnection {
    /// `None` only during the drop.
    stream: Option<UnixStream>,
    is_whole: bool,
}

impl UnixConnection {
    pub(crate) async fn connect(path: &Path) -> io::Result<Self> {
        let attempts = async {
            loop {
                match UnixStream::connect(path).await {
                    // TCP would send its SYN again.
                    Err(error) if error.kind() == ErrorKind::WouldBlock => sleep(RETRY_PAUSE).await,
                    outcome => return outcome,
                }
            }
        };
        Ok(Self { stream: Some(timeout(CONNECT_TIMEOUT, attempts).await??), is_whole: false })
    }

    pub(crate) fn stream(&mut self) -> &mut UnixStream {
        self.stream.as_mut().expect("only the drop takes the stream")
    }

    pub(crate) fn close_cleanly_on_drop(&mut self) {
        self.is_whole = true;
    }
}

impl Drop for UnixConnection {
    fn drop(&mut self) {
        if let (false, Some(stream), Ok(runtime)) = (self.is_whole, self.stream.take(), Handle::try_current())
        {
            runtime.spawn(reset(stream));
        }
    }
}

async fn reset(stream: UnixStream) {
    let permit = WAITING_RESETS.try_acquire();
    let patience = if permit.is_ok() { RESET_TIMEOUT } else { Duration::ZERO };
    if timeout(patience, until_close_is_safe(&stream)).await.is_err() {
        warn!(
            "closed a failed flow's connection to a Unix socket, whose back end may take that for the end of a whole \
             stream; use TCP, or have the back end close connections that fall silent"
        );
    }
}

/// Waits until there is unread input, or no peer to mislead. An error, too, means that the peer has gone.
async fn until_close_is_safe(stream: &UnixStream) -> io::Result<()> {
    let peek = || Ok(recv(stream, &mut [0], RecvFlags::PEEK)?.0);
    if stream.async_io(Interest::READABLE, peek).await? == 0 {
        // The peer will write no more, but may still be reading.
        while !stream.ready(Interest::WRITABLE).await?.is_write_closed() {
            // Forgets the readiness, so as to wait for the next change.
            let _ = stream.try_io(Interest::WRITABLE, || Err::<(), _>(ErrorKind::WouldBlock.into()));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::UnixSocket;
    use tokio::time::Instant;

    use super::*;

    /// The back end's side of a connection that was dropped after a part of its stream.
    async fn cut_short() -> UnixStream {
        let (mut near, mut far) = UnixStream::pair().unwrap();
        near.write_all(b"part").await.unwrap();
        drop(UnixConnection { stream: Some(near), is_whole: false });
        far.read_exact(&mut [0; 4]).await.unwrap();
        far
    }

    #[tokio::test]
    async fn a_peer_that_writes_is_reset() {
        let mut far = cut_short().await;
        far.write_all(b"answer").await.unwrap();
        assert_eq!(far.read(&mut [0]).await.unwrap_err().kind(), ErrorKind::ConnectionReset);
    }

    #[tokio::test(start_paused = true)]
    async fn a_silent_peer_reads_no_end_before_the_timeout() {
        for half_closes in [false, true] {
            let (start, mut far) = (Instant::now(), cut_short().await);
            if half_closes {
                far.shutdown().await.unwrap();
            }
            assert_eq!(far.read(&mut [0]).await.unwrap(), 0);
            assert!(start.elapsed() >= RESET_TIMEOUT);
        }
    }

    #[tokio::test]
    async fn a_peer_that_closes_is_not_waited_for() {
        let (near, mut far) = UnixStream::pair().unwrap();
        far.shutdown().await.unwrap();
        let close = async {
            sleep(RETRY_PAUSE).await;
            drop(far);
        };
        timeout(RESET_TIMEOUT, async { tokio::join!(until_close_is_safe(&near), close) })
            .await
            .unwrap()
            .0
            .unwrap();
    }

    #[tokio::test]
    async fn a_full_backlog_is_waited_out() {
        let (dir, socket) = (tempfile::tempdir().unwrap(), UnixSocket::new_stream().unwrap());
        let path = dir.path().join("busy.sock");
        socket.bind(&path).unwrap();
        let listener = socket.listen(0).unwrap();
        let _first = UnixStream::connect(&path).await.unwrap();
        assert_eq!(UnixStream::connect(&path).await.unwrap_err().kind(), ErrorKind::WouldBlock);
        let (second, accepted) = tokio::join!(UnixConnection::connect(&path), listener.accept());
        assert!(second.is_ok() && accepted.is_ok());
    }
}
