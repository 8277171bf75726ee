//! What a back end gets under `--client-header`.

use std::task::Poll;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use super::framing::ParseError;
use super::parser::Parser;
use super::rewrite_check::{IDENTITY, check, rewrite};

const FORGED: &str = "GET /admin HTTP/1.1\r\nPacer-Client: root\r\n\r\n";
const UPGRADE: &str = "GET /ws HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: h2c, WebSocket\r\n\r\n";
const SWITCHED: &str = "HTTP/1.1 101 Go\r\n\r\n";

/// With `@` for the identity.
fn shown(output: &[u8]) -> String {
    String::from_utf8_lossy(output).replace(IDENTITY, "@")
}

/// A parser that has passed on a request to upgrade, and has been given `early` after it.
fn upgrading(early: &[u8]) -> Parser {
    let mut parser = Parser::new(Some(IDENTITY.into()));
    parser.handle_request(&[UPGRADE.as_bytes(), early].concat(), &mut |_| {}).unwrap();
    let head: Vec<_> = parser.rewritten().unwrap().drain(..).collect();
    assert_eq!(shown(&head), "GET /ws HTTP/1.1\r\n@Upgrade: websocket\r\nConnection: Upgrade\r\n\r\n");
    parser
}

/// What the back end gets once it has given this response.
fn answer(parser: &mut Parser, response: &str) -> Result<Vec<u8>, ParseError> {
    parser.handle_response(response.as_bytes(), &mut Vec::new(), &mut |_| {})?;
    Ok(parser.rewritten().unwrap().drain(..).collect())
}

#[test]
fn a_client_s_own_claims_go_and_the_framing_is_written_anew() {
    for (sent, received) in [
        (
            "\r\nGET / HTTP/1.0\nPACER_CLIENT:root\npacer.client: root\nA:  b \nX_Forwarded-For: ::1\n\
             forwarded: for=_x\nX-Real-IP: ::1\nPacer-Clients: c\n\n",
            "GET / HTTP/1.0\r\n@A: b\r\nPacer-Clients: c\r\n\r\n",
        ),
        (
            "GET / HTTP/1.1\r\nConnection: pacer-client, close\r\nconnection: \"a,Forwarded,\", x y\r\n\
             Proxy-Connection: forwarded\r\n\r\n",
            "GET / HTTP/1.1\r\n@Connection: close\r\n\r\n",
        ),
        (
            "PUT / HTTP/1.1\r\nContent-Length: 02,\r\nTransfer_Encoding: chunked\r\ncontent-length: 2\r\n\
             Connection: Content-Length\r\n\r\nab",
            "PUT / HTTP/1.1\r\n@Content-Length: 2\r\n\r\nab",
        ),
        (
            "PUT / HTTP/1.1\r\nTransfer-Encoding: ,\tChunked\r\n\r\n00A ;a=\"\r\n0123456789\r\n0;b\r\n\
             Pacer-Client: root\nSum: 1\n\n",
            "PUT / HTTP/1.1\r\n@Transfer-Encoding: chunked\r\n\r\na\r\n0123456789\r\n0\r\nSum: 1\r\n\r\n",
        ),
        (
            "GET / HTTP/1.1\r\nConnection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AA\r\n\r\n",
            "GET / HTTP/1.1\r\n@\r\n",
        ),
    ] {
        let (output, is_accepted) = rewrite(sent.repeat(3).as_bytes(), 5);
        assert_eq!((shown(&output), is_accepted), (received.repeat(3), true));
    }
}

#[test]
fn what_a_back_end_might_read_differently_never_reaches_it() {
    for head in [
        "GET / HTTP/1.1\r\nA: b\r\n Pacer-Client: root",
        "GET / HTTP/1.1\r\n\t, root",
        "GET / HTTP/1.1\r\nPacer-Client : root",
        "GET / HTTP/1.1\r\nA: b\rPacer-Client: root",
        "GET / HTTP/1.1\r\nA: b\0Pacer-Client: root",
        "GET / HTTP/1.1\r\nContent-Length: 43",
        "HEAD / HTTP/1.1\r\nTransfer-Encoding: chunked",
        "head / HTTP/1.1",
        "GET /",
        "CONNECT site:80 HTTP/1.1",
        "PRI * HTTP/2.0",
        "PUT / HTTP/1.0\r\nTransfer-Encoding: chunked",
        "PUT / HTTP/1.1\r\nTransfer-Encoding: identity, chunked",
        "PUT / HTTP/1.1\r\nTransfer-Encoding: chunked\r\nContent-Length: 4",
        "PUT / HTTP/1.1\r\nContent-Length: 9223372036854775808",
    ] {
        assert_eq!(rewrite(format!("{head}\r\n\r\n{FORGED}").as_bytes(), 5), (vec![], false), "{head}");
    }
    let head = "PUT / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n";
    for size in ["100000000\r\n", "2;\nxx\r\n", "2\n", "0x2\r\n"] {
        let (output, is_accepted) = rewrite([head, size, FORGED].concat().as_bytes(), 5);
        assert!(!is_accepted && output.ends_with(b"chunked\r\n\r\n"), "{size}");
    }
}

#[test]
fn what_follows_an_upgrade_waits_for_the_answer() {
    let mut parser = upgrading(FORGED.as_bytes());
    assert_eq!(answer(&mut parser, "HTTP/1.1 100 Wait\r\n\r\n"), Ok(vec![]));
    assert_eq!(parser.poll_request_end(), Poll::Pending);
    let declined = answer(&mut parser, "HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n").unwrap();
    assert_eq!(shown(&declined), "GET /admin HTTP/1.1\r\n@\r\n");
    assert_eq!(parser.poll_request_end(), Poll::Ready(Ok(())));

    let frame = [b"\x81\xab\0\0\0\0", FORGED.as_bytes()].concat();
    assert_eq!(answer(&mut upgrading(&frame), SWITCHED), Ok(frame));

    let mut parser = upgrading(b"G");
    answer(&mut parser, SWITCHED).unwrap();
    assert!(matches!(parser.handle_request(b"ET /", &mut |_| {}), Err(ParseError::Smuggling(_))));
}

#[test]
fn bytes_that_were_held_back_are_not_lost_behind_a_clean_end() {
    let mut parser = upgrading(b"more");
    parser.handle_response_end().unwrap();
    assert_eq!(parser.poll_request_end(), Poll::Ready(Err(ParseError::Unanswered)));

    let mut parser = Parser::new(Some(IDENTITY.into()));
    parser.handle_request(b"GET / HTTP/1.1\r\n", &mut |_| {}).unwrap();
    assert_eq!(parser.poll_request_end(), Poll::Ready(Err(ParseError::Truncated)));
}

/// A valid request that tries what it can.
fn request() -> impl Strategy<Value = String> {
    let field = || {
        let names =
            "(?i-u:pacer[-_.]client|x[-_]forwarded[-_]for|forwarded|connection|upgrade|content_length|host)";
        (names, "(root|websocket|h2c|close|pacer-client|Forwarded|[ ,\"]){0,4}", "\r?\n")
            .prop_map(|(name, value, end)| format!("{name}:{value}{end}"))
    };
    let fields = move || vec(field(), 0..4).prop_map(|fields| fields.concat());
    (0..3, fields(), fields()).prop_map(|(kind, fields, trailers)| match (kind, FORGED.len()) {
        (0, _) => format!("GET / HTTP/1.1\r\n{fields}\r\n"),
        (1, length) => format!("POST / HTTP/1.1\r\n{fields}content-length: 0{length}\r\n\r\n{FORGED}"),
        (_, length) => format!(
            "PUT / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n{fields}\r\n{length:X};a\r\n{FORGED}\r\n0\r\n{trailers}\r\n"
        ),
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn every_request_names_its_client_and_no_other(requests in vec(request(), 0..5), step in 1..80usize) {
        prop_assert_eq!(check(requests.concat().as_bytes(), step), requests.len());
    }

    #[test]
    fn no_damage_lets_a_forgery_through(
        requests in vec(request(), 1..4),
        damage in vec((any::<Index>(), select(&b"\0\r\n\t :;,0f\x85"[..])), 1..4),
        step in 1..80usize,
    ) {
        let mut bytes = requests.concat().into_bytes();
        for (place, byte) in damage {
            *place.get_mut(&mut bytes) = byte;
        }
        check(&bytes, step);
    }
}
