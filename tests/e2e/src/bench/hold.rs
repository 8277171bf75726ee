//! Whether a client can tell a secret from its own requests' times, with and without `--hold`.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use pacer_rig::pacer::{NO_REALTIME, Pacer};
use pacer_rig::scratch::Scratch;
use pacer_rig::stats::median;
use pacer_rig::tcp::{self, ANY_PORT, Server};

/// A steady class hides nothing from the client: bytes leave in the next slot.
const CLASS: &str = "[class.default]\nsteady = true\nspacing = \"500us\"\nup_spacing = \"500us\"\n";
const REQUEST: &[u8] = b"GET / HTTP/1.1\r\n\r\n";
const HEAD: &[u8] = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n";
const BODY: &[u8] = b"ok";
/// The back end's delay for each value of the secret: half before the head, and half before the body.
const WORK: [Duration; 2] = [Duration::from_millis(2), Duration::from_millis(12)];
const RUN_TIME: Duration = Duration::from_secs(14);

/// One request: the secret, and the milliseconds to the first and to the last byte.
type Sample = (bool, [f64; 2]);

/// Measures, and prints the figures.
pub fn run(pacer: &Pacer) -> Result<()> {
    println!("A client guesses whether its back end took {:?} or {:?}; chance is 50%", WORK[0], WORK[1]);
    println!(
        "  {:<20}{:>8}{:>15}{:>14}{:>17}{:>10}{:>16}{:>6}",
        "",
        "guesses",
        "by first byte",
        "by last byte",
        "median ms, each",
        "added ms",
        "mispredictions",
        "bits"
    );
    let mut unheld = None;
    for options in ["", "--hold 25ms", "--hold 25ms --http"] {
        let (samples, [count, bits]) = Scratch::with(|scratch| measure(pacer, scratch, options))?;
        ensure!(samples.len() >= 40, "only {} requests finished; try on a quieter machine", samples.len());
        let (training, trial) = samples.split_at(samples.len() / 2);
        let [first, last] = [0, 1].map(|byte| accuracy(training, trial, byte));
        let [fast, slow] = medians(&samples, 1);
        let added = (fast + slow) / 2.0 - *unheld.get_or_insert((fast + slow) / 2.0);
        println!(
            "  {:<20}{:>8}{:>14.0}%{:>13.0}%{fast:>10.1}{slow:>7.1}{added:>10.1}{count:>16}{bits:>6}",
            if options.is_empty() { "not held" } else { options },
            trial.len(),
            100.0 * first,
            100.0 * last
        );
        // Four standard deviations of a fair coin.
        let is_guessed = first.max(last) > 0.5 + 2.0 / (trial.len() as f64).sqrt();
        ensure!(
            is_guessed || !options.is_empty(),
            "the guesser is blind: it misses a secret that is not held"
        );
        ensure!(!is_guessed || options.is_empty(), "the client tells the secret through {options}");
    }
    Ok(())
}

/// Times requests, and then reads the count and the bits of mispredictions.
fn measure(pacer: &Pacer, scratch: &Scratch, options: &str) -> Result<(Vec<Sample>, [u64; 2])> {
    let secret = Arc::new(AtomicBool::new(false));
    let known = Arc::clone(&secret);
    let backend = Server::start(TcpListener::bind(ANY_PORT)?, move |mut stream| {
        loop {
            stream.read_exact(&mut [0; REQUEST.len()])?;
            for part in [HEAD, BODY] {
                thread::sleep(WORK[usize::from(known.load(Ordering::SeqCst))] / 2);
                stream.write_all(part)?;
            }
        }
    })?;
    let shaper = format!("[shaper]\n{NO_REALTIME}");
    let (key, classes) = (pacer.keygen(scratch)?, scratch.write("classes.toml", format!("{CLASS}{shaper}"))?);
    let mut serve = pacer.serve(ANY_PORT, backend.address, &key, &classes);
    let server = pacer.start(scratch, "serve", serve.args(options.split_whitespace()))?;
    let mut connect = pacer.connect(server.address, &key);
    let client = pacer.dial(scratch, connect.arg("--config").arg(scratch.write("client.toml", shaper)?))?;

    let mut stream = tcp::prepare(TcpStream::connect(client.address)?)?;
    let (mut random, mut samples, begun) = (fastrand::Rng::with_seed(1), Vec::new(), Instant::now());
    while begun.elapsed() < RUN_TIME {
        secret.store(random.bool(), Ordering::SeqCst);
        thread::sleep(Duration::from_micros(random.u64(500..1500)));
        let start = Instant::now();
        stream.write_all(REQUEST)?;
        stream.read_exact(&mut [0])?;
        let first = start.elapsed();
        stream.read_exact(&mut [0; HEAD.len() + BODY.len() - 1])?;
        samples
            .push((secret.load(Ordering::SeqCst), [first, start.elapsed()].map(|t| t.as_secs_f64() * 1e3)));
    }
    Ok((samples, [server.count("/ledger/misprediction/count")?, server.count("/ledger/misprediction/bits")?]))
}

fn medians(samples: &[Sample], byte: usize) -> [f64; 2] {
    [false, true].map(|secret| median(samples.iter().filter(|s| s.0 == secret).map(|s| s.1[byte])))
}

/// How often the nearer of the training medians names the secret.
fn accuracy(training: &[Sample], trial: &[Sample], byte: usize) -> f64 {
    let [fast, slow] = medians(training, byte);
    let is_right =
        |(secret, times): &&Sample| ((times[byte] - slow).abs() < (times[byte] - fast).abs()) == *secret;
    trial.iter().filter(is_right).count() as f64 / trial.len() as f64
}
