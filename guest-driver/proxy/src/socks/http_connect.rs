//! The request with which an application asks an HTTP proxy for a connection (RFC 9110 §9.3.6). There is no I/O here.
//!
//! Only CONNECT is served. Other requests to a proxy may name a different host each, on one connection, and a flow has
//! one destination.

use httparse::Status;

/// The most bytes in a request's head.
pub(super) const MAX_HEAD: usize = 16 << 10;
pub(super) const GRANTED: &[u8] = b"HTTP/1.1 200 Connection established\r\n\r\n";

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Connect<'a> {
    /// It should be `HOST:PORT`.
    pub(super) target: &'a str,
    /// What followed the head, and is for the destination.
    pub(super) early_data: &'a [u8],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Rejection {
    Malformed,
    TooLong,
    Method,
    Target,
}

/// Parses the start of a connection. With `None`, that needs more bytes.
pub(super) fn parse(bytes: &[u8]) -> Result<Option<Connect<'_>>, Rejection> {
    let head = &bytes[..bytes.len().min(MAX_HEAD)];
    let mut fields = vec![httparse::EMPTY_HEADER; head.split(|&byte| byte == b'\n').count()];
    let mut request = httparse::Request::new(&mut fields);
    match (request.parse(head).map_err(|_| Rejection::Malformed)?, request.method, request.path) {
        (Status::Partial, ..) if head.len() == MAX_HEAD => Err(Rejection::TooLong),
        (Status::Partial, ..) => Ok(None),
        (Status::Complete(length), Some("CONNECT"), Some(target)) => {
            Ok(Some(Connect { target, early_data: &bytes[length..] }))
        }
        (Status::Complete(_), ..) => Err(Rejection::Method),
    }
}

impl Rejection {
    /// For the log, and for the application's user. It quotes nothing of the request.
    pub(super) fn reason(self) -> &'static str {
        match self {
            Self::Malformed => {
                "it speaks neither SOCKS5 nor HTTP/1.x; set its proxy to socks5h://, or leave out --socks"
            }
            Self::TooLong => "its request's head is over 16 KiB",
            Self::Method => {
                "as an HTTP proxy, Pacer serves only CONNECT; for http:// URLs, set the proxy to socks5h://"
            }
            Self::Target => "its CONNECT names no HOST:PORT",
        }
    }

    pub(super) fn response(self) -> String {
        let status = match self {
            Self::Malformed | Self::Target => "400 Bad Request",
            Self::TooLong => "431 Request Header Fields Too Large",
            Self::Method => "501 Not Implemented",
        };
        let body = format!("pacer connect refused this connection: {}\n", self.reason());
        let fields =
            format!("Content-Type: text/plain\r\nContent-Length: {}\r\nConnection: close", body.len());
        format!("HTTP/1.1 {status}\r\n{fields}\r\n\r\n{body}")
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::Index;
    use proptest::test_runner::RngSeed;

    use super::*;

    const HEAD: &str =
        "CONNECT [a-z.]{1,20}:[0-9]{1,4} HTTP/1\\.[01]\r?\n([A-Za-z-]{1,9}: ?[ -~]{0,20}\r?\n){0,4}\r?\n";

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
        })]

        #[test]
        fn a_request_ends_exactly_with_its_head(head in HEAD, early in vec(any::<u8>(), 0..40)) {
            let bytes = [head.as_bytes(), &early].concat();
            let expected = Connect { target: head.split(' ').nth(1).unwrap(), early_data: &early };
            prop_assert_eq!(parse(&bytes), Ok(Some(expected)));
            prop_assert!((0..head.len()).all(|cut| parse(&bytes[..cut]) == Ok(None)));
        }

        #[test]
        fn more_bytes_never_undo_a_rejection(head in HEAD, place: Index, byte: u8, cut: Index) {
            let mut bytes = head.into_bytes();
            *place.get_mut(&mut bytes) = byte;
            if let Err(rejection) = parse(&bytes[..cut.index(bytes.len())]) {
                prop_assert_eq!(parse(&bytes), Err(rejection));
            }
        }
    }

    #[test]
    fn a_head_has_a_limit() {
        let head = |length: usize| format!("CONNECT a:1 HTTP/1.1\r\nA: {}\r\n\r\n", "a".repeat(length - 29));
        assert!(matches!(parse(head(MAX_HEAD).as_bytes()), Ok(Some(_))));
        assert_eq!(parse(head(MAX_HEAD + 1).as_bytes()), Err(Rejection::TooLong));
    }
}
