//! Copies one flow's bytes in both directions. Every event of the back end passes through a [`HoldQueue`].

use std::collections::VecDeque;
use std::future::pending;
use std::io::{self, ErrorKind};
use std::pin::pin;
use std::task::Poll;

use pacer_abi::Name;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::Instant;

use super::predictor::MAX_BUFFERED;
use super::queue::HoldQueue;
use crate::tcp::closed_cleanly;

const READ_SIZE: usize = 16 << 10;

/// Tells a queue where requests and responses end. An error resets the flow, once that is due.
pub(crate) trait Protocol {
    fn request(&mut self, bytes: &[u8], queue: &mut HoldQueue<'_>) -> io::Result<()>;
    /// Parses bytes from the back end, and pushes those that the client is to get.
    fn response(&mut self, bytes: &[u8], queue: &mut HoldQueue<'_>) -> io::Result<()>;
    /// Appends what the back end is to get now: after [`request`](Self::request) took `bytes`, or with none after a response.
    fn forward(&mut self, bytes: &[u8], to_server: &mut VecDeque<u8>) {
        to_server.extend(bytes);
    }
    /// Whether the client's end of stream may be passed on. While it is pending, bytes before it await a response.
    fn poll_request_end(&self) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
    /// Called at the back end's clean end of stream.
    fn end(&mut self) -> io::Result<()> {
        Ok(())
    }
    /// Gives an indicator that was held with its response.
    fn indicate(&mut self, _class: Name) {}
}

/// Bytes with no framing.
pub(crate) struct RawTcp;

impl Protocol for RawTcp {
    fn request(&mut self, _: &[u8], queue: &mut HoldQueue<'_>) -> io::Result<()> {
        queue.set_unframed_request(true);
        Ok(())
    }

    fn response(&mut self, bytes: &[u8], queue: &mut HoldQueue<'_>) -> io::Result<()> {
        queue.push(bytes);
        Ok(())
    }
}

/// Runs until the client has been sent the ending, and the back end all that it will take.
///
/// The inner error is that of a back end which closed cleanly but did not take all of the client's bytes.
pub(crate) async fn run<B: AsyncRead + AsyncWrite + Unpin, F: Future<Output = io::Result<()>>>(
    mut queue: HoldQueue<'_>,
    mut protocol: impl Protocol,
    connect: impl Future<Output = io::Result<B>>,
    mut client_in: impl AsyncRead + Unpin,
    mut client_out: impl AsyncWrite + Unpin,
    sleep_until: impl Fn(Instant) -> F,
) -> io::Result<io::Result<B>> {
    let (mut connect, mut is_connecting) = (pin!(connect), true);
    let (mut server_in, mut server_out) = (None, None);
    let (mut to_server, mut to_client) = (WriteBuffer::default(), WriteBuffer::default());
    let (mut request, mut response) = (vec![0; READ_SIZE], vec![0; READ_SIZE]);
    let (mut upload_error, mut reset, mut is_parsing) = (None, None, true);
    let mut client_has_ended = false;
    loop {
        if client_has_ended && !to_server.has_ended && upload_error.is_none() {
            match protocol.poll_request_end() {
                Poll::Ready(Ok(())) => to_server.has_ended = true,
                Poll::Ready(Err(error)) => {
                    upload_error = Some(error.kind().into());
                    queue.abort(error);
                }
                Poll::Pending => {}
            }
        }
        if let Some(error) = reset.take_if(|_| !to_client.is_busy()) {
            return Err(error);
        }
        if to_client.is_shut_down {
            if let Some(error) = upload_error {
                return Ok(Err(error));
            }
            if let Some(server) = server_in
                .take_if(|_| to_server.is_shut_down)
                .and_then(|half| server_out.take().map(|other| tokio::io::ReadHalf::unsplit(half, other)))
            {
                return Ok(Ok(server));
            }
        }
        if upload_error.is_some() {
            // The flow will be reset. Discard its input, since the client may not read until its writes complete.
            to_server.bytes.clear();
        }
        let deadline = (!to_client.is_busy() && !to_client.has_ended).then(|| queue.deadline());
        // The client is read whatever the back end does, so that only the client decides when a request arrives.
        let reads_client = !client_has_ended && to_server.bytes.len() < MAX_BUFFERED;
        tokio::select! {
            biased;
            server = &mut connect, if is_connecting => {
                is_connecting = false;
                match server {
                    Ok(server) => (server_in, server_out) = Some(tokio::io::split(server)).unzip(),
                    Err(error) => queue.end(Err(error)),
                }
            }
            read = or_pending(server_in.as_mut().map(|half| half.read(&mut response))), if queue.has_room() => {
                match read {
                    Ok(0) => queue.end(protocol.end()),
                    Ok(count) => match protocol.response(&response[..count], &mut queue) {
                        Ok(()) => protocol.forward(&[], &mut to_server.bytes),
                        Err(error) => queue.end(Err(error)),
                    },
                    Err(error) => queue.end(Err(error)),
                }
            }
            expired = or_pending(deadline.map(&sleep_until)) => {
                expired?;
                let Some(release) = queue.poll_release() else { continue };
                if let Some(class) = release.class {
                    protocol.indicate(class);
                }
                to_client.bytes = release.bytes;
                match release.ending {
                    Some(Ok(())) => to_client.has_ended = true,
                    Some(Err(error)) => reset = Some(error),
                    None => {}
                }
            }
            sent = to_client.send(&mut client_out), if to_client.is_busy() => sent?,
            sent = or_pending(server_out.as_mut().map(|half| to_server.send(half))), if upload_error.is_none() => {
                if let Err(error) = sent {
                    if !closed_cleanly(&error) {
                        queue.end(Err(error.kind().into()));
                    }
                    upload_error = Some(error);
                }
            }
            read = client_in.read(&mut request), if reads_client => {
                let bytes = &request[..read?];
                queue.on_client_input();
                if bytes.is_empty() {
                    client_has_ended = true;
                } else if is_parsing && let Err(error) = protocol.request(bytes, &mut queue) {
                    (upload_error, is_parsing) = (Some(error.kind().into()), false);
                    queue.abort(error);
                } else {
                    protocol.forward(bytes, &mut to_server.bytes);
                }
            }
        }
    }
}

/// Awaits `work`, or waits for ever if there is none.
async fn or_pending<T>(work: Option<impl Future<Output = T>>) -> T {
    match work {
        Some(work) => work.await,
        None => pending().await,
    }
}

/// Bytes on their way to a writer, and then perhaps the end of the stream.
#[derive(Default)]
struct WriteBuffer {
    bytes: VecDeque<u8>,
    has_ended: bool,
    is_unflushed: bool,
    is_shut_down: bool,
}

impl WriteBuffer {
    fn is_busy(&self) -> bool {
        !self.bytes.is_empty() || self.is_unflushed || self.has_ended && !self.is_shut_down
    }

    /// Does one write, flush or shutdown, or waits for ever if none is needed. This is safe to cancel.
    async fn send(&mut self, sink: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
        if !self.is_busy() {
            pending::<()>().await;
        } else if !self.bytes.is_empty() {
            match sink.write(self.bytes.as_slices().0).await? {
                0 => return Err(ErrorKind::WriteZero.into()),
                count => drop(self.bytes.drain(..count)),
            }
            self.is_unflushed = true;
        } else if self.has_ended {
            sink.shutdown().await?;
            (self.is_shut_down, self.is_unflushed) = (true, false);
        } else {
            sink.flush().await?;
            (self.bytes, self.is_unflushed) = (VecDeque::new(), false);
        }
        Ok(())
    }
}
