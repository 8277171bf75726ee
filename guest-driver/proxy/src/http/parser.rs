//! Parses both directions of an HTTP/1.x connection, finds its indicators and strips `Pacer-Class`.
//!
//! There is no I/O here. Requests pass unchanged, unless there is a [`Rewriter`]. A response's head is held until it is whole.

use std::collections::VecDeque;
use std::mem;
use std::task::Poll;

use super::framing::{Body, CRLF, Framer, MAX_HEAD, ParseError, Piece, header_slots, lines};
use super::list::{elements, field_elements};
use super::rewrite::Rewriter;

const CLASS_FIELD: &[u8] = b"pacer-class:";
/// The most requests that may await their responses.
pub(super) const MAX_PIPELINED: usize = 1 << 16;

/// What the parser found. A path or a header may name the class of the current response; the latest one wins.
#[derive(Clone, Copy)]
pub(crate) enum Event<'a> {
    /// A request's path and query.
    RequestPath(&'a [u8]),
    /// The same, for a request whose body is still to come. [`RequestPath`](Self::RequestPath) follows the body.
    UploadPath(&'a [u8]),
    /// The value of a response's `Pacer-Class`.
    ClassHeader(&'a [u8]),
    /// A `GET` or `HEAD` for `target` has been answered with a status of 300 or more, in `length` bytes. The response
    /// has no `Pacer-Class`, and no other was awaited with it. [`ResponseEnd`](Self::ResponseEnd) follows.
    NoDocument { target: &'a [u8], length: u64 },
    /// A request is complete.
    RequestEnd,
    /// A request's response ends at this length of the output. One that switches protocols ends with its head.
    ResponseEnd(usize),
}

/// What a request means for the framing of its response.
#[derive(Clone, Copy, Default)]
struct PendingRequest {
    head: bool,
    connect: bool,
    upgrade: bool,
}

impl PendingRequest {
    fn may_switch(&self) -> bool {
        self.connect || self.upgrade
    }
}

/// A request that may yet lead to an [`Event::NoDocument`].
struct LoneFetch {
    target: Vec<u8>,
    /// The bytes that the client has been given since, interim responses included.
    response_length: u64,
}

pub(super) struct Parser {
    requests: Framer,
    responses: Framer,
    unanswered: VecDeque<PendingRequest>,
    /// The path of a request whose body is still coming, unless a header has overruled it.
    upload_path: Option<Vec<u8>>,
    lone_fetch: Option<LoneFetch>,
    /// What followed a request to switch protocols. Only the response tells whether it is HTTP.
    after_upgrade: Vec<u8>,
    /// A request's head has been parsed, and its [`Event::RequestEnd`] is still to come.
    in_request: bool,
    /// Likewise for the final response to a request.
    in_response: bool,
    has_switched: bool,
    responses_have_ended: bool,
    rewriter: Option<Rewriter>,
}

impl Parser {
    /// With `identity`, some whole lines of a head, requests are [rewritten](Self::rewritten) to carry it.
    pub(super) fn new(identity: Option<String>) -> Self {
        Self {
            requests: Framer::requests(),
            responses: Framer::responses(),
            unanswered: VecDeque::new(),
            upload_path: None,
            lone_fetch: None,
            after_upgrade: Vec::new(),
            in_request: false,
            in_response: false,
            has_switched: false,
            responses_have_ended: false,
            rewriter: identity.map(Rewriter::new),
        }
    }

    /// Parses bytes from the client, before the server gets them.
    pub(super) fn handle_request(
        &mut self,
        mut input: &[u8],
        emit: &mut impl FnMut(Event<'_>),
    ) -> Result<(), ParseError> {
        loop {
            if self.requests.is_between_messages() {
                // A long body takes several exchanges, and the response travels in the last.
                if let Some(path) = self.upload_path.take() {
                    emit(Event::RequestPath(&path));
                }
                if mem::take(&mut self.in_request) {
                    emit(Event::RequestEnd);
                }
                if self.unanswered.back().is_some_and(PendingRequest::may_switch) {
                    if self.after_upgrade.len() + input.len() > MAX_HEAD {
                        return Err(ParseError::Backlog);
                    }
                    self.after_upgrade.extend_from_slice(input);
                    return Ok(());
                }
            }
            match self.requests.next(&mut input)? {
                Some(Piece::Head(head)) => self.request_head(&head, emit)?,
                Some(piece) => {
                    if let Some(rewriter) = &mut self.rewriter {
                        rewriter.after_head(piece)?;
                    }
                }
                None => return Ok(()),
            }
        }
    }

    /// Appends to `output` what the client is to get of these bytes from the server.
    pub(super) fn handle_response(
        &mut self,
        mut input: &[u8],
        output: &mut Vec<u8>,
        emit: &mut impl FnMut(Event<'_>),
    ) -> Result<(), ParseError> {
        while let Some(piece) = self.responses.next(&mut input)? {
            let start = output.len();
            match piece {
                Piece::Head(head) => {
                    if let Some(class) = strip_class(&head, output) {
                        // If several requests are unanswered, this response is to an earlier one than the upload.
                        if self.unanswered.len() == 1 {
                            self.upload_path = None;
                        }
                        self.lone_fetch = None;
                        emit(Event::ClassHeader(class));
                    }
                    self.response_head(&head, emit)?;
                }
                // The body has been written, so it is too late to name a class.
                Piece::Trailers(trailers) => _ = strip_class(&trailers, output),
                Piece::ChunkSize(line, _) | Piece::Gap(line) => output.extend(line),
                Piece::ChunkEnd => output.extend_from_slice(CRLF),
                Piece::Data(bytes) => output.extend_from_slice(bytes),
            }
            if let Some(fetch) = &mut self.lone_fetch {
                fetch.response_length += (output.len() - start) as u64;
            }
            if (self.has_switched || self.responses.is_between_messages()) && mem::take(&mut self.in_response)
            {
                if let Some(LoneFetch { target, response_length }) = self.lone_fetch.take() {
                    emit(Event::NoDocument { target: &target, length: response_length });
                }
                emit(Event::ResponseEnd(output.len()));
            }
        }
        Ok(())
    }

    /// Whether the client has sent anything since its last whole request.
    pub(super) fn is_inside_request(&self) -> bool {
        !self.requests.is_between_messages()
            || self.requests.has_partial_piece()
            || self.has_unparsed_request()
    }

    /// Whether bytes from the client await a response, with which they will be parsed.
    pub(super) fn has_unparsed_request(&self) -> bool {
        !self.after_upgrade.is_empty()
    }

    /// If requests are rewritten, what the server is to get in place of the client's bytes. A response can add to it.
    pub(super) fn rewritten(&mut self) -> Option<&mut VecDeque<u8>> {
        self.rewriter.as_mut().map(|rewriter| &mut rewriter.output)
    }

    /// Whether the end of the client's stream may follow what has been rewritten. That can take a response to tell.
    pub(super) fn poll_request_end(&self) -> Poll<Result<(), ParseError>> {
        match (&self.rewriter, self.has_unparsed_request()) {
            (Some(_), true) if self.responses_have_ended => Poll::Ready(Err(ParseError::Unanswered)),
            (Some(_), true) => Poll::Pending,
            (Some(_), false) if self.requests.has_partial_piece() => Poll::Ready(Err(ParseError::Truncated)),
            _ => Poll::Ready(Ok(())),
        }
    }

    /// Fails if the server's stream ended inside a head, a chunk's size line or trailers.
    pub(super) fn handle_response_end(&mut self) -> Result<(), ParseError> {
        self.responses_have_ended = true;
        if self.responses.has_partial_piece() { Err(ParseError::Truncated) } else { Ok(()) }
    }

    fn request_head(&mut self, head: &[u8], emit: &mut impl FnMut(Event<'_>)) -> Result<(), ParseError> {
        let mut fields = header_slots(head);
        let mut request = httparse::Request::new(&mut fields);
        request.parse(head)?;
        let body = Body::declared(request.version, request.headers)?.unwrap_or(Body::Length(0));
        if body == Body::UntilClose {
            return Err(ParseError::Length);
        }
        if self.unanswered.len() == MAX_PIPELINED {
            return Err(ParseError::Backlog);
        }
        let upgrade = match &mut self.rewriter {
            Some(rewriter) => rewriter.head(&request, body)?,
            None => field_elements(request.headers, "upgrade").is_some_and(|protocols| !protocols.is_empty()),
        };
        // Pipelined responses can share an exchange, so one of them must not choose a class by its own length.
        let is_lone = self.unanswered.is_empty() && !self.in_response;
        let is_fetch = matches!(request.method, Some("GET" | "HEAD")) && body == Body::Length(0);
        let path = request.path.and_then(path_of);
        self.lone_fetch = (path.clone().filter(|_| is_lone && is_fetch))
            .map(|target| LoneFetch { target, response_length: 0 });
        self.unanswered.push_back(PendingRequest {
            head: request.method == Some("HEAD"),
            connect: request.method == Some("CONNECT"),
            upgrade,
        });
        self.requests.expect(body);
        self.in_request = true;
        if let Some(path) = path {
            let is_upload = body != Body::Length(0);
            emit(if is_upload { Event::UploadPath(&path) } else { Event::RequestPath(&path) });
            self.upload_path = is_upload.then_some(path);
        }
        Ok(())
    }

    fn response_head(&mut self, head: &[u8], emit: &mut impl FnMut(Event<'_>)) -> Result<(), ParseError> {
        let mut fields = header_slots(head);
        let mut response = httparse::Response::new(&mut fields);
        response.parse(head)?;
        let status = response.code.unwrap_or_default();
        if matches!(status, 100 | 102..200) {
            self.responses.expect(Body::Length(0));
            return Ok(());
        }
        self.lone_fetch.take_if(|_| status < 300);
        // A server may send a response without a request, such as 408.
        self.in_response = !self.unanswered.is_empty();
        let request = self.unanswered.pop_front().unwrap_or_default();
        let body = match status {
            101 if !request.upgrade => return Err(ParseError::UnrequestedUpgrade),
            101 | 200..300 if status == 101 || request.connect => {
                self.requests.expect(Body::UntilClose);
                self.has_switched = true;
                self.rewriter.iter_mut().for_each(Rewriter::switch_to_websocket);
                Body::UntilClose
            }
            _ if request.head || matches!(status, 204 | 304) => Body::Length(0),
            _ => Body::declared(response.version, response.headers)?.unwrap_or(Body::UntilClose),
        };
        self.responses.expect(body);
        if request.may_switch() {
            let after_upgrade = mem::take(&mut self.after_upgrade);
            self.handle_request(&after_upgrade, emit)?;
        }
        Ok(())
    }
}

/// The path and query of a target in origin or absolute form (RFC 9112 §3.2).
fn path_of(target: &str) -> Option<Vec<u8>> {
    if target.starts_with('/') {
        return Some(target.into());
    }
    let (_, rest) = target.split_once("://")?;
    let path = rest.trim_start_matches(|letter| letter != '/' && letter != '?');
    Some(format!("/{}", path.strip_prefix('/').unwrap_or(path)).into())
}

/// Appends all lines of `block` but its `Pacer-Class` fields, and returns the last class that those name.
///
/// A field is one line: the parser refuses folded ones, and white space before the colon.
fn strip_class<'a>(block: &'a [u8], output: &mut Vec<u8>) -> Option<&'a [u8]> {
    let mut class = None;
    for line in lines(block) {
        match line.split_at_checked(CLASS_FIELD.len()) {
            Some((name, value)) if name.eq_ignore_ascii_case(CLASS_FIELD) => {
                class = elements(value).last().or(class)
            }
            _ => output.extend_from_slice(line),
        }
    }
    class
}
