//! The server answers no unauthenticated packet, and an idle tunnel sends next to nothing.

use std::net::{SocketAddr, UdpSocket};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use pacer_rig::capture::Capture;
use pacer_rig::http::{self, Page};
use pacer_rig::netns::Link;
use pacer_rig::pacer::Endpoint;
use pacer_rig::process::{wait_for, wait_until};
use pacer_rig::rig::Rig;
use pacer_rig::tcp::Server;
use pacer_rig::wire::{CELL_SIZE, Direction, NOTE_SIZE, Observer, Packet};

const PAGE: Page = Page::new("/", 5_000, 0);
const CLASS: &str = "[class.default]\ndelay = \"400ms\"\nspacing = \"2ms\"\ncells = 10\ngreeting_delay = \"2s\"\nrequest_delay = \"50ms\"\n";
/// Ethernet, IPv4 and UDP.
const HEADERS: usize = 14 + 20 + 8;

pub(super) fn garbage(rig: &mut Rig) -> Result<()> {
    let tunnel = IdleTunnel::start(rig)?;
    let mut random = fastrand::Rng::with_seed(1);
    let sizes = (0..64).chain([NOTE_SIZE, CELL_SIZE].repeat(64)).chain([CELL_SIZE - 1, CELL_SIZE + 1, 1472]);
    let mut datagrams: Vec<Vec<u8>> = sizes.map(|size| (0..size).map(|_| random.u8(..)).collect()).collect();
    // Real packets with one bit changed get further into the server than noise does.
    for packet in tunnel.sent_by_client()? {
        for index in (0..24).chain([packet.payload.len() - 1]) {
            let mut damaged = packet.payload.clone();
            damaged[index] ^= 1 << random.u8(..8);
            datagrams.push(damaged);
        }
    }
    let replies = tunnel.replies(rig, &unrelated_socket(rig)?, &datagrams)?;
    ensure!(replies.is_empty(), "{} datagrams of garbage drew {} replies", datagrams.len(), replies.len());
    tunnel.finish(rig)
}

pub(super) fn wrong_key(rig: &mut Rig) -> Result<()> {
    let tunnel = IdleTunnel::start(rig)?;
    let start = tunnel.capture.packets()?.len();
    rig.key = rig.pacer.keygen(rig.scratch)?;
    let mut intruder = rig.start_client("default")?;
    wait_until("three handshakes with the wrong key", || {
        Ok(tunnel.capture.packets()?.iter().filter(|packet| packet.client != tunnel.address).count() >= 3)
    })?;
    intruder.process.wait_for_line("firewall").context("the client should list the likely causes")?;
    let replies = tunnel.replies_since(start)?;
    ensure!(replies.is_empty(), "the wrong key drew {} replies", replies.len());
    tunnel.finish(rig)
}

pub(super) fn replayed_cells(rig: &mut Rig) -> Result<()> {
    let mut tunnel = IdleTunnel::start(rig)?;
    // Everything after the handshake's reply.
    let packets = tunnel.capture.packets()?;
    let recorded: Vec<_> =
        (packets.into_iter().skip_while(|packet| packet.direction == Direction::Up).skip(1))
            .map(|packet| packet.payload)
            .collect();
    ensure!(recorded.iter().any(|payload| payload.len() == CELL_SIZE), "no cell was recorded");
    let replies = tunnel.replies(rig, &unrelated_socket(rig)?, &recorded)?;
    ensure!(replies.is_empty(), "a replay from another address drew {} replies", replies.len());
    PAGE.fetch(rig.open(&tunnel.client)?).context("the real client, after the replay")?;

    // The server still believes in the tunnel when the client has just been killed.
    tunnel.settle()?;
    tunnel.client.process.kill()?;
    let impostor =
        wait_for("the client's port", || Ok(rig.link.client.open(|| UdpSocket::bind(tunnel.address)).ok()))?;
    let replies = tunnel.replies(rig, &impostor, &recorded)?;
    ensure!(replies.is_empty(), "a replay from the client's own address drew {} cells", replies.len());
    tunnel.capture.finish().map(drop)
}

pub(super) fn replayed_handshake(rig: &mut Rig) -> Result<()> {
    let tunnel = IdleTunnel::start(rig)?;
    let recorded: Vec<_> = tunnel.sent_by_client()?.into_iter().map(|packet| packet.payload).collect();
    let sent =
        tunnel.capture.packets()?.iter().take_while(|packet| packet.direction == Direction::Up).count();
    let replies = tunnel.replies(rig, &unrelated_socket(rig)?, &recorded)?;
    ensure!(replies.len() <= sent, "{sent} first messages drew {} replies", replies.len());
    ensure!(replies.iter().all(|reply| reply.payload.len() <= recorded[0].len()), "a reply was the larger");
    tunnel.finish(rig)
}

pub(super) fn idle(rig: &mut Rig) -> Result<()> {
    let tunnel = IdleTunnel::start(rig)?;
    let start = tunnel.capture.packets()?.len();
    tunnel.heartbeats(8)?;
    let packets = tunnel.capture.packets()?.split_off(start);
    ensure!(packets.iter().all(Packet::is_note), "an idle tunnel sent something other than notes");
    let bytes: usize = packets[1..].iter().map(|packet| HEADERS + packet.payload.len()).sum();
    let rate = bytes as f64 / (packets[packets.len() - 1].at - packets[0].at).as_secs_f64();
    println!("   {rate:.0} bytes a second, both ways, with headers");
    ensure!(rate < 1_000.0, "that is too much");
    tunnel.finish(rig)
}

fn unrelated_socket(rig: &Rig) -> Result<UdpSocket> {
    rig.link.client.open(|| UdpSocket::bind((Link::CLIENT_V4, 0)))
}

/// A server with one real client, which has fetched a page and is now idle, all of it recorded.
struct IdleTunnel {
    client: Endpoint,
    /// The real client's UDP address.
    address: SocketAddr,
    server: Endpoint,
    capture: Capture,
    _site: Server,
}

impl IdleTunnel {
    fn start(rig: &Rig) -> Result<Self> {
        let (capture, site) = (rig.capture()?, http::serve(rig.origin()?, &[PAGE])?);
        let server = rig.serve(site.address, CLASS)?;
        let client = rig.connect("default")?;
        PAGE.fetch(rig.open(&client)?)?;
        let address = capture.packets()?.first().context("nothing was recorded")?.client;
        let tunnel = Self { client, address, server, capture, _site: site };
        tunnel.settle()?;
        Ok(tunnel)
    }

    fn sent_by_client(&self) -> Result<Vec<Packet>> {
        Ok(self.capture.packets()?.into_iter().filter(|packet| packet.direction == Direction::Up).collect())
    }

    /// Waits until the server has sent the real client `count` more notes. On an idle tunnel that is a clock
    /// which runs only while the server does.
    fn heartbeats(&self, count: usize) -> Result<()> {
        let start = self.capture.packets()?.len();
        wait_until("heartbeats", || {
            Ok(self.capture.packets()?[start..].iter().filter(|packet| self.is_heartbeat(packet)).count()
                >= count)
        })
    }

    fn is_heartbeat(&self, packet: &Packet) -> bool {
        packet.direction == Direction::Down && packet.client == self.address && packet.is_note()
    }

    /// Waits for the last exchange to be over.
    fn settle(&self) -> Result<()> {
        self.capture.during(Duration::from_secs(1), || Ok(())).map(drop)
    }

    /// Sends `datagrams` to the server, sees them arrive, and returns what they drew.
    fn replies(&self, rig: &Rig, from: &UdpSocket, datagrams: &[Vec<u8>]) -> Result<Vec<Packet>> {
        let (start, sender) = (self.capture.packets()?.len(), from.local_addr()?);
        let mut sent = 0;
        // In small bursts, so that the server's socket has room for all of them.
        for burst in datagrams.chunks(32) {
            burst.iter().try_for_each(|datagram| from.send_to(datagram, rig.address).map(drop))?;
            sent += burst.len();
            wait_until("the datagrams to cross the link", || {
                let packets = self.capture.packets()?.split_off(start);
                Ok(packets.iter().filter(|p| p.direction == Direction::Up && p.client == sender).count()
                    >= sent)
            })?;
        }
        self.replies_since(start)
    }

    /// All but heartbeats that the server sends to anyone, from that packet until two heartbeats from now.
    fn replies_since(&self, start: usize) -> Result<Vec<Packet>> {
        self.heartbeats(2)?;
        let packets = self.capture.packets()?.into_iter().skip(start);
        Ok(packets
            .filter(|packet| packet.direction == Direction::Down && !self.is_heartbeat(packet))
            .collect())
    }

    /// The server must have started just the one tunnel, and still serve it.
    fn finish(self, rig: &Rig) -> Result<()> {
        PAGE.fetch(rig.open(&self.client)?).context("the real client, afterwards")?;
        let tunnels = self.server.wait_for_count("/traffic/tunnels", 1)?;
        ensure!(tunnels == 1, "the server started {tunnels} tunnels");
        self.capture.finish().map(drop)
    }
}
