//! Generated conversations, whose right output is known by construction, under arbitrary splits.

use fastrand::Rng;

use super::framing::{MAX_HEAD, ParseError};
use super::parser::{Event, MAX_PIPELINED, Parser};

const GET: &str = "GET / HTTP/1.1\r\n\r\n";
const UPGRADE: &str = "GET /ws HTTP/1.1\r\nUpgrade: websocket\r\n\r\n";
/// Bodies are made of what would mislead a reader that had lost its place.
const DECOYS: [&str; 7] = [
    "HTTP/1.1 200 OK\r\n",
    "Pacer-Class: decoy\r\n",
    "GET /decoy HTTP/1.1\r\n\r\n",
    "\r\n",
    "0\r\n\r\n",
    "\n",
    "\u{16}\0\u{ff}",
];

/// What came out of the parser.
#[derive(Debug, Default, PartialEq)]
struct Seen {
    output: Vec<u8>,
    paths: Vec<Vec<u8>>,
    classes: Vec<Vec<u8>>,
    asked: usize,
    /// Where each response ends in the output.
    answered: Vec<usize>,
}

/// The target and the length of each [`Event::NoDocument`] in a conversation.
fn without_documents(turns: &[(&str, &str)]) -> Vec<(String, u64)> {
    let (mut parser, mut found) = (Parser::new(None), Vec::new());
    let mut emit = |event: Event<'_>| {
        if let Event::NoDocument { target, length } = event {
            found.push((target.escape_ascii().to_string(), length));
        }
    };
    for (up, down) in turns {
        parser.handle_request(up.as_bytes(), &mut emit).unwrap();
        for piece in down.as_bytes().chunks(5) {
            parser.handle_response(piece, &mut Vec::new(), &mut emit).unwrap();
        }
    }
    found
}

struct Player {
    parser: Parser,
    seen: Seen,
}

impl Player {
    fn new() -> Self {
        Self { parser: Parser::new(None), seen: Seen::default() }
    }

    fn feed(&mut self, is_request: bool, bytes: &[u8]) -> Result<(), ParseError> {
        let Seen { output, paths, classes, asked, answered } = &mut self.seen;
        let mut emit = |event: Event<'_>| match event {
            Event::RequestPath(path) | Event::UploadPath(path) => paths.push(path.into()),
            Event::ClassHeader(class) => classes.push(class.into()),
            Event::NoDocument { .. } => {}
            Event::RequestEnd => *asked += 1,
            Event::ResponseEnd(end) => answered.push(end),
        };
        match is_request {
            true => self.parser.handle_request(bytes, &mut emit),
            false => self.parser.handle_response(bytes, output, &mut emit),
        }
    }

    /// All of `up` and then all of `down`, in pieces whose sizes `step` gives.
    fn play(up: &[u8], down: &[u8], mut step: impl FnMut() -> usize) -> Result<Seen, ParseError> {
        let mut player = Self::new();
        for (is_request, mut bytes) in [(true, up), (false, down)] {
            while !bytes.is_empty() {
                player.feed(is_request, bytes.split_off(..step().min(bytes.len())).unwrap())?;
            }
        }
        player.parser.handle_response_end().map(|()| player.seen)
    }
}

#[derive(Default)]
struct Script {
    up: Vec<u8>,
    down: Vec<u8>,
    /// Where each response starts in `down`, and how much of `up` must have come before it.
    causes: Vec<(usize, usize)>,
    expected: Seen,
}

impl Script {
    fn generate(rng: &mut Rng) -> Self {
        let mut script = Self::default();
        for number in 0..rng.usize(0..6) {
            script.round(rng, number);
            script.expected.asked += 1;
            script.expected.answered.push(script.expected.output.len());
        }
        let (request, status) = match rng.u8(0..4) {
            0 => return script,
            1 => (GET, "HTTP/1.0 200 OK\r\n"),
            2 => (UPGRADE, "HTTP/1.1 101 Switching Protocols\r\n"),
            _ => ("CONNECT site:443 HTTP/1.1\r\n\r\n", "HTTP/1.1 200 OK\r\nContent-Length: 1\r\n"),
        };
        script.up.extend(request.bytes());
        script.causes.push((script.down.len(), script.up.len()));
        script.expected.paths.extend(request.split(' ').filter(|word| word.starts_with('/')).map(Vec::from));
        if request != GET {
            script.up.extend(body(rng).bytes());
        }
        script.send(status);
        script.fields(rng, true);
        script.expected.asked += 1;
        script.expected.answered.extend((request != GET).then_some(script.expected.output.len()));
        script.send(&body(rng));
        script
    }

    /// A request and its response, after which the connection is still HTTP.
    fn round(&mut self, rng: &mut Rng, number: usize) {
        let method = rng.choice(["GET", "HEAD", "POST", "PUT"]).unwrap();
        let path = format!("/{number}?q=http://x/");
        let (gap, origin) = (rng.choice(["", "\r\n"]).unwrap(), rng.choice(["", "http://site:80"]).unwrap());
        let upgrade = rng.choice(["", "", "upgrade: h2c\r\n"]).unwrap();
        let (framing, content) = match (method, body(rng)) {
            ("POST", body) => (format!("content-LENGTH: {}\r\n", body.len() + 1), body + "."),
            ("PUT", _) => ("Transfer-Encoding: chunked\r\n".into(), chunks(rng) + "A: b\r\n\r\n"),
            _ => Default::default(),
        };
        self.up.extend(
            format!("{gap}{method} {origin}{path} HTTP/1.1\r\n{upgrade}{framing}\r\n{content}").bytes(),
        );
        self.expected.paths.extend(vec![path.into_bytes(); if content.is_empty() { 1 } else { 2 }]);
        self.causes.push((self.down.len(), self.up.len()));

        for _ in 0..rng.usize(0..3) {
            self.send(rng.choice(["HTTP/1.1 100 Continue\r\n", "HTTP/1.1 103\n"]).unwrap());
            self.fields(rng, true);
        }
        let status = rng.choice([200, 200, 404, 204, 304]).unwrap();
        let has_body = method != "HEAD" && !matches!(status, 204 | 304);
        self.send(&format!("HTTP/1.1 {status} Pacer-Class: reason\r\n"));
        if rng.bool() {
            let body = body(rng);
            self.send(&format!("Content-Length: {0}, {0}\r\n", body.len()));
            self.fields(rng, true);
            self.send(if has_body { &body } else { "" });
        } else {
            self.send("transfer-encoding: gzip, Chunked\r\n");
            self.fields(rng, true);
            if has_body {
                self.send(&chunks(rng));
                self.fields(rng, false);
            }
        }
    }

    /// Some fields and the empty line.
    fn fields(&mut self, rng: &mut Rng, in_head: bool) {
        let mut class = None;
        for _ in 0..rng.usize(0..4) {
            let end = rng.choice(["\r\n", "\r\n", "\n"]).unwrap();
            if rng.bool() {
                let field =
                    rng.choice(["X-Pacer-Class: a", "Pacer-Classy:b ", "Via: Pacer-Class: c"]).unwrap();
                self.send(&format!("{field}{end}"));
            } else {
                let name = rng.choice(["Pacer-Class: ", "pacer-class:", "PACER-cLASS:\t "]).unwrap();
                let value = rng.choice(["small", "Large", "", "no such class"]).unwrap();
                self.down.extend(format!("{name}{value} {end}").bytes());
                class = Some(value).filter(|value| !value.is_empty()).or(class);
            }
        }
        self.expected.classes.extend(class.filter(|_| in_head).map(Vec::from));
        self.send(rng.choice(["\r\n", "\r\n", "\n"]).unwrap());
    }

    /// Bytes from the server that must reach the client.
    fn send(&mut self, text: &str) {
        self.down.extend(text.bytes());
        self.expected.output.extend(text.bytes());
    }
}

fn body(rng: &mut Rng) -> String {
    (0..rng.usize(0..8)).map(|_| rng.choice(DECOYS).unwrap()).collect()
}

/// Chunks, up to where the trailers start.
fn chunks(rng: &mut Rng) -> String {
    let mut text = String::new();
    for _ in 0..rng.usize(0..4) {
        let (chunk, extension) = (body(rng) + ".", rng.choice(["", ";a=\"b\""]).unwrap());
        text += &format!("{:03X}{extension}\r\n{chunk}\r\n", chunk.len());
    }
    text + "0\r\n"
}

#[test]
fn only_the_header_goes_however_the_streams_are_split_and_interleaved() {
    for seed in 0..5_000 {
        let mut rng = Rng::with_seed(seed);
        let Script { up, down, causes, expected } = Script::generate(&mut rng);
        let longest = rng.choice([1, 3, 40, 5_000]).unwrap();
        let (mut player, mut sent, mut answered) = (Player::new(), 0, 0);
        while sent < up.len() || answered < down.len() {
            let (step, is_request) = (rng.usize(1..=longest), rng.bool());
            let ready = causes.iter().find(|cause| cause.1 > sent).map_or(down.len(), |cause| cause.0);
            let (bytes, at) = if is_request { (&up[..], &mut sent) } else { (&down[..ready], &mut answered) };
            let piece = &bytes[*at..bytes.len().min(*at + step)];
            *at += piece.len();
            assert_eq!(player.feed(is_request, piece), Ok(()), "seed {seed}");
        }
        assert_eq!(player.parser.handle_response_end(), Ok(()), "seed {seed}");
        assert_eq!(player.seen, expected, "seed {seed}");
    }
}

#[test]
fn a_damaged_stream_has_one_outcome_for_every_split() {
    let mut refused = 0;
    for seed in 0..5_000 {
        let mut rng = Rng::with_seed(seed);
        let Script { mut up, mut down, .. } = Script::generate(&mut rng);
        let bytes = if rng.bool() { &mut up } else { &mut down };
        if let Some(index) = rng.choice(0..bytes.len()) {
            bytes[index] = rng.choice(*b"\0\r\n :9f\xff").unwrap();
        }
        let whole = Player::play(&up, &down, || usize::MAX);
        assert_eq!(Player::play(&up, &down, || rng.usize(1..9)), whole, "seed {seed}");
        refused += usize::from(whole.is_err());
    }
    assert!((1_000..4_000).contains(&refused), "{refused} were refused");
}

#[test]
fn a_path_is_reported_at_the_last_byte_of_its_head_and_yields_to_a_header() {
    let mut player = Player::new();
    player.feed(true, b"POST http://site?x HTTP/1.1\r\nContent-Length: 2\r\n\r").unwrap();
    assert!(player.seen.paths.is_empty());
    player.feed(true, b"\n").unwrap();
    assert_eq!(player.seen.paths, [b"/?x"]);
    player.feed(false, b"HTTP/1.1 413 No\r\nPacer-Class: a\r\nContent-Length: 0\r\n\r\n").unwrap();
    player.feed(true, b"ab").unwrap();
    assert_eq!((player.seen.paths.len(), player.seen.classes), (1, vec![b"a".to_vec()]));
}

#[test]
fn empty_elements_of_a_list_do_not_count() {
    let chunked = [
        "chunked,",
        ", chunked",
        "gzip,,\tChunked , ,",
        "chunked\r\nTransfer-Encoding:",
        "a;b=\"\\\",\", chunked",
    ];
    let chunked = chunked.map(|codings| format!("Transfer-Encoding: {codings}\r\n\r\n1\r\nx\r\n0\r\n\r\n"));
    let sized = ["1,", ",1 , ,01", "\r\nContent-Length: 1"]
        .map(|lengths| format!("Content-Length: {lengths}\r\n\r\nx"));
    for rest in chunked.iter().chain(&sized) {
        let (up, down) = (format!("PUT / HTTP/1.1\r\n{rest}"), format!("HTTP/1.1 200 OK\r\n{rest}"));
        let seen = Player::play(up.repeat(2).as_bytes(), down.repeat(2).as_bytes(), || 7).unwrap();
        assert_eq!((seen.asked, seen.answered), (2, vec![down.len(), 2 * down.len()]), "{rest}");
    }

    let up = ["GET / HTTP/1.1\r\nUpgrade: ,\r\n\r\n", GET].concat();
    assert_eq!(Player::play(up.as_bytes(), b"", || 7).unwrap().asked, 2);
    let down = b"HTTP/1.1 204 None\r\nPacer-Class: a, b,\r\nPacer-Class: ,\r\n\r\n";
    assert_eq!(Player::play(GET.as_bytes(), down, || 7).unwrap().classes, [b"b"]);
}

#[test]
fn a_response_whose_last_coding_is_not_chunked_ends_at_the_close() {
    for codings in ["chunked, gzip,", ",", "a;b=\", chunked,\"", "a;b=\"\\\", chunked"] {
        let down = format!("HTTP/1.1 200 OK\r\nTransfer-Encoding: {codings}\r\n\r\n0\r\n\r\n");
        let seen = Player::play(GET.as_bytes(), down.as_bytes(), || 7).unwrap();
        assert_eq!((seen.output, seen.answered), (down.into_bytes(), vec![]), "{codings}");
    }
}

#[test]
fn only_an_error_or_a_redirect_for_a_lone_fetch_is_measured() {
    const MISSING: &str = "HTTP/1.1 404 No\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nno\r\n0\r\n\r\n";
    const MOVED: &str = "HTTP/1.1 103 Hint\r\n\r\nHTTP/1.1 301 Moved\r\nContent-Length: 9\r\n\r\n";
    const FOUND: &str = "HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n";
    assert_eq!(
        without_documents(&[(GET, MISSING), (GET, FOUND), ("HEAD /a?b HTTP/1.1\r\n\r\n", MOVED)]),
        [("/".into(), MISSING.len() as u64), ("/a?b".into(), MOVED.len() as u64)]
    );
    let (start, rest) = MISSING.split_at(MISSING.len() - 3);
    for turns in [
        &[("POST /login HTTP/1.1\r\n\r\n", MISSING)][..],
        &[(GET, "HTTP/1.1 404 No\r\nPacer-Class: a\r\nContent-Length: 0\r\n\r\n")],
        &[(GET, ""), (GET, MISSING), ("", MISSING)],
        &[(GET, start), (GET, rest), ("", MISSING)],
    ] {
        assert_eq!(without_documents(turns), [], "{turns:?}");
    }
}

#[test]
fn what_cannot_be_followed_is_refused() {
    use httparse::Error::{HeaderName, Token, Version};

    let post = |fields: &str| format!("POST / HTTP/1.1\r\n{fields}\r\n\r\n");
    let ok = |rest: &str| format!("HTTP/1.1 200 OK\r\n{rest}");
    let chunked = |rest: &str| ok(&format!("Transfer-Encoding: chunked\r\n\r\n{rest}"));
    let requests = [
        ("\u{16}\u{3}".into(), ParseError::Tls),
        ("\0".into(), ParseError::Syntax(Token)),
        ("PRI * HTTP/2.0\r\n".into(), ParseError::Syntax(Version)),
        ("A".repeat(MAX_HEAD + 1), ParseError::TooLong),
        (post("Content-Length: +1"), ParseError::Length),
        (post("Content-Length: 1\r\nContent-Length: 2"), ParseError::Length),
        (post("Content-Length: 18446744073709551616"), ParseError::Length),
        (post("Content-Length: 1\r\nTransfer-Encoding: chunked"), ParseError::Length),
        (post("Transfer-Encoding: gzip"), ParseError::Length),
        (post("Transfer-Encoding: ,"), ParseError::Length),
        (post("Content-Length: ,"), ParseError::Length),
        (post("Content-Length: 1\r\nTransfer-Encoding: ,"), ParseError::Length),
        (GET.repeat(MAX_PIPELINED + 1), ParseError::Backlog),
        (UPGRADE.to_owned() + &"x".repeat(MAX_HEAD + 1), ParseError::Backlog),
    ];
    let responses = [
        ("SSH-2.0".into(), ParseError::Syntax(Version)),
        (ok("Pacer-Class : a\r\n\r\n"), ParseError::Syntax(HeaderName)),
        (ok("Pacer-Class:\r\n a\r\n\r\n"), ParseError::Syntax(HeaderName)),
        (ok(&"A: b\r\n".repeat(MAX_HEAD / 6)), ParseError::TooLong),
        (ok("Pacer-Class: a"), ParseError::Truncated),
        (ok("Transfer-Encoding: chunked, chunked\r\n\r\n"), ParseError::Length),
        (ok("Transfer-Encoding: chunked ;a=b\r\n\r\n"), ParseError::Length),
        (chunked("\r\n"), ParseError::Chunk),
        (chunked("1\r\nab\r\n"), ParseError::Chunk),
        (chunked("10000000000000000\r\n"), ParseError::Chunk),
        ("HTTP/1.1 101 Go\r\n\r\n".into(), ParseError::UnrequestedUpgrade),
    ];
    for (index, (up, error)) in requests.into_iter().enumerate() {
        assert_eq!(Player::play(up.as_bytes(), b"", || 7), Err(error), "request {index}");
    }
    for (index, (down, error)) in responses.into_iter().enumerate() {
        assert_eq!(Player::play(GET.as_bytes(), down.as_bytes(), || 7), Err(error), "response {index}");
    }
}
