//! Recording a server's UDP traffic with tcpdump.

use std::cell::RefCell;
use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result, bail, ensure};
use etherparse::{NetSlice, SlicedPacket, TransportSlice};

use crate::netns::Namespace;
use crate::scratch::Scratch;
use crate::tcpdump::{Record, Tcpdump};
use crate::wire::{Direction, Observer, Packet};

/// A running tcpdump, as an [`Observer`].
pub struct Capture {
    server: IpAddr,
    seen: RefCell<(Tcpdump, Vec<Packet>)>,
}

impl Capture {
    /// Records all UDP on `device`. Packets from the address `server` count as going down.
    pub fn start(scratch: &Scratch, host: &Namespace, device: &str, server: IpAddr) -> Result<Self> {
        let tcpdump = Tcpdump::start(scratch, host, device, 1600, "udp")?;
        Ok(Self { server, seen: RefCell::new((tcpdump, Vec::new())) })
    }

    /// Stops recording. Fails if tcpdump missed any packet.
    pub fn finish(mut self) -> Result<Vec<Packet>> {
        self.seen.get_mut().0.stop()?;
        self.packets()
    }

    fn decode(&self, record: &Record) -> Result<Packet> {
        let (frame, length) = (record.frame(), record.length as usize);
        ensure!(frame.len() == length, "a frame of {length} bytes is a batch: turn the link's offloads off");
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
        Ok(Packet { at: record.at, direction, client, payload: udp.payload().to_vec() })
    }
}

impl Observer for Capture {
    fn packets(&self) -> Result<Vec<Packet>> {
        let (tcpdump, packets) = &mut *self.seen.borrow_mut();
        for record in tcpdump.read()? {
            packets.push(self.decode(&record)?);
        }
        Ok(packets.clone())
    }
}
