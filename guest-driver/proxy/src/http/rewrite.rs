//! Rewrites requests, so that each says who its client is and the client has no say in that.
//!
//! Removing the client's copies of the fields is the smaller part. Bytes that pass here as a body must not be a request
//! to the back end, so no framing is forwarded: all of it is written anew, in the one form that every parser reads alike.

use std::collections::VecDeque;

use httparse::{Header, Request, Status};
use itertools::Itertools;

use super::framing::{Body, CRLF, ParseError, Piece, header_slots};
use super::list::field_elements;

/// Fields that a client's request loses, in their [`folded`] spelling.
const RESERVED: [&str; 12] = [
    "pacerclient",
    // Frameworks take a client's address from any of these.
    "forwarded",
    "xforwardedfor",
    "xrealip",
    "clientip",
    "xclientip",
    "trueclientip",
    // These are written anew.
    "contentlength",
    "transferencoding",
    "upgrade",
    // These serve only to leave HTTP/1.x, or to have a proxy remove other fields.
    "http2settings",
    "proxyconnection",
];

/// A back end might keep a larger size in a signed integer.
const MAX_LENGTH: u64 = i64::MAX.unsigned_abs();
const MAX_CHUNK: u64 = i32::MAX.unsigned_abs() as u64;

/// In the second byte of every WebSocket frame that a client sends (RFC 6455 §5.2), and of no HTTP request.
const MASK_BIT: u8 = 0x80;

pub(super) struct Rewriter {
    /// Whole lines, which go first in each head. A back end that drops fields past a limit then keeps them.
    identity: String,
    /// After a switch to WebSocket, how many bytes are to come before the one that has the [`MASK_BIT`].
    until_mask: Option<usize>,
    pub(super) output: VecDeque<u8>,
}

impl Rewriter {
    pub(super) fn new(identity: String) -> Self {
        Self { identity, until_mask: None, output: VecDeque::new() }
    }

    /// Writes a head, and returns whether it asks for an upgrade. Only one to WebSocket is passed on: after any other,
    /// such as h2c, the client could send requests that are not seen here.
    pub(super) fn head(&mut self, request: &Request<'_, '_>, body: Body) -> Result<bool, ParseError> {
        let (Some(method), Some(target), Some(version)) = (request.method, request.path, request.version)
        else {
            return Err(ParseError::Truncated);
        };
        let elements = |name| field_elements(request.headers, name);
        check_method(method, body)?;
        let framing = match body {
            Body::Length(_) if elements("content-length").is_none() => String::new(),
            Body::Length(length @ ..=MAX_LENGTH) => format!("Content-Length: {length}\r\n"),
            Body::Chunked if elements("transfer-encoding").is_some_and(|codings| codings.len() == 1) => {
                "Transfer-Encoding: chunked\r\n".into()
            }
            _ => {
                return Err(ParseError::Smuggling(
                    "has a huge length, or a transfer coding other than chunked",
                ));
            }
        };
        let offers_websocket =
            elements("upgrade").iter().flatten().any(|it| it.eq_ignore_ascii_case(b"websocket"));
        let upgrade = offers_websocket && method == "GET" && version == 1;

        // A proxy behind this one removes the fields that `Connection` lists.
        let is_harmless = |option: &&str| {
            option.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
                && (!is_reserved(option) || upgrade && option.eq_ignore_ascii_case("upgrade"))
        };
        let options = elements("connection").into_iter().flatten().filter_map(|it| str::from_utf8(it).ok());
        let options = options.filter(is_harmless).join(", ");

        self.output
            .extend(format!("{method} {target} HTTP/1.{version}\r\n{}{framing}", self.identity).bytes());
        if upgrade {
            self.field("Upgrade", b"websocket");
        }
        if !options.is_empty() {
            self.field("Connection", options.as_bytes());
        }
        self.finish_fields(request.headers);
        Ok(upgrade)
    }

    /// Writes any piece but a head.
    pub(super) fn after_head(&mut self, piece: Piece<'_>) -> Result<(), ParseError> {
        match piece {
            Piece::Head(_) | Piece::Gap(_) => {}
            // Parsers disagree on where a chunk's extensions end, so they go.
            Piece::ChunkSize(_, size @ ..=MAX_CHUNK) => self.output.extend(format!("{size:x}\r\n").bytes()),
            Piece::ChunkSize(..) => return Err(ParseError::Smuggling("has a chunk of 2 GiB or more")),
            Piece::ChunkEnd => self.output.extend(CRLF),
            Piece::Trailers(block) => match httparse::parse_headers(&block, &mut header_slots(&block))? {
                Status::Complete((_, fields)) => self.finish_fields(fields),
                Status::Partial => return Err(ParseError::Truncated),
            },
            Piece::Data(bytes) => {
                if self.until_mask.and_then(|index| bytes.get(index)).is_some_and(|byte| byte & MASK_BIT == 0)
                {
                    return Err(ParseError::Smuggling(
                        "upgrades to WebSocket and goes on with something else",
                    ));
                }
                self.until_mask = self.until_mask.and_then(|index| index.checked_sub(bytes.len()));
                self.output.extend(bytes);
            }
        }
        Ok(())
    }

    /// The back end has answered with 101. In case it still reads HTTP, what follows must at least start as WebSocket.
    pub(super) fn switch_to_websocket(&mut self) {
        self.until_mask = Some(1);
    }

    /// Writes the fields that a client may set, and the empty line.
    fn finish_fields(&mut self, fields: &[Header<'_>]) {
        for field in
            fields.iter().filter(|field| !is_reserved(field.name) && folded(field.name) != "connection")
        {
            self.field(field.name, field.value);
        }
        self.output.extend(CRLF);
    }

    fn field(&mut self, name: &str, value: &[u8]) {
        [name.as_bytes(), b": ", value, CRLF].into_iter().for_each(|part| self.output.extend(part));
    }
}

fn check_method(method: &str, body: Body) -> Result<(), ParseError> {
    Err(ParseError::Smuggling(match method {
        // Many applications answer any method with 200, and go on reading HTTP.
        "CONNECT" => "is a CONNECT",
        // Many do not look for the body of these.
        "GET" | "HEAD" | "TRACE" if body != Body::Length(0) => "is a GET, HEAD or TRACE with a body",
        // Some take `head` for HEAD.
        _ if method.bytes().any(|byte| byte.is_ascii_lowercase()) => "has a method in lower case",
        _ => return Ok(()),
    }))
}

fn is_reserved(name: &str) -> bool {
    RESERVED.contains(&&*folded(name))
}

/// CGI and its heirs give `Pacer-Client`, `pacer_client` and `Pacer.Client` one variable, so only letters and digits count.
fn folded(name: &str) -> String {
    name.chars().filter(char::is_ascii_alphanumeric).map(|letter| letter.to_ascii_lowercase()).collect()
}
