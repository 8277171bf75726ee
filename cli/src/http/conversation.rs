//! Follows both directions of an HTTP/1.x connection, finds its indicators and strips `Pacer-Class`.
//!
//! There is no I/O here. Requests are only watched. A response's head is held until it is whole.

use std::collections::VecDeque;
use std::mem;

use super::framing::{Body, Fault, Framer, MAX_HEAD, Piece, lines, room_for_fields};

const FIELD: &[u8] = b"pacer-class:";
/// The most requests that may await their responses.
pub(super) const MAX_PIPELINED: usize = 1 << 16;

/// The end of a message, or something that may name the class of the current response, replacing any before it.
#[derive(Clone, Copy)]
pub(crate) enum Cue<'a> {
    /// A request's path and query.
    Path(&'a [u8]),
    /// The value of a response's `Pacer-Class`.
    Header(&'a [u8]),
    /// A request is whole.
    Asked,
    /// A request's response ends at this length of the output. One that switches protocols ends with its head.
    Answered(usize),
}

/// What a request means for the framing of its response.
#[derive(Clone, Copy, Default)]
struct Asked {
    head: bool,
    connect: bool,
    upgrade: bool,
}

impl Asked {
    fn may_switch(&self) -> bool {
        self.connect || self.upgrade
    }
}

pub(super) struct Conversation {
    requests: Framer,
    responses: Framer,
    unanswered: VecDeque<Asked>,
    /// The path of a request whose body is still coming, unless a header has overruled it.
    uploading: Option<Vec<u8>>,
    /// What followed a request to switch protocols. Only the response tells whether it is HTTP.
    undecided: Vec<u8>,
    /// A request's head has come, and its end has not been cued.
    is_asking: bool,
    /// Likewise for the final response to a request.
    is_answering: bool,
    has_switched: bool,
}

impl Conversation {
    pub(super) fn new() -> Self {
        Self {
            requests: Framer::requests(),
            responses: Framer::responses(),
            unanswered: VecDeque::new(),
            uploading: None,
            undecided: Vec::new(),
            is_asking: false,
            is_answering: false,
            has_switched: false,
        }
    }

    /// Takes note of bytes from the client, before the server gets them.
    pub(super) fn handle_request(
        &mut self,
        mut input: &[u8],
        cue: &mut impl FnMut(Cue<'_>),
    ) -> Result<(), Fault> {
        loop {
            if self.requests.is_between_messages() {
                // A long body takes several exchanges, and the response travels in the last.
                if let Some(path) = self.uploading.take() {
                    cue(Cue::Path(&path));
                }
                if mem::take(&mut self.is_asking) {
                    cue(Cue::Asked);
                }
                if self.unanswered.back().is_some_and(Asked::may_switch) {
                    if self.undecided.len() + input.len() > MAX_HEAD {
                        return Err(Fault::Backlog);
                    }
                    self.undecided.extend_from_slice(input);
                    return Ok(());
                }
            }
            match self.requests.next(&mut input)? {
                Some(Piece::Head(head)) => self.request_head(&head, cue)?,
                Some(Piece::Trailers(_) | Piece::Other(_)) => {}
                None => return Ok(()),
            }
        }
    }

    /// Appends to `output` what the client is to get of these bytes from the server.
    pub(super) fn handle_response(
        &mut self,
        mut input: &[u8],
        output: &mut Vec<u8>,
        cue: &mut impl FnMut(Cue<'_>),
    ) -> Result<(), Fault> {
        while let Some(piece) = self.responses.next(&mut input)? {
            match piece {
                Piece::Head(head) => {
                    if let Some(class) = strip(&head, output) {
                        // With more than one waiting, this answers an earlier request than the upload.
                        if self.unanswered.len() == 1 {
                            self.uploading = None;
                        }
                        cue(Cue::Header(class));
                    }
                    self.response_head(&head, cue)?;
                }
                // The body has been written, so it is too late to name a class.
                Piece::Trailers(trailers) => _ = strip(&trailers, output),
                Piece::Other(bytes) => output.extend_from_slice(&bytes),
            }
            if (self.has_switched || self.responses.is_between_messages())
                && mem::take(&mut self.is_answering)
            {
                cue(Cue::Answered(output.len()));
            }
        }
        Ok(())
    }

    /// Whether the client has sent anything since its last whole request.
    pub(super) fn is_inside_request(&self) -> bool {
        !self.requests.is_between_messages() || self.requests.holds_bytes() || !self.undecided.is_empty()
    }

    /// Fails if the server's end of stream leaves bytes that can be neither passed on nor dropped.
    pub(super) fn handle_response_end(&self) -> Result<(), Fault> {
        if self.responses.holds_bytes() { Err(Fault::CutShort) } else { Ok(()) }
    }

    fn request_head(&mut self, head: &[u8], cue: &mut impl FnMut(Cue<'_>)) -> Result<(), Fault> {
        let mut fields = room_for_fields(head);
        let mut request = httparse::Request::new(&mut fields);
        request.parse(head)?;
        let body = Body::declared(request.version, request.headers)?.unwrap_or(Body::Length(0));
        if body == Body::Rest {
            return Err(Fault::Length);
        }
        if self.unanswered.len() == MAX_PIPELINED {
            return Err(Fault::Backlog);
        }
        self.unanswered.push_back(Asked {
            head: request.method == Some("HEAD"),
            connect: request.method == Some("CONNECT"),
            upgrade: request.headers.iter().any(|field| field.name.eq_ignore_ascii_case("upgrade")),
        });
        self.requests.expect(body);
        self.is_asking = true;
        if let Some(path) = request.path.and_then(path_of) {
            cue(Cue::Path(&path));
            self.uploading = (body != Body::Length(0)).then_some(path);
        }
        Ok(())
    }

    fn response_head(&mut self, head: &[u8], cue: &mut impl FnMut(Cue<'_>)) -> Result<(), Fault> {
        let mut fields = room_for_fields(head);
        let mut response = httparse::Response::new(&mut fields);
        response.parse(head)?;
        let status = response.code.unwrap_or_default();
        if matches!(status, 100 | 102..200) {
            self.responses.expect(Body::Length(0));
            return Ok(());
        }
        // A server may answer no request at all, as with 408.
        self.is_answering = !self.unanswered.is_empty();
        let asked = self.unanswered.pop_front().unwrap_or_default();
        let body = match status {
            101 if !asked.upgrade => return Err(Fault::Unasked),
            101 | 200..300 if status == 101 || asked.connect => {
                self.requests.expect(Body::Rest);
                self.has_switched = true;
                Body::Rest
            }
            _ if asked.head || matches!(status, 204 | 304) => Body::Length(0),
            _ => Body::declared(response.version, response.headers)?.unwrap_or(Body::Rest),
        };
        self.responses.expect(body);
        if asked.may_switch() {
            let undecided = mem::take(&mut self.undecided);
            self.handle_request(&undecided, cue)?;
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

/// Appends all lines of `block` but its `Pacer-Class` fields, and returns the value of the last of those.
///
/// A field is one line: the parser refuses folded ones, and white space before the colon.
fn strip<'a>(block: &'a [u8], output: &mut Vec<u8>) -> Option<&'a [u8]> {
    let mut class = None;
    for line in lines(block) {
        match line.split_at_checked(FIELD.len()) {
            Some((name, value)) if name.eq_ignore_ascii_case(FIELD) => class = Some(value.trim_ascii()),
            _ => output.extend_from_slice(line),
        }
    }
    class
}
