//! One direction of a relay.

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::task::{Context, Poll};

use pacer_user::Stream;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::task::yield_now;

/// A buffer starts small, and grows while reads keep filling it. It stays small enough for thousands of connections.
const INITIAL_BUFFER: usize = 4 << 10;
const MAX_BUFFER: usize = 64 << 10;
/// A splice needs no buffer, so only the time for which it holds up other connections limits it.
const MAX_SPLICE: usize = 256 << 10;

/// Edits the bytes of one direction. An error resets both sides.
pub(crate) trait Filter {
    /// Returns the bytes to forward in place of `bytes`.
    fn apply<'a>(&'a mut self, bytes: &'a [u8]) -> io::Result<&'a [u8]>;
    /// Called at a clean end of stream, before that is passed on.
    fn end(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(crate) struct Unchanged;

impl Filter for Unchanged {
    fn apply<'a>(&'a mut self, bytes: &'a [u8]) -> io::Result<&'a [u8]> {
        Ok(bytes)
    }
}

/// Which side of a [`copy`] failed.
pub(crate) enum CopyError<R> {
    Source(io::Error),
    /// The source is still good, and is handed back.
    Sink(io::Error, R),
}

impl<R> From<CopyError<R>> for io::Error {
    fn from(failure: CopyError<R>) -> Self {
        let (CopyError::Source(error) | CopyError::Sink(error, _)) = failure;
        error
    }
}

/// How some bytes left the source.
enum Step {
    /// Into the buffer. An error is the source's, and 0 is its end.
    Read(io::Result<usize>),
    /// Straight into the sink. An error is the sink's.
    Spliced(io::Result<usize>),
}

/// Copies one direction, then passes on its end.
pub(crate) async fn copy<R: AsyncRead + Unpin>(
    source: R,
    sink: impl AsyncWrite + Unpin,
    filter: impl Filter,
) -> Result<(), CopyError<R>> {
    run(source, sink, filter, |_, _, _| None).await
}

/// Like [`copy`], but where it can, the source reads into the flow's own buffer.
pub(crate) async fn splice_into<R: AsyncRead + Unpin>(source: R, flow: &Stream) -> Result<(), CopyError<R>> {
    run(source, flow, Unchanged, |cx, source, flow| {
        let read = flow.poll_splice_from(cx, Pin::new(source), MAX_SPLICE)?;
        Some(read.map(|read| if matches!(read, Ok(1..)) { Step::Spliced(read) } else { Step::Read(read) }))
    })
    .await
}

/// Like [`copy`], but where it can, the sink writes from the flow's own buffer. The sink must need no flush.
pub(crate) async fn splice_out_of(
    flow: &Stream,
    sink: impl AsyncWrite + Unpin,
) -> Result<(), CopyError<&Stream>> {
    run(flow, sink, Unchanged, |cx, flow, sink| {
        Some(flow.poll_splice_to(cx, Pin::new(sink), MAX_SPLICE)?.map(Step::Spliced))
    })
    .await
}

/// Each poll tries `splice` first, and goes through the buffer if that returns `None`.
async fn run<R: AsyncRead + Unpin, W: AsyncWrite + Unpin>(
    mut source: R,
    mut sink: W,
    mut filter: impl Filter,
    splice: impl Fn(&mut Context<'_>, &mut R, &mut W) -> Option<Poll<Step>>,
) -> Result<(), CopyError<R>> {
    let mut buffer = vec![0; INITIAL_BUFFER];
    loop {
        let step = poll_fn(|cx| {
            splice(cx, &mut source, &mut sink).unwrap_or_else(|| poll_read(cx, &mut source, &mut buffer))
        });
        let was_largest = match step.await {
            Step::Spliced(Ok(0)) => return Err(CopyError::Sink(ErrorKind::WriteZero.into(), source)),
            Step::Spliced(Ok(len)) => len == MAX_SPLICE,
            Step::Spliced(Err(error)) => return Err(CopyError::Sink(error, source)),
            Step::Read(Ok(0)) => break,
            Step::Read(Ok(len)) => {
                let bytes = filter.apply(&buffer[..len]).map_err(CopyError::Source)?;
                if let Err(error) = send(&mut sink, bytes).await {
                    return Err(CopyError::Sink(error, source));
                }
                if len == buffer.len() && len < MAX_BUFFER {
                    buffer = vec![0; 4 * len];
                }
                len == MAX_BUFFER
            }
            Step::Read(Err(error)) => return Err(CopyError::Source(error)),
        };
        if was_largest {
            // Otherwise one fast connection would copy megabytes while other responses became late.
            yield_now().await;
        }
    }
    filter.end().map_err(CopyError::Source)?;
    sink.shutdown().await.map_err(|error| CopyError::Sink(error, source))
}

fn poll_read(cx: &mut Context<'_>, source: &mut (impl AsyncRead + Unpin), buffer: &mut [u8]) -> Poll<Step> {
    let mut buffer = ReadBuf::new(buffer);
    Pin::new(source).poll_read(cx, &mut buffer).map_ok(|()| buffer.filled().len()).map(Step::Read)
}

async fn send(sink: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> io::Result<()> {
    sink.write_all(bytes).await?;
    sink.flush().await
}
