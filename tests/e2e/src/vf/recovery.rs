//! The VM on a virtual function whose transmit ring stalls in mid-transfer.
//!
//! Times are too rough here to show the grid. But a frame that was released while the card could not send has missed
//! its boundary, and packets are numbered in the clear. So none of those numbers may ever reach the wire.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::ops::Range;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use pacer_engine::wire::{Header, payload_size};
use pacer_rig::process::{wait_for, wait_until};
use pacer_rig::relay::UdpRelay;
use pacer_rig::tcp;
use pacer_rig::wire::{CELL_SIZE, Direction, Observer};

use super::function;
use super::host::{CARD, DEVICES, Host, LARGE};

/// The tenant's counters of cells and of notes, which are numbered apart.
const SENT: [&str; 2] = ["cells_sent", "notes_sent"];
/// The cells' worth of the page that must arrive after each fault.
const STRETCH: usize = 4;

pub(super) fn outages(host: &mut Host<'_>) -> Result<()> {
    in_mid_transfer(host, |host, tunnel, interface| {
        // QEMU's card sends into a pulled wire. A real one holds its frames, as this one does while it may not send.
        host.set_link(false)?;
        allow_sending(host, false)?;
        let flap = tunnel.outage(host)?;
        host.set_link(true)?;
        allow_sending(host, true)?;
        tunnel
            .check_recovery(host, &flap, "the link went down with frames queued")
            .context("after a flap")?;

        host.linux.run(&format!("ip link set {interface} down"))?;
        let reset = tunnel.outage(host)?;
        host.linux.run(&format!("ip link set {interface} up"))?;
        tunnel.check_recovery(host, &reset, "the host called for it").context("after a reset of the PF")
    })
}

pub(super) fn hang(host: &mut Host<'_>) -> Result<()> {
    in_mid_transfer(host, |host, tunnel, _| {
        // Only the function's own restart makes the host allow it again.
        allow_sending(host, false)?;
        host.wait_for_log("reset the NIC, as the transmit ring hung: ")?;
        tunnel.read_on()?;
        let [cells, notes] =
            tunnel.numbers()?.map(|seen| seen.last().map_or(0, |last| last + 1) - seen.len() as u64);
        let log = host.log()?;
        let (_, count) = log.rsplit_once("hung: ").context("the log has no reset")?;
        let dropped: u64 = count.split(' ').next().unwrap_or_default().parse()?;
        println!("   {dropped} frames dropped; {cells} cells and {notes} notes never left");
        ensure!(dropped > 0 && cells > 0, "the frames in the ring were sent late, or not counted");
        Ok(())
    })
}

/// Runs `faults` during a download, which must arrive intact through the tunnel in which it began.
fn in_mid_transfer(
    host: &mut Host<'_>,
    faults: impl FnOnce(&mut Host<'_>, &mut Tunnel, &str) -> Result<()>,
) -> Result<()> {
    let (config, interface) = function::make(host)?;
    host.serve(&config)?;
    let mut sent_before = host.traffic(SENT)?;
    wait_until("earlier tunnels to end", || {
        // An open one sends at least a note in this time.
        thread::sleep(Duration::from_millis(1200));
        Ok(std::mem::replace(&mut sent_before, host.traffic(SENT)?) == sent_before)
    })?;
    let wire = UdpRelay::start(host.address, 0.0)?;
    let client = host.connect(wire.address, "bulk")?;
    let mut stream = tcp::prepare(TcpStream::connect(client.address)?)?;
    write!(stream, "GET {} HTTP/1.1\r\n\r\n", LARGE.path)?;
    let mut download = BufReader::new(stream);
    download.by_ref().lines().find(|line| !line.as_ref().is_ok_and(|line| !line.is_empty())).transpose()?;
    faults(host, &mut Tunnel { wire, sent_before, download, received: 0 }, &interface)?;
    ensure!(client.count("/traffic/tunnels")? == 1, "the client needed a new tunnel");
    host.status().map(drop)
}

/// Sets the function's bit in the physical function's VFTE register, through that one's I/O ports.
fn allow_sending(host: &mut Host<'_>, allow: bool) -> Result<()> {
    const VFTE: u32 = 0x0c90;
    let write = |port: u8, value: u32| {
        let bytes = value.to_le_bytes().map(|byte| format!("\\{byte:03o}")).concat();
        format!("printf '{bytes}' | dd of={DEVICES}/{CARD}/resource2 bs=4 seek={port} conv=notrunc")
    };
    host.linux.run(&format!("{}; {}", write(0, VFTE), write(1, 0xfe | u32::from(allow)))).map(drop)
}

/// The tenant's only tunnel.
struct Tunnel {
    wire: UdpRelay,
    sent_before: [u64; 2],
    download: BufReader<TcpStream>,
    received: usize,
}

/// The numbers of the cells and of the notes that were released, and had not left when the card could not send.
type Stale = [Range<u64>; 2];

impl Tunnel {
    /// The numbers of the cells and of the notes that have come from the VM, in order.
    fn numbers(&self) -> Result<[Vec<u64>; 2]> {
        let packets = self.wire.packets()?;
        let down = packets.iter().filter(|packet| packet.direction == Direction::Down);
        let headers: Vec<_> = down.filter_map(|packet| Header::parse(&packet.payload)).collect();
        Ok([true, false]
            .map(|cells| headers.iter().filter(|it| it.is_cell == cells).map(|it| it.number).collect()))
    }

    /// Reads and checks more of the page than all the cells so far could hold. It must therefore have got past the
    /// bytes of every cell that has been lost.
    fn read_on(&mut self) -> Result<()> {
        let end = (self.numbers()?[0].len() + STRETCH) * payload_size(CELL_SIZE);
        let body = LARGE.body();
        let expected = body.get(self.received..end).context("the transfer was over too soon")?;
        let mut bytes = vec![0; expected.len()];
        self.download.read_exact(&mut bytes).context("the transfer broke off")?;
        ensure!(bytes == expected, "the page has wrong bytes between {} and {end}", self.received);
        self.received = end;
        Ok(())
    }

    /// While the card cannot send, waits until the VM has released more, and a cell is missing.
    fn outage(&self, host: &mut Host<'_>) -> Result<Stale> {
        let at_first = host.traffic(SENT)?;
        wait_for("the VM to send", || {
            let (sent, seen) = (host.traffic(SENT)?, self.numbers()?);
            let stale = [0, 1].map(|kind| {
                seen[kind].last().map_or(0, |last| last + 1)..sent[kind] - self.sent_before[kind]
            });
            Ok((sent != at_first && !stale[0].is_empty()).then_some(stale))
        })
    }

    fn check_recovery(&mut self, host: &Host<'_>, stale: &Stale, cause: &str) -> Result<()> {
        self.read_on()?;
        for ((seen, stale), kind) in self.numbers()?.iter().zip(stale).zip(["cells", "notes"]) {
            let late: Vec<_> = seen.iter().filter(|number| stale.contains(number)).collect();
            ensure!(late.is_empty(), "{kind} {late:?} were released during the outage, and left after it");
            ensure!(seen.is_sorted_by(|a, b| a < b), "{kind} left twice or out of order: {seen:?}");
        }
        println!("   {cause}: cells {:?} and notes {:?} never left", stale[0], stale[1]);
        host.wait_for_log(&format!("reset the NIC, as {cause}: "))
    }
}
