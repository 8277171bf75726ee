//! What an observer of the network sees.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::process::wait_for;

/// The default size of a cell, as the protocol's description gives it.
pub const CELL_SIZE: usize = 1232;
/// The size of a note, as the protocol's description gives it.
pub const NOTE_SIZE: usize = 200;

/// Which way a packet goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the client to the server.
    Up,
    /// From the server to the client.
    Down,
}

/// One recorded datagram or TCP segment.
#[derive(Clone, Debug)]
pub struct Packet {
    /// The time on the observer's own clock.
    pub at: Duration,
    /// Which way it went.
    pub direction: Direction,
    /// The address of the client that sent it, or that it went to.
    pub client: SocketAddr,
    /// Its bytes, without the UDP or TCP header.
    pub payload: Vec<u8>,
}

impl Packet {
    /// Whether it has the size of a note.
    pub fn is_note(&self) -> bool {
        self.payload.len() == NOTE_SIZE
    }
}

/// Something that records the packets between a server and its clients.
pub trait Observer {
    /// Every packet so far, in order.
    fn packets(&self) -> Result<Vec<Packet>>;

    /// The packets from the start of `action` until, after its end, nothing but notes has passed for `quiet`.
    fn during(&self, quiet: Duration, action: impl FnOnce() -> Result<()>) -> Result<Vec<Packet>> {
        let before = self.packets()?.len();
        action()?;
        let (mut count, mut since) = (0, Instant::now());
        wait_for("the wire to go quiet", || {
            let now = Instant::now();
            let packets = self.packets()?.split_off(before);
            let latest = packets.iter().filter(|packet| !packet.is_note()).count();
            if latest != count {
                (count, since) = (latest, now);
            }
            Ok((now.saturating_duration_since(since) >= quiet).then_some(packets))
        })
    }
}
