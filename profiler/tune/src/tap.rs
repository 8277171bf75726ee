//! The observer: a UDP relay between a client and its server, which notes the size and time of each packet.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use pacer_audit::Sighting;
use pacer_engine::NOTE_SIZE;
use rustix::net::sockopt::set_socket_recv_buffer_size;

/// How soon the relay ends once its tap is dropped.
const STOP_WITHIN: Duration = Duration::from_millis(200);
/// It holds what comes while the relay waits for a processor. The kernel may grant less.
const BUFFER_BYTES: usize = 4 << 20;
const QUIET_TIMEOUT: Duration = Duration::from_secs(600);

/// Relays until it is dropped.
pub(crate) struct Tap {
    /// Where the client is to dial.
    pub(crate) address: SocketAddr,
    seen: Arc<Mutex<Seen>>,
}

struct Seen {
    start: Instant,
    packets: Vec<Sighting>,
    last_cell: Instant,
    error: Option<io::Error>,
}

impl Tap {
    pub(crate) fn start(server: SocketAddr) -> Result<Self> {
        let socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?;
        socket.set_read_timeout(Some(STOP_WITHIN))?;
        set_socket_recv_buffer_size(&socket, BUFFER_BYTES)?;
        let start = Instant::now();
        let seen = Arc::new(Mutex::new(Seen { start, packets: Vec::new(), last_cell: start, error: None }));
        let (address, weak) = (socket.local_addr()?, Arc::downgrade(&seen));
        thread::Builder::new().name("tap".into()).spawn(move || {
            if let (Err(error), Some(seen)) = (relay(&socket, server, &weak), weak.upgrade()) {
                lock(&seen).error = Some(error);
            }
        })?;
        Ok(Self { address, seen })
    }

    /// What has passed since the last call.
    pub(crate) fn take(&self) -> Vec<Sighting> {
        std::mem::take(&mut lock(&self.seen).packets)
    }

    /// Waits until no cell has passed for `gap`.
    pub(crate) fn wait_for_quiet(&self, gap: Duration) -> Result<()> {
        let start = Instant::now();
        while start.elapsed() < QUIET_TIMEOUT {
            let mut seen = lock(&self.seen);
            if let Some(error) = seen.error.take() {
                bail!("cannot relay the private tunnel's packets: {error}");
            }
            let Some(left) = gap.checked_sub(seen.last_cell.max(start).elapsed()) else { return Ok(()) };
            drop(seen);
            thread::sleep(left);
        }
        bail!("the private tunnel still sends after {QUIET_TIMEOUT:?}; shorten the `lease` or the `linger`")
    }
}

fn relay(socket: &UdpSocket, server: SocketAddr, seen: &Weak<Mutex<Seen>>) -> io::Result<()> {
    let (mut buffer, mut client) = (vec![0; 1 << 16], None);
    loop {
        let received = socket.recv_from(&mut buffer);
        let (now, Some(seen)) = (Instant::now(), seen.upgrade()) else { return Ok(()) };
        let (size, from) = match received {
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => continue,
            received => received?,
        };
        let is_down = from == server;
        let to = if is_down { client } else { (*client.get_or_insert(from) == from).then_some(server) };
        let Some(to) = to else { continue };
        socket.send_to(&buffer[..size], to)?;
        let mut seen = lock(&seen);
        let (at, is_note) = (now - seen.start, size == NOTE_SIZE);
        if !is_note {
            seen.last_cell = now;
        }
        seen.packets.push(Sighting { at, size: size.try_into().unwrap_or(u32::MAX), is_down, is_note });
    }
}

fn lock(seen: &Mutex<Seen>) -> MutexGuard<'_, Seen> {
    seen.lock().unwrap_or_else(PoisonError::into_inner)
}
