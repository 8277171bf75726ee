//! Moving bytes between a socket and a stream's own buffers, with no buffer between them.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::clock;
use crate::stream::{Flow, Stream};

/// With less free space than this, a splice would take more system calls than a copy.
const LEAST_SPACE: usize = 64 << 10;

impl Stream {
    /// Has `source` read at most `limit` bytes straight into this stream, and returns the outcome of that read.
    ///
    /// `None` means that the source was not polled, and that the caller should read it and write the stream as usual.
    /// That is so unless the guest core runs in this process, and earlier writes have left the stream a large buffer with
    /// room in it. A splice therefore never waits for the stream, and leaves its errors to a write.
    ///
    /// All streams of this listener or client are locked meanwhile, so `source` must not use one. The space that it gets
    /// holds old bytes, perhaps another stream's, so it must overwrite all that it claims to have filled, as a socket does.
    pub fn poll_splice_from(
        &self,
        cx: &mut Context<'_>,
        source: Pin<&mut impl AsyncRead>,
        limit: usize,
    ) -> Option<Poll<io::Result<usize>>> {
        let (Flow::Local(flow), mut outcome) = (&self.flow, None) else { return None };
        let fill = |space: &mut [u8]| {
            if space.len() < LEAST_SPACE {
                return 0;
            }
            let len = space.len().min(limit);
            let mut space = ReadBuf::new(&mut space[..len]);
            moved(outcome.insert(source.poll_read(cx, &mut space).map_ok(|()| space.filled().len())))
        };
        flow.transfer(|guest, id| guest.write_in_place(id, clock::now(), fill).unwrap_or(0));
        outcome
    }

    /// Has `sink` write at most `limit` bytes straight out of this stream, and returns the outcome of that write. What
    /// the sink does not take stays in the stream.
    ///
    /// `None` means that the sink was not polled, and that the caller should read the stream as usual. That is so unless
    /// the guest core runs in this process and has bytes to read. Only a read waits for more, or reports the end or an error.
    ///
    /// All streams of this listener or client are locked meanwhile, so `sink` must not use one.
    pub fn poll_splice_to(
        &self,
        cx: &mut Context<'_>,
        sink: Pin<&mut impl AsyncWrite>,
        limit: usize,
    ) -> Option<Poll<io::Result<usize>>> {
        let (Flow::Local(flow), mut outcome) = (&self.flow, None) else { return None };
        flow.transfer(|guest, id| {
            let bytes = guest.peek_in_place(id);
            if bytes.is_empty() {
                return 0;
            }
            let len = moved(outcome.insert(sink.poll_write(cx, &bytes[..bytes.len().min(limit)])));
            guest.consume(id, len);
            len
        });
        outcome
    }
}

fn moved(outcome: &Poll<io::Result<usize>>) -> usize {
    if let Poll::Ready(Ok(len)) = *outcome { len } else { 0 }
}
