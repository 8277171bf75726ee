//! Recording a server's UDP traffic with tcpdump.

use std::cell::RefCell;
use std::fs::File;
use std::io::Read;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use etherparse::{NetSlice, SlicedPacket, TransportSlice};

use super::netns::Namespace;
use super::process::Process;
use super::scratch::Scratch;
use super::tools::TCPDUMP;
use super::wire::{Direction, Observer, Packet};

pub(super) const FILE_HEADER: usize = 24;
pub(super) const RECORD_HEADER: usize = 16;
/// Marks a pcap file in this machine's byte order, with times in nanoseconds.
const MAGIC: u32 = 0xa1b2_3c4d;

pub(crate) struct Capture {
    tcpdump: Process,
    file: RefCell<(File, Parser)>,
}

impl Capture {
    /// Records all UDP on `device`. Packets from the address `server` count as going down.
    pub(crate) fn start(scratch: &Scratch, host: &Namespace, device: &str, server: IpAddr) -> Result<Self> {
        let path = scratch.write("wire.pcap", [])?;
        let mut command = host.enter(&TCPDUMP.command());
        command.args(["-i", device, "-Z", "root", "-s", "1600", "-B", "65536", "-U", "--immediate-mode"]);
        command.args(["--time-stamp-precision=nano", "-w"]).arg(&path).arg("udp");
        let mut tcpdump = Process::spawn(scratch, "tcpdump", &mut command)?;
        tcpdump.wait_for_line("listening on")?;
        Ok(Self { tcpdump, file: RefCell::new((File::open(path)?, Parser::new(server))) })
    }

    /// Stops recording. Fails if tcpdump missed any packet.
    pub(crate) fn finish(mut self) -> Result<Vec<Packet>> {
        self.tcpdump.stop()?;
        ensure!(self.tcpdump.log()?.contains("\n0 packets dropped by kernel"), "tcpdump missed packets");
        self.packets()
    }
}

impl Observer for Capture {
    fn packets(&self) -> Result<Vec<Packet>> {
        let (file, parser) = &mut *self.file.borrow_mut();
        file.read_to_end(&mut parser.pending)?;
        parser.advance()?;
        Ok(parser.packets.clone())
    }
}

/// Reads a pcap file of Ethernet frames while it grows.
struct Parser {
    server: IpAddr,
    pending: Vec<u8>,
    past_header: bool,
    packets: Vec<Packet>,
}

impl Parser {
    fn new(server: IpAddr) -> Self {
        Self { server, pending: Vec::new(), past_header: false, packets: Vec::new() }
    }

    /// Turns the whole records in `pending` into packets.
    fn advance(&mut self) -> Result<()> {
        let mut rest = &self.pending[..];
        if !self.past_header {
            let Some((header, records)) = rest.split_at_checked(FILE_HEADER) else { return Ok(()) };
            ensure!(header.starts_with(&MAGIC.to_ne_bytes()), "not a pcap file with nanosecond times");
            (self.past_header, rest) = (true, records);
        }
        while let Some((header, tail)) = rest.split_at_checked(RECORD_HEADER) {
            let [seconds, nanos, kept, length] =
                [0, 1, 2, 3].map(|i| u32::from_ne_bytes(header.as_chunks().0[i]));
            ensure!(kept == length, "a frame of {length} bytes is a batch: turn the link's offloads off");
            let Some((frame, tail)) = tail.split_at_checked(kept as usize) else { break };
            self.packets.push(self.decode(Duration::new(seconds.into(), nanos), frame)?);
            rest = tail;
        }
        self.pending = rest.to_vec();
        Ok(())
    }

    fn decode(&self, at: Duration, frame: &[u8]) -> Result<Packet> {
        let frame = SlicedPacket::from_ethernet(frame).context("a malformed frame")?;
        let (from, to): (IpAddr, IpAddr) = match &frame.net {
            Some(NetSlice::Ipv4(ip)) => (ip.header().source().into(), ip.header().destination().into()),
            Some(NetSlice::Ipv6(ip)) => (ip.header().source().into(), ip.header().destination().into()),
            _ => bail!("a frame that is not IP"),
        };
        let Some(TransportSlice::Udp(udp)) = frame.transport else { bail!("a fragment from {from}") };
        let (direction, client) = if from == self.server {
            (Direction::Down, SocketAddr::new(to, udp.destination_port()))
        } else {
            (Direction::Up, SocketAddr::new(from, udp.source_port()))
        };
        Ok(Packet { at, direction, client, payload: udp.payload().to_vec() })
    }
}

#[cfg(test)]
mod tests {
    use etherparse::PacketBuilder;

    use super::*;

    #[test]
    fn a_file_parses_the_same_byte_by_byte() -> Result<()> {
        let (server, client) = ([192, 0, 2, 1], [192, 0, 2, 2]);
        let mut file = [&MAGIC.to_ne_bytes()[..], &[0; FILE_HEADER - 4]].concat();
        for (nanos, from, to, ports) in [(5, client, server, (4000, 7443)), (9, server, client, (7443, 4000))]
        {
            let mut frame = Vec::new();
            let builder = PacketBuilder::ethernet2([1; 6], [2; 6]).ipv4(from, to, 64).udp(ports.0, ports.1);
            builder.write(&mut frame, b"cell")?;
            let length = u32::try_from(frame.len())?;
            file.extend([1, nanos, length, length].map(u32::to_ne_bytes).as_flattened());
            file.extend(frame);
        }
        let mut parser = Parser::new(server.into());
        for byte in file {
            parser.pending.push(byte);
            parser.advance()?;
        }
        let seen: Vec<_> =
            parser.packets.iter().map(|p| (p.at, p.direction, p.client, &p.payload[..])).collect();
        let expected = [(5, Direction::Up), (9, Direction::Down)].map(|(nanos, direction)| {
            (Duration::new(1, nanos), direction, (client, 4000).into(), &b"cell"[..])
        });
        assert_eq!(seen, expected);
        Ok(())
    }
}
