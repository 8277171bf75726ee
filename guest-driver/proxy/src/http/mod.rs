//! Traffic indicators for an unmodified HTTP/1.x server: by a request's path, or by a response's header.

mod framing;
pub(crate) mod held;
mod indicator;
mod list;
pub(crate) mod parser;
mod rewrite;
#[cfg(test)]
mod rewrite_check;
#[cfg(test)]
mod rewrite_tests;
#[cfg(test)]
mod tests;
mod tls;

use std::future::pending;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker, ready};

use anyhow::Result;
use pacer_abi::{Class, Name};
use pacer_core::Reason;
use pacer_user::Stream;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};
use tracing::warn;

use self::framing::MAX_HEAD;
use self::held::{HeldHttp, Indicators};
use self::indicator::Classifier;
use self::parser::{Event, Parser};
use self::tls::Tls;
use crate::connection::Connection;
use crate::copy::Filter;
use crate::hold::{self, Hold};
use crate::relay::{is_reset, relay_through};

/// The most of a path that is logged.
const LOGGED_PATH: usize = 200;

/// Parses flows as HTTP/1.x, and gives each response the class that its request's path or its `Pacer-Class` header
/// names. The header is stripped. A flow that is not valid HTTP is reset.
pub struct Http(Mutex<Arc<Settings>>);

struct Settings {
    classifier: Classifier,
    tls: Option<Tls>,
}

impl Http {
    /// Reads a `map` of paths to classes, and checks it against `classes`, which errors say are from `classes_file`.
    /// With `tls`, the PEM files of a certificate chain and its key, it terminates TLS.
    pub fn load(
        map: Option<&Path>,
        tls: Option<(&Path, &Path)>,
        classes: &[Class],
        classes_file: &Path,
    ) -> Result<Self> {
        let classifier = Classifier::new(map, classes, classes_file)?;
        let tls = tls.map(|(certificate, key)| Tls::load(certificate, key)).transpose()?;
        Ok(Self(Mutex::new(Arc::new(Settings { classifier, tls }))))
    }

    /// Takes the map and certificate of `next`. An open flow uses the new map from its next request.
    pub fn replace(&self, next: Self) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = next.settings();
    }

    fn settings(&self) -> Arc<Settings> {
        Arc::clone(&self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Like [`crate::relay::relay`], to the server that `connect` reaches. Each request gains the lines of
    /// `identity`, if there is one.
    pub(crate) async fn relay(
        &self,
        connect: impl Future<Output = io::Result<Connection>>,
        flow: Stream,
        hold: Option<&Hold>,
        identity: Option<String>,
    ) -> io::Result<()> {
        let tls = self.settings().tls.clone();
        let shared = HttpFlow {
            http: self,
            flow: &flow,
            is_tls: tls.is_some(),
            hold,
            parser: Mutex::new(Parser::new(identity.clone())),
            identity,
            request_waker: Mutex::default(),
            path: Mutex::default(),
        };
        let Some(tls) = tls else { return shared.relay(connect, &flow, &flow).await };
        let name_class = || {
            if let Some(class) = self.settings().classifier.smallest_holding(&flow, tls.handshake_length) {
                (&shared).indicate(class);
            }
        };
        let stream = tls.accept(&flow, name_class).await.inspect_err(|error| {
            if error.kind() == ErrorKind::InvalidData {
                warn!("reset a flow: its TLS handshake failed: {error}");
            }
        })?;
        let (reader, writer) = tokio::io::split(stream);
        shared.relay(connect, reader, writer).await
    }
}

/// What the two directions of one flow share.
struct HttpFlow<'a> {
    http: &'a Http,
    flow: &'a Stream,
    is_tls: bool,
    hold: Option<&'a Hold>,
    identity: Option<String>,
    parser: Mutex<Parser>,
    /// Of a reader of rewritten requests, which a response may give more to read.
    request_waker: Mutex<Option<Waker>>,
    /// The start of the last request's path.
    path: Mutex<Vec<u8>>,
}

impl HttpFlow<'_> {
    async fn relay(
        &self,
        connect: impl Future<Output = io::Result<Connection>>,
        reader: impl AsyncRead + Unpin,
        writer: impl AsyncWrite + Unpin,
    ) -> io::Result<()> {
        self.copy(connect, reader, writer).await.inspect_err(|error| {
            let path = self.path.lock().unwrap_or_else(PoisonError::into_inner);
            if is_reset(error, Reason::Overrun) && !path.is_empty() {
                warn!("the response that overran was for {}", path.escape_ascii());
            }
        })
    }

    async fn copy(
        &self,
        connect: impl Future<Output = io::Result<Connection>>,
        reader: impl AsyncRead + Unpin,
        writer: impl AsyncWrite + Unpin,
    ) -> io::Result<()> {
        if let Some(hold) = self.hold {
            let class = self.flow.tunnel().map(|tunnel| tunnel.class.name);
            let held = HeldHttp::new(self, class, self.identity.clone());
            return hold::relay(hold, connect, self.flow, reader, writer, held).await;
        }
        let (mut requests, mut read_early) =
            (RequestReader { shared: self, reader, has_ended: false }, Vec::new());
        // Parse requests while connecting, so that a back end that is slow to accept cannot make the
        // map's indicator late.
        let read_ahead = async {
            (&mut requests).take(MAX_HEAD as u64).read_to_end(&mut read_early).await?;
            pending().await
        };
        let tcp = tokio::select! {
            tcp = connect => tcp?,
            failure = read_ahead => return failure,
        };
        let responses = ResponseFilter { shared: self, output: Vec::new() };
        relay_through(tcp, self.flow, io::Cursor::new(read_early).chain(requests), writer, responses).await
    }

    fn on_event(&self, event: Event<'_>) {
        if let Some(class) = self.classify(event) {
            self.indicate(class);
        }
    }

    fn parser(&self) -> MutexGuard<'_, Parser> {
        self.parser.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn request_waker(&self) -> MutexGuard<'_, Option<Waker>> {
        self.request_waker.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wake_requests(&self) {
        self.request_waker().take().into_iter().for_each(Waker::wake);
    }
}

impl Indicators for &HttpFlow<'_> {
    fn classify(&self, event: Event<'_>) -> Option<Name> {
        if let Event::RequestPath(target) | Event::UploadPath(target) = event {
            // A query can hold credentials.
            let path = target.iter().take_while(|&&byte| byte != b'?').take(LOGGED_PATH);
            *self.path.lock().unwrap_or_else(PoisonError::into_inner) = path.copied().collect();
        }
        self.http.settings().classifier.classify(self.flow, self.is_tls, event)
    }

    fn indicate(&self, class: Name) {
        self.http.settings().classifier.indicate(self.flow, class);
    }
}

/// Parses the client's bytes as they are read, and gives what the server is to get.
struct RequestReader<'a, R> {
    shared: &'a HttpFlow<'a>,
    reader: R,
    has_ended: bool,
}

impl<R: AsyncRead + Unpin> RequestReader<'_, R> {
    /// Reads into `buffer`, and parses that.
    fn poll_parse(&mut self, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let (shared, start) = (self.shared, buffer.filled().len());
        ready!(Pin::new(&mut self.reader).poll_read(cx, buffer))?;
        self.has_ended = buffer.filled().len() == start;
        let result =
            (shared.parser()).handle_request(&buffer.filled()[start..], &mut |event| shared.on_event(event));
        Poll::Ready(result.map_err(|error| {
            // A read that fails must not have filled anything.
            buffer.set_filled(start);
            error.reject("request")
        }))
    }
}

impl<R: AsyncRead + Unpin> AsyncRead for RequestReader<'_, R> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let (shared, start) = (self.shared, buffer.filled().len());
        if shared.identity.is_none() {
            return self.poll_parse(cx, buffer);
        }
        *shared.request_waker() = Some(cx.waker().clone());
        loop {
            if let Some(rewritten) = shared.parser().rewritten().filter(|bytes| !bytes.is_empty()) {
                let count = io::Read::read(rewritten, buffer.initialize_unfilled())?;
                buffer.advance(count);
                return Poll::Ready(Ok(()));
            }
            if self.has_ended {
                return shared.parser().poll_request_end().map_err(|error| error.reject("request"));
            }
            ready!(self.poll_parse(cx, buffer))?;
            buffer.set_filled(start);
        }
    }
}

/// Parses the server's bytes, and strips `Pacer-Class`.
struct ResponseFilter<'a> {
    shared: &'a HttpFlow<'a>,
    output: Vec<u8>,
}

impl Filter for ResponseFilter<'_> {
    fn apply<'a>(&'a mut self, bytes: &'a [u8]) -> io::Result<&'a [u8]> {
        let shared = self.shared;
        self.output.clear();
        shared.wake_requests();
        (shared.parser())
            .handle_response(bytes, &mut self.output, &mut |event| shared.on_event(event))
            .map_err(|error| error.reject("response"))?;
        Ok(&self.output)
    }

    fn end(&mut self) -> io::Result<()> {
        self.shared.wake_requests();
        self.shared.parser().handle_response_end().map_err(|error| error.reject("response"))
    }
}
