//! Traffic indicators for an unmodified HTTP/1.x server: by a request's path, or by a response's header.

mod conversation;
mod framing;
mod held;
mod indicator;
#[cfg(test)]
mod tests;
mod tls;

use std::future::pending;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, ready};

use anyhow::Result;
use pacer_abi::{Class, Name};
use pacer_user::Stream;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;
use tracing::warn;

use self::conversation::Conversation;
pub(crate) use self::conversation::Cue;
use self::framing::{Fault, MAX_HEAD};
pub(crate) use self::held::{Classes, Held};
use self::indicator::Indicator;
pub(crate) use self::indicator::exchange;
use crate::hold::Hold;
use crate::relay::{Filter, relay_through};

#[derive(clap::Args)]
#[group(id = "indicators", requires = "to")]
pub(crate) struct Args {
    /// Follow HTTP/1.x: take each response's class from its Pacer-Class header, and strip that
    #[arg(long)]
    http: bool,
    /// Take each response's class from its request's path, by a map from `pacer cluster`; implies --http
    #[arg(long, value_name = "FILE")]
    map: Option<PathBuf>,
    /// End TLS here with this certificate chain, in PEM, and relay plain HTTP; implies --http
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's private key, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
}

impl Args {
    pub(crate) fn is_http(&self) -> bool {
        self.http || self.map.is_some() || self.tls_cert.is_some()
    }
}

/// What all the flows to one HTTP server share.
pub(crate) struct Front(Mutex<Arc<Setup>>);

struct Setup {
    indicator: Indicator,
    tls: Option<TlsAcceptor>,
}

impl Front {
    /// `None` if flows are to be relayed unread. `file` holds `classes`.
    pub(crate) fn new(args: &Args, classes: &[Class], file: &Path) -> Result<Option<Self>> {
        if !args.is_http() {
            return Ok(None);
        }
        let tls = args.tls_cert.as_ref().zip(args.tls_key.as_ref());
        Ok(Some(Self(Mutex::new(Arc::new(Setup {
            indicator: Indicator::new(args.map.as_deref(), classes, file)?,
            tls: tls.map(|(certificate, key)| tls::acceptor(certificate, key)).transpose()?,
        })))))
    }

    /// Takes another's map and certificate. An open flow follows the new map from its next request.
    pub(crate) fn replace(&self, next: Self) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = next.setup();
    }

    fn setup(&self) -> Arc<Setup> {
        Arc::clone(&self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Like [`crate::relay::relay`], to the server that `connect` reaches.
    pub(crate) async fn relay(
        &self,
        connect: impl Future<Output = io::Result<TcpStream>>,
        flow: Stream,
        hold: Option<&Hold>,
    ) -> io::Result<()> {
        flow.set_abort_on_drop(true);
        let watch = Watch { front: self, flow: &flow, hold, state: Mutex::new(Conversation::new()) };
        let Some(tls) = self.setup().tls.clone() else { return watch.relay(connect, &flow, &flow).await };
        let stream = tls.accept(&flow).await.inspect_err(|error| {
            if error.kind() == ErrorKind::InvalidData {
                warn!("reset a flow: its TLS handshake failed: {error}");
            }
        })?;
        let (reader, writer) = tokio::io::split(stream);
        watch.relay(connect, reader, writer).await
    }
}

/// What the two directions of one flow share.
struct Watch<'a> {
    front: &'a Front,
    flow: &'a Stream,
    hold: Option<&'a Hold>,
    state: Mutex<Conversation>,
}

impl Watch<'_> {
    async fn relay(
        &self,
        connect: impl Future<Output = io::Result<TcpStream>>,
        reader: impl AsyncRead + Unpin,
        writer: impl AsyncWrite + Unpin,
    ) -> io::Result<()> {
        if let Some(hold) = self.hold {
            let held = Held::new(self, self.flow.tunnel().map(|tunnel| tunnel.class.name));
            return hold.relay(connect, self.flow, reader, writer, held).await;
        }
        let (mut requests, mut early) = (Requests { watch: self, reader }, Vec::new());
        // A busy server is slow to accept. That must not decide whether the map's indicator is in time.
        let read_ahead = async {
            (&mut requests).take(MAX_HEAD as u64).read_to_end(&mut early).await?;
            pending().await
        };
        let tcp = tokio::select! {
            tcp = connect => tcp?,
            failure = read_ahead => return failure,
        };
        let responses = Responses { watch: self, output: Vec::new() };
        relay_through(tcp, self.flow, io::Cursor::new(early).chain(requests), writer, responses).await
    }

    fn heed(&self, cue: Cue<'_>) {
        if let Some(class) = self.find(cue) {
            self.give(class);
        }
    }

    fn conversation(&self) -> MutexGuard<'_, Conversation> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Classes for &Watch<'_> {
    fn find(&self, cue: Cue<'_>) -> Option<Name> {
        self.front.setup().indicator.find(cue)
    }

    fn give(&self, class: Name) {
        self.front.setup().indicator.give(self.flow, class);
    }
}

/// The client's bytes, unchanged.
struct Requests<'a, R> {
    watch: &'a Watch<'a>,
    reader: R,
}

impl<R: AsyncRead + Unpin> AsyncRead for Requests<'_, R> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let (watch, start) = (self.watch, buffer.filled().len());
        ready!(Pin::new(&mut self.reader).poll_read(cx, buffer))?;
        let result =
            (watch.conversation()).handle_request(&buffer.filled()[start..], &mut |cue| watch.heed(cue));
        Poll::Ready(result.map_err(|fault| {
            // A read that fails must not have filled anything.
            buffer.set_filled(start);
            refuse("request", fault)
        }))
    }
}

/// The server's bytes, less `Pacer-Class`.
struct Responses<'a> {
    watch: &'a Watch<'a>,
    output: Vec<u8>,
}

impl Filter for Responses<'_> {
    fn pass<'a>(&'a mut self, bytes: &'a [u8]) -> io::Result<&'a [u8]> {
        let watch = self.watch;
        self.output.clear();
        (watch.conversation())
            .handle_response(bytes, &mut self.output, &mut |cue| watch.heed(cue))
            .map_err(|fault| refuse("response", fault))?;
        Ok(&self.output)
    }

    fn end(&mut self) -> io::Result<()> {
        self.watch.conversation().handle_response_end().map_err(|fault| refuse("response", fault))
    }
}

/// Passing on a stream that cannot be followed might pass on a `Pacer-Class`, or put a response in the
/// wrong class.
fn refuse(message: &str, fault: Fault) -> io::Error {
    let reason = format!("a {message} {fault}");
    warn!("reset a flow: {reason}");
    io::Error::new(ErrorKind::InvalidData, reason)
}
