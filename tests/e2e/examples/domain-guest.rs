//! What the suite `domains` runs inside its guests: `clock`, or `signal PORT`.

use std::fs::File;
use std::hint::{black_box, spin_loop};
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, bail};
use pacer_abi::{Attachment, GuestEnd, Leak};
use pacer_hosted::Mapping;

const REGION: &str = "/sys/bus/pci/devices/0000:01:00.0/resource2";
const READINGS: usize = 20;
const NAPS: usize = 100;

fn main() -> Result<()> {
    match &env::args().skip(1).collect::<Vec<_>>()[..] {
        [job] if job == "clock" => clock(),
        [job, port] if job == "signal" => {
            TcpListener::bind(("127.0.0.1", port.parse()?))?.incoming().try_for_each(|stream| signal(stream?))
        }
        _ => bail!("give `clock` or `signal PORT`"),
    }
}

fn region() -> Result<GuestEnd<Mapping>> {
    Ok(GuestEnd::new(Mapping::new(File::options().read(true).write(true).open(REGION)?)?))
}

/// Times a fixed loop by the guest's clock, and then by its region's: how far that moves, and how many looks each move takes. Last it
/// times short sleeps, through which an emulator skips ahead.
fn clock() -> Result<()> {
    let mut region = region()?;
    region.greet_newest().ok().context("there is no shaper")?;
    while region.attachment() == Ok(Attachment::Pending) {}
    println!("attached");

    let mut memory = vec![1_u8; 4 << 20];
    let mut work = || {
        black_box(&mut memory).iter_mut().step_by(64).for_each(|byte| *byte = black_box(byte.wrapping_add(1)))
    };
    let by_own_clock = [(); READINGS].map(|()| {
        let start = Instant::now();
        work();
        start.elapsed().as_nanos()
    });
    let by_region = [(); READINGS].map(|()| {
        let (start, mut looks) = (region.clock(), 0_u64);
        work();
        let end = region.clock();
        while region.clock() == end {
            looks += 1;
        }
        (end - start, looks)
    });
    let naps = [(); READINGS].map(|()| {
        let start = Instant::now();
        (0..NAPS).for_each(|_| thread::sleep(Duration::from_micros(50)));
        start.elapsed().as_nanos()
    });
    println!("readings: {}", serde_json::to_string(&(by_own_clock, by_region, naps))?);
    Ok(())
}

/// Reads a line of gaps in microseconds, and sends one byte after each. It sleeps through a gap, unless that is negative: then it runs
/// the instruction that an emulator is slowest at. Asked again, it says how many bits its ledger has gained under `interval`.
fn signal(mut stream: TcpStream) -> Result<()> {
    let mut lines = BufReader::new(stream.try_clone()?).lines();
    let gaps: Vec<i64> = serde_json::from_str(&lines.next().context("no gaps")??)?;
    stream.set_nodelay(true)?;
    let region = region();
    let charged = || region.as_ref().map_or(0, |region| region.ledger().entry(Leak::Interval).bits);
    let (before, mut due) = (charged(), Instant::now());
    for burst in gaps.chunk_by(|_, &next| next == 0) {
        due += Duration::from_micros(burst[0].unsigned_abs());
        while burst[0] < 0 && Instant::now() < due {
            (0..8).for_each(|_| spin_loop());
        }
        thread::sleep(due.saturating_duration_since(Instant::now()));
        stream.write_all(&vec![b'.'; burst.len()])?;
    }
    if lines.next().is_some() {
        writeln!(stream, "{}", charged() - before)?;
    }
    Ok(())
}
