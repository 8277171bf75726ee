//! Relays on loopback that record what passes. Unlike a capture, they need no root.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use socket2::SockRef;

use crate::tcp::{ANY_PORT, Server};
use crate::wire::{Direction, Observer, Packet};

/// How soon a relay's thread notices that the relay is gone.
const TICK: Duration = Duration::from_millis(100);

struct Recording {
    start: Instant,
    packets: Mutex<Vec<Packet>>,
}

impl Recording {
    fn new() -> Arc<Self> {
        Arc::new(Self { start: Instant::now(), packets: Mutex::default() })
    }

    fn packets(&self) -> MutexGuard<'_, Vec<Packet>> {
        self.packets.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn add(&self, direction: Direction, client: SocketAddr, payload: &[u8]) {
        self.packets().push(Packet {
            at: self.start.elapsed(),
            direction,
            client,
            payload: payload.to_vec(),
        });
    }
}

/// Relays datagrams between a server and its latest client.
pub struct UdpRelay {
    /// Where clients reach the relay.
    pub address: SocketAddr,
    recording: Arc<Recording>,
}

impl UdpRelay {
    /// After recording them, drops the share `loss` of the datagrams each way, in a fixed random pattern.
    pub fn start(server: SocketAddr, loss: f64) -> Result<Self> {
        let socket = UdpSocket::bind(ANY_PORT)?;
        socket.set_read_timeout(Some(TICK))?;
        SockRef::from(&socket).set_recv_buffer_size(4 << 20)?;
        let relay = Self { address: socket.local_addr()?, recording: Recording::new() };
        let recording = Arc::downgrade(&relay.recording);
        thread::spawn(move || -> io::Result<()> {
            let (mut buffer, mut client) = (vec![0; 1 << 16], None);
            let mut random = fastrand::Rng::with_seed(1);
            while let Some(recording) = recording.upgrade() {
                let (length, from) = match socket.recv_from(&mut buffer) {
                    Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                        continue;
                    }
                    other => other?,
                };
                let (direction, client, to) = match client {
                    _ if from != server => (Direction::Up, *client.insert(from), server),
                    Some(client) => (Direction::Down, client, client),
                    None => continue,
                };
                recording.add(direction, client, &buffer[..length]);
                if random.f64() >= loss {
                    socket.send_to(&buffer[..length], to)?;
                }
            }
            Ok(())
        });
        Ok(relay)
    }
}

impl Observer for UdpRelay {
    fn packets(&self) -> Result<Vec<Packet>> {
        Ok(self.recording.packets().clone())
    }
}

/// Relays TCP connections, and records their bytes cut into the segments that Ethernet would carry.
pub struct TcpRelay {
    /// Where clients reach the relay.
    pub address: SocketAddr,
    recording: Arc<Recording>,
    _server: Server,
}

impl TcpRelay {
    /// Listens on a free loopback port.
    pub fn start(server: SocketAddr) -> Result<Self> {
        let recording = Recording::new();
        let shared = Arc::clone(&recording);
        let record = move |direction, client, segment: &[u8]| shared.add(direction, client, segment);
        let front = Server::relay(TcpListener::bind(ANY_PORT)?, server, record)?;
        Ok(Self { address: front.address, recording, _server: front })
    }
}

impl Observer for TcpRelay {
    fn packets(&self) -> Result<Vec<Packet>> {
        Ok(self.recording.packets().clone())
    }
}
