//! A stand-in for a language model's server, and a reader of its streams.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::sync::mpsc::Receiver;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use pacer_rig::curl::CurlExt;
use pacer_rig::process::TIMEOUT;
use pacer_rig::tcp::Server;

/// One event, and when it is sent, from the arrival of the request.
struct Token {
    at: Duration,
    event: String,
}

/// The one answer that has `count` tokens: 50 a second on average, at uneven times and in uneven sizes.
fn answer(count: usize) -> Vec<Token> {
    let mut random = fastrand::Rng::with_seed(count as u64);
    let mut at = Duration::from_millis(random.u64(300..500));
    let token = |_| {
        at += Duration::from_micros(random.u64(5_000..35_000));
        let word: String = (0..random.usize(1..12)).map(|_| random.lowercase()).collect();
        let event = format!(
            r#"data: {{"id":"chatcmpl-{count:029}","object":"chat.completion.chunk","created":1700000000,"model":"generated","choices":[{{"index":0,"delta":{{"content":" {word}"}},"logprobs":null,"finish_reason":null}}]}}"#
        );
        Token { at, event }
    };
    (0..count).map(token).collect()
}

/// Answers each request with as many tokens as its `Tokens` header asks for. With `acks`, it sends a token only
/// after a message there says that the last was read.
pub(super) fn serve(listener: TcpListener, acks: Option<Receiver<()>>) -> Result<Server> {
    let acks = acks.map(Mutex::new);
    Server::start(listener, move |mut stream| {
        let count = read_request(&stream)?;
        let start = Instant::now();
        // The head waits for the first token, so that curl's time to the first byte is that token's.
        let mut head = "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nConnection: close\r\n\r\n";
        for Token { at, event } in answer(count) {
            thread::sleep(at.saturating_sub(start.elapsed()));
            stream.write_all(format!("{}{event}\n\n", std::mem::take(&mut head)).as_bytes())?;
            if let Some(acks) = &acks {
                let acks = acks.lock().map_err(|_| io::ErrorKind::Other)?;
                acks.recv_timeout(TIMEOUT).map_err(io::Error::other)?;
            }
        }
        Ok(())
    })
}

fn read_request(stream: &TcpStream) -> io::Result<usize> {
    let (mut reader, mut count, mut length) = (BufReader::new(stream), 0, 0);
    for line in reader.by_ref().lines() {
        match line?.to_ascii_lowercase().split_once(": ") {
            Some(("tokens", value)) => count = value.parse().map_err(io::Error::other)?,
            Some(("content-length", value)) => length = value.parse().map_err(io::Error::other)?,
            None if length > 0 => break,
            _ => {}
        }
    }
    reader.read_exact(&mut vec![0; length]).map(|()| count)
}

/// Has `curl` ask for `count` tokens, and checks each. Returns their times from when it sent the request.
pub(super) fn ask(mut curl: Command, count: usize, mut on_token: impl FnMut()) -> Result<Vec<Duration>> {
    curl.strict().args(["--header", &format!("Tokens: {count}")]);
    curl.args(["--write-out", "%{stderr}%{time_pretransfer} %{time_starttransfer}"]);
    let mut child = curl.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let (mut times, mut text) = (Vec::new(), String::new());
    let mut stream = BufReader::new(child.stdout.take().context("curl has no output")?);
    while stream.read_line(&mut text)? > 0 {
        if text.ends_with("\n\n") {
            times.push(Instant::now());
            on_token();
        }
    }
    let output = child.wait_with_output()?;
    let report = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "curl failed after {} of {count} tokens: {report}", times.len());
    let expected: String = answer(count).iter().map(|token| format!("{}\n\n", token.event)).collect();
    ensure!(text == expected, "the answer of {count} tokens arrived with other bytes, in {}", times.len());

    let (sent, first) = report.split_once(' ').context("curl gave no times")?;
    let first = Duration::try_from_secs_f64(first.parse::<f64>()? - sent.parse::<f64>()?)?;
    Ok(times.iter().map(|&time| first + (time - times[0])).collect())
}
