//! Moves one flow's bytes, with all that the back end does going through a [`Gate`].

use std::collections::VecDeque;
use std::future::pending;
use std::io::{self, ErrorKind};
use std::pin::pin;

use pacer_abi::Name;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::Instant;

use super::{BUFFER, Gate};
use crate::relay::closed_cleanly;

const READ: usize = 16 << 10;

/// Tells a gate where requests and responses end. An error resets the flow, once that is due.
pub(crate) trait Protocol {
    fn request(&mut self, bytes: &[u8], gate: &mut Gate<'_>) -> io::Result<()>;
    /// Pushes what the client is to get of these bytes.
    fn response(&mut self, bytes: &[u8], gate: &mut Gate<'_>) -> io::Result<()>;
    /// Called at the back end's clean end of stream.
    fn end(&mut self) -> io::Result<()> {
        Ok(())
    }
    /// Gives an indicator that was held with its response.
    fn indicate(&mut self, _class: Name) {}
}

/// Bytes with no framing.
pub(crate) struct Raw;

impl Protocol for Raw {
    fn request(&mut self, _: &[u8], gate: &mut Gate<'_>) -> io::Result<()> {
        gate.set_asking(true);
        Ok(())
    }

    fn response(&mut self, bytes: &[u8], gate: &mut Gate<'_>) -> io::Result<()> {
        gate.push(bytes);
        Ok(())
    }
}

/// Runs until the client has been sent the ending, and the back end all that it will take.
///
/// The inner error is that of a back end which closed cleanly but did not take all of the client's bytes.
pub(super) async fn run<B: AsyncRead + AsyncWrite + Unpin, F: Future<Output = io::Result<()>>>(
    mut gate: Gate<'_>,
    mut protocol: impl Protocol,
    connect: impl Future<Output = io::Result<B>>,
    mut client_in: impl AsyncRead + Unpin,
    mut client_out: impl AsyncWrite + Unpin,
    alarm: impl Fn(Instant) -> F,
) -> io::Result<io::Result<B>> {
    let (mut connect, mut is_connecting) = (pin!(connect), true);
    let (mut server_in, mut server_out) = (None, None);
    let (mut up, mut down) = (Outlet::default(), Outlet::default());
    let (mut request, mut response) = (vec![0; READ], vec![0; READ]);
    let (mut refused, mut reset, mut is_followed) = (None, None, true);
    loop {
        if let Some(error) = reset.take_if(|_| !down.is_busy()) {
            return Err(error);
        }
        if down.is_shut {
            if let Some(error) = refused {
                return Ok(Err(error));
            }
            if let Some(server) = server_in
                .take_if(|_| up.is_shut)
                .and_then(|half| server_out.take().map(|other| tokio::io::ReadHalf::unsplit(half, other)))
            {
                return Ok(Ok(server));
            }
        }
        if refused.is_some() {
            // The flow will be reset, but its client may not read the response until its writes go through.
            up.bytes.clear();
        }
        let deadline = (!down.is_busy() && !down.has_ended).then(|| gate.deadline());
        // The client is read whatever the back end does, so that a request's time is the client's alone.
        let is_listening = !up.has_ended && up.bytes.len() < BUFFER;
        tokio::select! {
            biased;
            server = &mut connect, if is_connecting => {
                is_connecting = false;
                match server {
                    Ok(server) => (server_in, server_out) = Some(tokio::io::split(server)).unzip(),
                    Err(error) => gate.end(Err(error)),
                }
            }
            read = when(server_in.as_mut().map(|half| half.read(&mut response))), if gate.wants_more() => {
                match read {
                    Ok(0) => gate.end(protocol.end()),
                    Ok(count) => protocol.response(&response[..count], &mut gate).unwrap_or_else(|error| {
                        gate.end(Err(error));
                    }),
                    Err(error) => gate.end(Err(error)),
                }
            }
            rang = when(deadline.map(&alarm)) => {
                rang?;
                let Some(release) = gate.tick() else { continue };
                if let Some(class) = release.class {
                    protocol.indicate(class);
                }
                down.bytes = release.bytes;
                match release.ending {
                    Some(Ok(())) => down.has_ended = true,
                    Some(Err(error)) => reset = Some(error),
                    None => {}
                }
            }
            sent = down.send(&mut client_out), if down.is_busy() => sent?,
            sent = when(server_out.as_mut().map(|half| up.send(half))), if refused.is_none() => {
                if let Err(error) = sent {
                    if !closed_cleanly(&error) {
                        gate.end(Err(error.kind().into()));
                    }
                    refused = Some(error);
                }
            }
            read = client_in.read(&mut request), if is_listening => {
                let bytes = &request[..read?];
                gate.hear();
                if bytes.is_empty() {
                    up.has_ended = true;
                } else if is_followed && let Err(error) = protocol.request(bytes, &mut gate) {
                    (refused, is_followed) = (Some(error.kind().into()), false);
                    gate.end(Err(error));
                } else {
                    up.bytes.extend(bytes);
                }
            }
        }
    }
}

async fn when<T>(work: Option<impl Future<Output = T>>) -> T {
    match work {
        Some(work) => work.await,
        None => pending().await,
    }
}

/// Bytes on their way to a writer, and then perhaps the end of the stream.
#[derive(Default)]
struct Outlet {
    bytes: VecDeque<u8>,
    has_ended: bool,
    is_unflushed: bool,
    is_shut: bool,
}

impl Outlet {
    fn is_busy(&self) -> bool {
        !self.bytes.is_empty() || self.is_unflushed || self.has_ended && !self.is_shut
    }

    /// Takes one step, or waits for ever if there is none. This is safe to cancel.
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
            (self.is_shut, self.is_unflushed) = (true, false);
        } else {
            sink.flush().await?;
            (self.bytes, self.is_unflushed) = (VecDeque::new(), false);
        }
        Ok(())
    }
}
