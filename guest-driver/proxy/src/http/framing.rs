//! Cuts one direction of an HTTP/1.x connection into heads, bodies and trailers (RFC 9112 §6 and §7.1).

use std::{io, mem};

use httparse::{Header, Status};
use itertools::Itertools;
use tracing::warn;

use super::list::field_elements;

/// The most bytes in a head, in a chunk's size line, or in a message's trailers.
pub(super) const MAX_HEAD: usize = 64 << 10;
pub(super) const CRLF: &[u8] = b"\r\n";
/// The first byte of a TLS ClientHello record.
const TLS_HANDSHAKE: u8 = 22;

/// Why a stream cannot be parsed. The message quotes none of the stream, which is secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum ParseError {
    #[error("is not HTTP/1.x ({0}), which --http and --map need")]
    Syntax(#[from] httparse::Error),
    #[error("is TLS, not HTTP; end TLS here with --tls-cert, and give --to a plain port")]
    Tls,
    #[error("has a head, chunk line or trailers over {} KiB", MAX_HEAD >> 10)]
    TooLong,
    #[error("has an invalid or ambiguous Content-Length or Transfer-Encoding")]
    Length,
    #[error("has a malformed chunk")]
    Chunk,
    #[error("ends inside a head, chunk line or trailers")]
    Truncated,
    #[error("switches protocols, which the request did not ask for")]
    UnrequestedUpgrade,
    #[error("runs too far ahead of the responses")]
    Backlog,
    #[error("{0}, which --client-header refuses: a back end might find another request in it")]
    Smuggling(&'static str),
    #[error("follows an Upgrade that the back end never answered")]
    Unanswered,
}

impl ParseError {
    /// Logs the error of a `message`, "request" or "response", and returns one that resets the flow. Forwarding what
    /// cannot be parsed might forward a `Pacer-Class`, or put a response in the wrong class.
    pub(super) fn reject(self, message: &str) -> io::Error {
        let reason = format!("a {message} {self}");
        warn!("reset a flow: {reason}");
        io::Error::new(io::ErrorKind::InvalidData, reason)
    }
}

/// What follows a head.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Body {
    Length(u64),
    Chunked,
    /// All the rest of the stream.
    UntilClose,
}

impl Body {
    /// The body that a head's fields declare, if they declare one.
    pub(super) fn declared(version: Option<u8>, fields: &[Header<'_>]) -> Result<Option<Self>, ParseError> {
        match (field_elements(fields, "transfer-encoding"), field_elements(fields, "content-length")) {
            (None, None) => Ok(None),
            (None, Some(lengths)) => Self::of_lengths(&lengths).map(Some).ok_or(ParseError::Length),
            (Some(codings), None) if version == Some(1) => Self::of_codings(&codings).map(Some),
            // The two ends might frame this differently from each other, and from us.
            _ => Err(ParseError::Length),
        }
    }

    /// A length may be repeated (RFC 9112 §6.3).
    fn of_lengths(lengths: &[&[u8]]) -> Option<Self> {
        let parse =
            |digits| str::from_utf8(digits).ok().filter(|digits| !digits.starts_with('+'))?.parse().ok();
        lengths.iter().copied().map(parse).all_equal_value().ok()?.map(Self::Length)
    }

    /// `chunked` frames the body only as the last coding. It comes at most once (§6.1), with no parameter (§7.1).
    fn of_codings(codings: &[&[u8]]) -> Result<Self, ParseError> {
        let is_chunked = |coding: &[u8]| coding.trim_ascii().eq_ignore_ascii_case(b"chunked");
        let names_chunked =
            |coding: &&[u8]| coding.split(|&byte| byte == b';').next().is_some_and(is_chunked);
        match codings.iter().copied().filter(names_chunked).at_most_one() {
            Ok(chunked) if chunked.is_none_or(is_chunked) => {
                Ok(if codings.last().copied().is_some_and(is_chunked) {
                    Self::Chunked
                } else {
                    Self::UntilClose
                })
            }
            _ => Err(ParseError::Length),
        }
    }
}

/// A part of a stream. Every byte of the stream is in exactly one piece, in order.
pub(super) enum Piece<'a> {
    /// Up to and including the empty line. The caller parses it and calls [`Framer::expect`].
    Head(Vec<u8>),
    /// Up to and including the empty line that ends a chunked body.
    Trailers(Vec<u8>),
    /// The line that starts a chunk, and the size that it gives.
    ChunkSize(Vec<u8>, u64),
    /// The line break that ends a chunk.
    ChunkEnd,
    /// An empty line between messages.
    Gap(Vec<u8>),
    /// Bytes of a body, of a chunk, or of another protocol.
    Data(&'a [u8]),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    StartLine,
    Fields,
    Body(u64),
    ChunkSize,
    Chunk(u64),
    ChunkEnd,
    Trailers,
    UntilClose,
}

pub(super) struct Framer {
    state: State,
    /// The bytes so far of an incomplete piece.
    partial: Vec<u8>,
    /// Refuses the beginning of a head early, since another protocol may never send an empty line.
    check_start: fn(&[u8]) -> Result<(), httparse::Error>,
}

impl Framer {
    pub(super) fn requests() -> Self {
        Self::new(|start| httparse::Request::new(&mut []).parse(start).map(drop))
    }

    pub(super) fn responses() -> Self {
        Self::new(|start| httparse::Response::new(&mut []).parse(start).map(drop))
    }

    fn new(check_start: fn(&[u8]) -> Result<(), httparse::Error>) -> Self {
        Self { state: State::StartLine, partial: Vec::new(), check_start }
    }

    pub(super) fn expect(&mut self, body: Body) {
        self.state = match body {
            Body::Length(0) => State::StartLine,
            Body::Length(length) => State::Body(length),
            Body::Chunked => State::ChunkSize,
            Body::UntilClose => State::UntilClose,
        };
    }

    pub(super) fn is_between_messages(&self) -> bool {
        self.state == State::StartLine
    }

    pub(super) fn has_partial_piece(&self) -> bool {
        !self.partial.is_empty()
    }

    /// Takes the next piece off `input`. With `None`, all of `input` has been taken.
    pub(super) fn next<'a>(&mut self, input: &mut &'a [u8]) -> Result<Option<Piece<'a>>, ParseError> {
        while !input.is_empty() {
            let (count, state) = match self.state {
                State::UntilClose => (input.len(), State::UntilClose),
                State::Body(left) => count_down(left, input.len(), State::Body, State::StartLine),
                State::Chunk(left) => count_down(left, input.len(), State::Chunk, State::ChunkEnd),
                _ => match self.line(input)? {
                    None => continue,
                    piece => return Ok(piece),
                },
            };
            self.state = state;
            return Ok(input.split_off(..count).map(Piece::Data));
        }
        Ok(None)
    }

    /// Takes at most one line, and returns the piece that it completes.
    fn line(&mut self, input: &mut &[u8]) -> Result<Option<Piece<'static>>, ParseError> {
        if self.state == State::StartLine && self.partial.is_empty() {
            match input.first() {
                Some(&TLS_HANDSHAKE) => return Err(ParseError::Tls),
                Some(&first) => (self.check_start)(&[first])?,
                None => {}
            }
        }
        let end = input.iter().position(|&byte| byte == b'\n');
        let (line, rest) = input.split_at(end.map_or(input.len(), |end| end + 1));
        if self.partial.len() + line.len() > MAX_HEAD {
            return Err(ParseError::TooLong);
        }
        self.partial.extend_from_slice(line);
        *input = rest;
        if end.is_none() {
            return Ok(None);
        }

        let is_empty = matches!(self.partial[..], [b'\n'] | [b'\r', b'\n']);
        let ends_fields = is_empty || self.partial.ends_with(b"\n\n") || self.partial.ends_with(b"\n\r\n");
        let (state, piece) = match self.state {
            // RFC 9112 §2.2 allows empty lines between messages.
            State::StartLine if is_empty => (State::StartLine, Piece::Gap(mem::take(&mut self.partial))),
            State::StartLine => {
                (self.check_start)(&self.partial)?;
                self.state = State::Fields;
                return Ok(None);
            }
            State::Fields | State::Trailers if !ends_fields => return Ok(None),
            State::Fields => (State::Fields, Piece::Head(mem::take(&mut self.partial))),
            State::Trailers => {
                httparse::parse_headers(&self.partial, &mut header_slots(&self.partial))?;
                (State::StartLine, Piece::Trailers(mem::take(&mut self.partial)))
            }
            State::ChunkSize if self.partial.first().is_some_and(u8::is_ascii_hexdigit) => {
                let Ok(Status::Complete((_, size))) = httparse::parse_chunk_size(&self.partial) else {
                    return Err(ParseError::Chunk);
                };
                let state = if size == 0 { State::Trailers } else { State::Chunk(size) };
                (state, Piece::ChunkSize(mem::take(&mut self.partial), size))
            }
            State::ChunkEnd if self.partial == CRLF => {
                self.partial.clear();
                (State::ChunkSize, Piece::ChunkEnd)
            }
            _ => return Err(ParseError::Chunk),
        };
        self.state = state;
        Ok(Some(piece))
    }
}

/// How many of the `available` bytes belong to a run with `left` to go, and the state after them.
fn count_down(left: u64, available: usize, more: fn(u64) -> State, done: State) -> (usize, State) {
    match usize::try_from(left) {
        Ok(left) if left <= available => (left, done),
        _ => (available, more(left - available as u64)),
    }
}

pub(super) fn lines(block: &[u8]) -> impl Iterator<Item = &[u8]> {
    block.split_inclusive(|&byte| byte == b'\n')
}

pub(super) fn header_slots(block: &[u8]) -> Vec<Header<'_>> {
    vec![httparse::EMPTY_HEADER; lines(block).count()]
}
