//! Holding, of raw TCP and of HTTP: scripted clients and back ends on a paused clock.
//! A test compares all that a client sees, and when.

use std::cell::RefCell;
use std::io::{self, ErrorKind};
use std::time::Duration;

use pacer_abi::{Class, Entry, Name};
use pacer_user::Config;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex, split};
use tokio::time::{Instant, sleep, sleep_until};

use crate::hold::predictor::MAX_BUFFERED;
use crate::hold::{Hold, HoldQueue, HoldRule, Protocol, RawTcp, pump};
use crate::http::held::{HeldHttp, Indicators};
use crate::http::parser::Event;

const GET: &str = "GET / HTTP/1.1\r\n\r\n";
const HEAD: &str = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n";
const OK: &str = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok";
/// In a script, and in what the client sees.
const CLOSE: &str = "";
const RESET: &str = "(reset)";

/// What is written at which millisecond.
type Script<'a> = &'a [(u64, &'a str)];

fn hold(line: &str) -> Hold {
    hold_in(line, &[], true).unwrap()
}

/// `line` holds flags as `pacer serve` takes them.
fn hold_in(line: &str, classes: &[Class], is_http: bool) -> anyhow::Result<Hold> {
    let (mut rules, mut limit) = (Vec::new(), None);
    for flag in line.split(' ').collect::<Vec<_>>().chunks(2) {
        match flag {
            ["--hold", rule] => rules.push(rule.parse().unwrap()),
            ["--hold-limit", time] => limit = Some(HoldRule::parse_time(time).unwrap()),
            _ => panic!("unknown flag {flag:?}"),
        }
    }
    Hold::new(&rules, None, limit, classes, is_http)
}

/// The indicators given, and when.
#[derive(Default)]
struct Given(RefCell<Vec<Instant>>);

impl Indicators for &Given {
    fn classify(&self, event: Event<'_>) -> Option<Name> {
        matches!(event, Event::ClassHeader(_)).then_some(Name::DEFAULT)
    }

    fn indicate(&self, _: Name) {
        self.0.borrow_mut().push(Instant::now());
    }
}

async fn timer(at: Instant) -> io::Result<()> {
    sleep_until(at).await;
    Ok(())
}

/// Writes a script, and records what arrives for a minute.
async fn act(stream: DuplexStream, script: Script<'_>, start: Instant) -> Vec<(u64, String)> {
    let ((mut reader, mut writer), mut seen) = (split(stream), Vec::<(u64, String)>::new());
    let write = async {
        for &(at, text) in script {
            sleep_until(start + Duration::from_millis(at)).await;
            let _ =
                if text == CLOSE { writer.shutdown().await } else { writer.write_all(text.as_bytes()).await };
        }
    };
    let read = async {
        let mut bytes = vec![0; 1 << 16];
        while seen.last().is_none_or(|(_, text)| text != CLOSE) {
            let count = reader.read(&mut bytes).await.unwrap();
            let (now, text) =
                (start.elapsed().as_millis().try_into().unwrap(), str::from_utf8(&bytes[..count]));
            match seen.last_mut() {
                Some((at, before)) if *at == now && count > 0 => before.push_str(text.unwrap()),
                _ => seen.push((now, text.unwrap().into())),
            }
        }
    };
    let _ = tokio::time::timeout(Duration::from_secs(60), async { tokio::join!(write, read) }).await;
    seen
}

/// What the client sees, if connecting takes so long and the back end, if there is one, follows its script.
async fn play(
    hold: &Hold,
    protocol: impl Protocol,
    client: Script<'_>,
    (connecting, server): (u64, Option<Script<'_>>),
) -> Vec<(u64, String)> {
    let (start, (near, flow), (far, tcp)) = (Instant::now(), duplex(1 << 16), duplex(1 << 16));
    let connect = async {
        sleep(Duration::from_millis(connecting)).await;
        server.map(|_| tcp).ok_or(io::Error::from(ErrorKind::ConnectionRefused))
    };
    let relay = async {
        let (reader, mut writer) = split(flow);
        if pump::run(HoldQueue::new(hold, 0), protocol, connect, reader, &mut writer, timer).await.is_err() {
            let _ = writer.write_all(RESET.as_bytes()).await;
        }
    };
    tokio::join!(relay, act(near, client, start), act(far, server.unwrap_or_default(), start)).1
}

async fn raw(hold: &Hold, client: Script<'_>, server: Script<'_>) -> Vec<(u64, String)> {
    play(hold, RawTcp, client, (0, Some(server))).await
}

async fn http(hold: &Hold, client: Script<'_>, server: Script<'_>) -> Vec<(u64, String)> {
    play(hold, HeldHttp::new(&Given::default(), None, None), client, (0, Some(server))).await
}

#[track_caller]
fn assert_sees(seen: &[(u64, String)], expected: Script<'_>) {
    assert_eq!(seen.iter().map(|(at, text)| (*at, text.as_str())).collect::<Vec<_>>(), expected);
}

#[tokio::test(start_paused = true)]
async fn nothing_shows_how_long_connecting_writing_or_closing_took() {
    let (hold, client) = (hold("--hold 50ms"), [(0, GET), (500, CLOSE)]);
    for [connect, head, body, close] in [[0, 1, 1, 1], [30, 31, 40, 49], [2, 3, 48, 49]] {
        let server = [(head, HEAD), (body, "ok"), (close, CLOSE)];
        let server = (connect, Some(&server[..]));
        assert_sees(&play(&hold, RawTcp, &client, server).await, &[(50, OK), (50, CLOSE)]);
        let seen = play(&hold, HeldHttp::new(&Given::default(), None, None), &client, server).await;
        assert_sees(&seen, &[(50, OK), (50, CLOSE)]);
    }
    assert_eq!(hold.leaked(), Entry::default());
}

#[tokio::test(start_paused = true)]
async fn failures_wait_too() {
    let hold = hold("--hold 50ms");
    for at in [1, 49] {
        assert_sees(&play(&hold, RawTcp, &[(0, GET)], (at, None)).await, &[(50, RESET), (50, CLOSE)]);
        assert_sees(&http(&hold, &[(0, GET)], &[(at, "\0")]).await, &[(50, RESET), (50, CLOSE)]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_back_end_that_leaves_during_an_upload_is_heard_and_the_loss_reported() {
    let (hold, start) = (hold("--hold 50ms"), Instant::now());
    let ((mut near, flow), (mut far, tcp)) = (duplex(64), duplex(1 << 16));
    far.write_all(OK.repeat(9).as_bytes()).await.unwrap();
    drop(far);
    let (reader, writer) = split(flow);
    let relay = pump::run(HoldQueue::new(&hold, 0), RawTcp, async { Ok(tcp) }, reader, writer, timer);
    let client = async {
        near.write_all(&vec![0; 2 * MAX_BUFFERED]).await.unwrap();
        let mut response = String::new();
        near.read_to_string(&mut response).await.map(|_| response)
    };
    let (ending, response) = tokio::join!(relay, client);
    assert_eq!((response.unwrap(), start.elapsed().as_millis()), (OK.repeat(9), 50));
    assert_eq!(ending.unwrap().unwrap_err().kind(), ErrorKind::BrokenPipe);
}

#[tokio::test(start_paused = true)]
async fn a_slow_body_delays_its_whole_response_and_later_ones() {
    let hold = hold("--hold 50ms,80ms");
    let server = [(1, HEAD), (90, "ok"), (1001, OK), (1002, CLOSE)];
    let seen = http(&hold, &[(0, GET), (1000, GET), (2000, CLOSE)], &server).await;
    assert_sees(&seen, &[(160, OK), (1160, OK), (1160, CLOSE)]);
    assert_eq!(hold.leaked().count, 2);
}

#[tokio::test(start_paused = true)]
async fn late_raw_bytes_leave_on_a_step_and_raise_the_prediction() {
    let (hold, client) = (hold("--hold 50ms"), [(0, "?"), (999, CLOSE)]);
    let server = [(1, "a"), (120, "b"), (1000, CLOSE)];
    assert_sees(&raw(&hold, &client, &server).await, &[(50, "a"), (200, "b"), (1199, CLOSE)]);
    let charged = hold.leaked();
    assert!(charged.count == 2 && charged.bits > 20, "{charged:?}");
    assert_sees(&raw(&hold, &client, &server).await, &[(200, "ab"), (1199, CLOSE)]);
    assert_eq!(hold.leaked().count, 2);
}

#[tokio::test(start_paused = true)]
async fn an_idle_close_is_charged_but_slows_nobody() {
    let hold = hold("--hold 50ms");
    let seen = http(&hold, &[(0, GET), (9000, CLOSE)], &[(1, OK), (5001, CLOSE)]).await;
    assert_sees(&seen, &[(50, OK), (6400, CLOSE)]);
    assert_eq!((hold.leaked().count, hold.state().mitigator.prediction(0)), (7, 50_000_000));
}

#[tokio::test(start_paused = true)]
async fn a_client_cannot_choose_when_to_look() {
    let (hold, client) = (hold("--hold 50ms"), [(0, "a"), (20, "b"), (40, "c"), (60, "d"), (500, CLOSE)]);
    for at in [1, 30, 70, 109] {
        assert_sees(&raw(&hold, &client, &[(at, "!"), (at, CLOSE)]).await, &[(110, "!"), (110, CLOSE)]);
    }
}

#[tokio::test(start_paused = true)]
async fn nor_can_it_look_by_sending_something_invalid() {
    const UPGRADE: &str = "GET / HTTP/1.1\r\nUpgrade: websocket\r\n\r\n";
    let (hold, given) = (hold("--hold 50ms"), Given::default());
    for (identity, client) in [
        (None, &[(0, GET), (20, "\0")][..]),
        (None, &[(0, UPGRADE), (20, "\0")]),
        (Some("A: b\r\n"), &[(0, UPGRADE), (20, "\0")]),
        (Some("A: b\r\n"), &[(0, GET), (20, "G"), (20, CLOSE)]),
        (Some("A: b\r\n"), &[(0, UPGRADE), (20, "G"), (20, CLOSE)]),
    ] {
        for at in [10, 30] {
            let protocol = HeldHttp::new(&given, None, identity.map(String::from));
            let seen = play(&hold, protocol, client, (0, Some(&[(at, OK)]))).await;
            assert_sees(&seen, &[(50, RESET), (50, CLOSE)]);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn pipelined_requests_take_turns_each_with_its_own_type() {
    let hold = hold("--hold 50ms --hold /s=10ms --hold /slow=200ms");
    let requests = format!("{GET}GET /slow/1 HTTP/1.1\r\n\r\n{GET}");
    for [a, b, c] in [[1, 1, 1], [49, 249, 299]] {
        let seen = http(&hold, &[(0, &requests), (1, CLOSE)], &[(a, OK), (b, OK), (c, OK), (c, CLOSE)]).await;
        assert_sees(&seen, &[(50, OK), (250, OK), (300, OK), (300, CLOSE)]);
    }
    assert_eq!(hold.leaked(), Entry::default());
}

#[tokio::test(start_paused = true)]
async fn a_header_names_its_class_only_when_its_response_leaves() {
    let (hold, given, start) = (hold("--hold 50ms"), Given::default(), Instant::now());
    let server = [(7, "HTTP/1.1 204 No\r\nPacer-Class: default\r\n\r\n"), (8, CLOSE)];
    play(&hold, HeldHttp::new(&given, None, None), &[(0, GET), (1, CLOSE)], (0, Some(&server))).await;
    assert_eq!(given.0.take(), [start + Duration::from_millis(50)]);
}

#[tokio::test(start_paused = true)]
async fn an_upload_gets_its_go_ahead_and_is_timed_from_its_end() {
    let (hold, go) = (hold("--hold 50ms"), "HTTP/1.1 100 Continue\r\n\r\n");
    let client = [(0, "PUT / HTTP/1.1\r\nContent-Length: 1\r\n\r\n"), (900, "x"), (901, CLOSE)];
    let seen = http(&hold, &client, &[(3, go), (910, OK), (911, CLOSE)]).await;
    assert_sees(&seen, &[(50, go), (950, OK), (950, CLOSE)]);
}

#[tokio::test(start_paused = true)]
async fn an_endless_response_leaves_in_parts_at_the_limit() {
    let hold = hold("--hold 50ms --hold-limit 200ms");
    let seen = http(&hold, &[(0, GET), (1, CLOSE)], &[(1, HEAD), (300, "o"), (500, "k"), (500, CLOSE)]).await;
    assert_sees(&seen, &[(200, HEAD), (400, "o"), (600, "k"), (600, CLOSE)]);
    assert_eq!(hold.leaked().count, 4);
}

#[tokio::test(start_paused = true)]
async fn a_large_response_leaves_whole_by_a_bufferful_each_prediction() {
    let body: String = (0..MAX_BUFFERED * 5 / 16).map(|number| format!("{number:08}")).collect();
    let response = format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{body}", body.len());
    let (hold, client, server) = (hold("--hold 50ms"), [(0, GET), (0, CLOSE)], [(9, &*response), (9, CLOSE)]);
    for seen in [raw(&hold, &client, &server).await, http(&hold, &client, &server).await] {
        let sizes: Vec<_> = seen.iter().map(|(at, text)| (*at, text.len())).collect();
        assert_eq!(
            sizes,
            [(50, MAX_BUFFERED), (100, MAX_BUFFERED), (150, response.len() - 2 * MAX_BUFFERED), (150, 0)]
        );
        assert!(seen.into_iter().map(|(_, text)| text).collect::<String>() == response);
    }
    assert_eq!(hold.leaked(), Entry::default());
}

#[test]
fn a_prediction_that_can_outgrow_a_class_is_refused_or_warned_of() {
    const OWN: &str = "class.own = { delay = '300ms', spacing = '1ms', cells = 8, indicator_at = '150ms' }\n";
    let beside_steady = format!("{OWN}class.steady = {{ steady = true, spacing = '1ms' }}");
    let extending = OWN.replace("indicator_at = '150ms'", "overrun = 'extend', leak_budget = 9");
    for (classes, is_http, line, outcome) in [
        (OWN, false, "--hold 100ms", "error: give --hold-limit 200ms, or lengthen `delay`"),
        (
            OWN,
            false,
            "--hold 100ms --hold-limit 201ms",
            "error: give --hold-limit 200ms, or lengthen `delay`",
        ),
        (OWN, false, "--hold 100ms --hold-limit 200ms", ""),
        (OWN, false, "--hold 300ms --hold-limit 300ms", "error: shorten --hold, or lengthen `delay`"),
        (OWN, true, "--hold 100ms --hold-limit 200ms", "give --hold-limit 100ms, or lengthen `indicator_at`"),
        (OWN, true, "--hold 100ms --hold-limit 100ms", ""),
        (OWN, true, "--hold 70ms,900ms --hold own=100ms --hold-limit 100ms", ""),
        (
            OWN,
            true,
            "--hold 100ms --hold /a=70ms,900ms --hold-limit 100ms",
            "error: give --hold-limit 70ms, or lengthen `delay`",
        ),
        (&beside_steady, true, "--hold 100ms", "give --hold-limit 200ms, or lengthen `delay`"),
        (&extending, true, "--hold 100ms", "give --hold-limit 200ms, or lengthen `delay`"),
        (&extending.replace("= 9", "= 9000"), true, "--hold 100ms", ""),
    ] {
        let said = match hold_in(line, &Config::parse(classes, "classes").unwrap().classes, is_http) {
            Ok(hold) => hold.warnings().iter().map(|warning| warning.fix.as_str()).collect(),
            Err(error) => format!("error: {}", error.to_string().rsplit("; ").next().unwrap()),
        };
        assert_eq!(said, outcome, "{line}");
    }
}
