//! What the suite `domains` runs inside its guests: `clock`, or `signal PORT`.

use std::fs::File;
use std::hint::{black_box, spin_loop};
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, bail};
use pacer_abi::{Attachment, GuestEnd};
use pacer_hosted::Mapping;

const REGION: &str = "/sys/bus/pci/devices/0000:01:00.0/resource2";
const READINGS: usize = 20;

fn main() -> Result<()> {
    match &env::args().skip(1).collect::<Vec<_>>()[..] {
        [job] if job == "clock" => clock(),
        [job, port] if job == "signal" => {
            TcpListener::bind(("127.0.0.1", port.parse()?))?.incoming().try_for_each(|stream| signal(stream?))
        }
        _ => bail!("give `clock` or `signal PORT`"),
    }
}

/// Times a fixed loop by the guest's clock, and then by its region's: how far that moves, and how many looks each move takes.
fn clock() -> Result<()> {
    let mut region = GuestEnd::new(Mapping::new(File::options().read(true).write(true).open(REGION)?)?);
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
    println!("readings: {}", serde_json::to_string(&(by_own_clock, by_region))?);
    Ok(())
}

/// Reads a line of gaps in microseconds, and sends one byte after each. It sleeps through a gap, unless that is negative: then it runs
/// the instruction that an emulator is slowest at.
fn signal(mut stream: TcpStream) -> Result<()> {
    let mut line = String::new();
    BufReader::new(&stream).read_line(&mut line)?;
    let gaps: Vec<i64> = serde_json::from_str(&line)?;
    stream.set_nodelay(true)?;
    let mut due = Instant::now();
    for gap in gaps {
        due += Duration::from_micros(gap.unsigned_abs());
        while gap < 0 && Instant::now() < due {
            (0..8).for_each(|_| spin_loop());
        }
        thread::sleep(due.saturating_duration_since(Instant::now()));
        stream.write_all(b".")?;
    }
    Ok(())
}
