//! A back end that answers at once, and clients that keep it busy and check every byte.
//!
//! A request is a seed and a size, of 8 bytes each. The response is that many bytes of a fixed random text, from a place
//! that the seed gives.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::LazyLock;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use pacer_rig::process::TIMEOUT;
use pacer_rig::tcp::ANY_PORT;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::timeout;

const TEXT_SIZE: usize = 1 << 20;
static TEXT: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut text = vec![0; 2 * TEXT_SIZE];
    fastrand::Rng::with_seed(1).fill(&mut text);
    text
});

pub(crate) fn request(seed: u64, size: usize) -> Vec<u8> {
    [seed.to_be_bytes(), (size as u64).to_be_bytes()].concat()
}

/// The response, or its first mebibyte, which a longer one repeats.
pub(crate) fn response(seed: u64, size: usize) -> &'static [u8] {
    &TEXT[fastrand::Rng::with_seed(seed).usize(..TEXT_SIZE)..][..size.min(TEXT_SIZE)]
}

fn runtime() -> io::Result<Runtime> {
    Builder::new_current_thread().enable_all().build()
}

/// One thread that serves any number of connections. Dropping it closes them all.
pub(super) struct Backend {
    pub(super) address: SocketAddr,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Backend {
    pub(super) fn start() -> Result<Self> {
        let (runtime, (stop, stopped)) = (runtime()?, oneshot::channel());
        let socket = TcpSocket::new_v4()?;
        socket.set_nodelay(true)?;
        // Otherwise hundreds of downloads would keep this thread busy filling the kernel's buffers.
        socket.set_send_buffer_size(128 << 10)?;
        socket.bind(ANY_PORT)?;
        let listener: TcpListener = runtime.block_on(async { socket.listen(4096)?.into_std() })?;
        let address = listener.local_addr()?;
        LazyLock::force(&TEXT);
        runtime.spawn(async {
            let listener = tokio::net::TcpListener::from_std(listener)?;
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(answer(stream));
            }
            io::Result::Ok(())
        });
        Ok(Self { address, running: Some((stop, thread::spawn(move || drop(runtime.block_on(stopped))))) })
    }
}

impl Drop for Backend {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            thread.join().expect("the back end does not panic");
        }
    }
}

async fn answer(mut stream: TcpStream) -> io::Result<()> {
    loop {
        let (seed, mut left) = (stream.read_u64().await?, stream.read_u64().await?);
        while left > 0 {
            let bytes = response(seed, left.try_into().unwrap_or(usize::MAX));
            stream.write_all(bytes).await?;
            left -= bytes.len() as u64;
        }
    }
}

/// Connections that each ask again as soon as they have an answer.
#[derive(Clone, Copy)]
pub(super) struct Load {
    pub(super) connections: usize,
    pub(super) size: usize,
    /// Answers count toward the rate only after this.
    pub(super) warm_up: Duration,
    /// No request begins after this. All that have begun are waited for.
    pub(super) until: Duration,
}

/// What a [`Load`] met with.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Tally {
    pub(super) answered: usize,
    pub(super) failed: usize,
    pub(super) per_second: f64,
    pub(super) median: Duration,
}

/// When a request ended, and how long its answer took unless it failed.
type Outcome = (Duration, Option<Duration>);

impl Load {
    /// Fails on a wrong byte, and on a request that neither ends nor fails.
    pub(super) fn run(self, address: SocketAddr) -> Result<Tally> {
        let start = Instant::now();
        let outcomes = runtime()?.block_on(async {
            let connections =
                (0..self.connections as u64).map(|number| self.connection(address, number << 32, start));
            connections.collect::<JoinSet<_>>().join_all().await.into_iter().collect::<Result<Vec<_>>>()
        })?;
        let outcomes = outcomes.concat();
        let mut times: Vec<_> = outcomes.iter().filter_map(|&(_, took)| took).collect();
        times.sort_unstable();
        let counted =
            outcomes.iter().filter(|(end, took)| took.is_some() && (self.warm_up..self.until).contains(end));
        Ok(Tally {
            answered: times.len(),
            failed: outcomes.len() - times.len(),
            per_second: counted.count() as f64 / (self.until - self.warm_up).as_secs_f64(),
            median: times.get(times.len() / 2).copied().unwrap_or_default(),
        })
    }

    async fn connection(self, address: SocketAddr, mut seed: u64, start: Instant) -> Result<Vec<Outcome>> {
        let (mut outcomes, mut kept, mut buffer) = (Vec::new(), None, vec![0; self.size.min(1 << 16)]);
        while start.elapsed() < self.until {
            let mut stream =
                if let Some(stream) = kept.take() { stream } else { TcpStream::connect(address).await? };
            let began = Instant::now();
            let fetch = timeout(TIMEOUT, fetch(&mut stream, seed, self.size, &mut buffer));
            let is_whole = fetch.await.map_err(|_| anyhow!("a request hung for {TIMEOUT:?}"))??;
            outcomes.push((start.elapsed(), is_whole.then(|| began.elapsed())));
            (kept, seed) = (is_whole.then_some(stream), seed + 1);
        }
        Ok(outcomes)
    }
}

/// Returns false if the connection is reset.
async fn fetch(stream: &mut TcpStream, seed: u64, size: usize, buffer: &mut [u8]) -> Result<bool> {
    if stream.write_all(&request(seed, size)).await.is_err() {
        return Ok(false);
    }
    let mut expected = response(seed, size);
    while !expected.is_empty() {
        let Ok(len) = stream.read(buffer).await else { return Ok(false) };
        ensure!(len > 0, "a response was cut short without an error");
        expected = expected.strip_prefix(&buffer[..len]).ok_or(anyhow!("a response has a wrong byte"))?;
    }
    Ok(true)
}
