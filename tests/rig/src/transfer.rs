//! A transfer in both directions at once, in which every byte is checked.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::{self, JoinHandle};

use anyhow::{Result, ensure};

use crate::process::{wait_for, wait_until};
use crate::tcp;

const BLOCK: u64 = 1 << 16;

/// How one direction ended, as its receiver saw it.
#[derive(Debug, PartialEq, Eq)]
pub enum Outcome {
    /// Every byte, then a clean end of stream.
    Intact,
    /// The right bytes as far as they went, then an error.
    Error(ErrorKind),
    /// A clean end of stream that came too soon: a silent loss.
    Short {
        /// How many bytes arrived.
        received: u64,
    },
    /// Wrong or surplus bytes.
    Corrupt {
        /// Where their block starts.
        offset: u64,
    },
    /// Neither a byte nor an error for a long time.
    Stalled {
        /// How many bytes arrived.
        received: u64,
    },
}

/// The threads that send and check both directions.
pub struct Transfer {
    length: u64,
    up: Stream,
    down: Stream,
}

impl Transfer {
    /// Starts to send `length` bytes each way between `client` and the next connection to `origin`.
    pub fn start(client: TcpStream, origin: &TcpListener, length: u64) -> Result<Self> {
        origin.set_nonblocking(true)?;
        let (server, _) = wait_for("the connection to cross the tunnel", || Ok(origin.accept().ok()))?;
        let (client, server) = (Arc::new(tcp::prepare(client)?), Arc::new(tcp::prepare(server)?));
        let up = Stream::start(Arc::clone(&client), Arc::clone(&server), 1, length);
        Ok(Self { length, up, down: Stream::start(server, client, 2, length) })
    }

    /// Waits until that many bytes have arrived each way. Fails unless more are still to come each way, so
    /// what the caller does next happens in mid-transfer.
    pub fn reach(&self, bytes: u64) -> Result<()> {
        for stream in [&self.up, &self.down] {
            let received = || stream.received.load(Ordering::Relaxed);
            wait_until("the transfer", || Ok(received() >= bytes || stream.receiver.is_finished()))?;
            ensure!(received() >= bytes, "the transfer broke off after {} bytes", received());
        }
        let over = [&self.up, &self.down].iter().any(|s| s.received.load(Ordering::Relaxed) == self.length);
        ensure!(!over, "the transfer was over too soon");
        Ok(())
    }

    /// Waits for both directions, and returns how they ended: up, then down.
    pub fn outcomes(self) -> (Outcome, Outcome) {
        let Self { up, down, .. } = self;
        (outcome(up.receiver, down.sender), outcome(down.receiver, up.sender))
    }

    /// Waits for both directions, and fails unless they are intact.
    pub fn finish(self) -> Result<()> {
        let (up, down) = self.outcomes();
        ensure!(
            up == Outcome::Intact && down == Outcome::Intact,
            "the transfer failed: up {up:?}, down {down:?}"
        );
        Ok(())
    }
}

struct Stream {
    received: Arc<AtomicU64>,
    sender: JoinHandle<io::Result<()>>,
    receiver: JoinHandle<Outcome>,
}

impl Stream {
    fn start(from: Arc<TcpStream>, to: Arc<TcpStream>, seed: u64, length: u64) -> Self {
        let received = Arc::new(AtomicU64::new(0));
        let progress = Arc::clone(&received);
        let sender = thread::spawn(move || {
            blocks(seed, length).try_for_each(|block| (&*from).write_all(&block))?;
            from.shutdown(Shutdown::Write)
        });
        Self { received, sender, receiver: thread::spawn(move || receive(&*to, seed, length, &progress)) }
    }
}

/// How a direction ended, given the reader and the writer of its receiving socket. Linux reports a reset once, to
/// whichever call comes first, so a reader sees a plain end of stream when the writer has taken the error.
fn outcome(reader: JoinHandle<Outcome>, writer: JoinHandle<io::Result<()>>) -> Outcome {
    let outcome = reader.join().expect("the reader does not panic");
    let reset =
        || writer.join().is_ok_and(|sent| sent.is_err_and(|e| e.kind() == ErrorKind::ConnectionReset));
    if matches!(outcome, Outcome::Short { .. }) && reset() {
        Outcome::Error(ErrorKind::ConnectionReset)
    } else {
        outcome
    }
}

fn blocks(seed: u64, length: u64) -> impl Iterator<Item = Vec<u8>> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..length.div_ceil(BLOCK)).map(move |index| {
        let mut block =
            vec![0; usize::try_from(BLOCK.min(length - index * BLOCK)).expect("a block is small")];
        random.fill(&mut block);
        block
    })
}

fn receive(mut from: impl Read, seed: u64, length: u64, progress: &AtomicU64) -> Outcome {
    let mut block = Vec::new();
    // The empty block at the end stands for the end of the stream.
    for expected in blocks(seed, length).chain([Vec::new()]) {
        block.clear();
        let result = from.by_ref().take(expected.len().max(1) as u64).read_to_end(&mut block);
        let offset = progress.fetch_add(block.len() as u64, Ordering::Relaxed);
        let received = offset + block.len() as u64;
        match result.as_ref().map_err(io::Error::kind) {
            _ if !expected.starts_with(&block) => return Outcome::Corrupt { offset },
            Err(ErrorKind::WouldBlock | ErrorKind::TimedOut) => return Outcome::Stalled { received },
            Err(kind) => return Outcome::Error(kind),
            Ok(_) if block.len() < expected.len() => return Outcome::Short { received },
            Ok(_) => {}
        }
    }
    Outcome::Intact
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_damage_is_found() {
        let length = BLOCK + 100;
        let sent: Vec<u8> = blocks(7, length).flatten().collect();
        let outcome = |bytes: &[u8]| receive(bytes, 7, length, &AtomicU64::new(0));
        let mut flipped = sent.clone();
        *flipped.last_mut().unwrap() ^= 1;
        assert_eq!(outcome(&sent), Outcome::Intact);
        assert_eq!(outcome(&sent[..500]), Outcome::Short { received: 500 });
        assert_eq!(outcome(&flipped), Outcome::Corrupt { offset: BLOCK });
        assert_eq!(outcome(&[&sent[..], &[0]].concat()), Outcome::Corrupt { offset: length });
    }
}
