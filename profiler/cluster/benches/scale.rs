//! The whole command on 14 million sizes, against only reading and sorting them.
//!
//! `cargo bench -p pacer-cluster` fails if any minimum size takes 3 times as long, or 1 GB.

use std::fs::{self, File};
use std::hint::black_box;
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use pacer_cluster::command::{Args, documents};

const OBJECTS: usize = 14_000_000;
const ROUNDS: usize = 2;

#[derive(Parser)]
struct Cli {
    #[command(flatten)]
    args: Args,
}

fn main() -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    generate(file.path())?;
    let input = file.path().to_str().context("a temporary path that is not UTF-8")?;
    let mut worst = 0f64;
    for min_size in [1, 2, 8, 1000, OBJECTS / 3, OBJECTS] {
        let cli = Cli::parse_from(["cluster", input, "--json", "--min-size", &min_size.to_string()]);
        let (mut peer, mut ours) = (f64::MAX, f64::MAX);
        for _ in 0..ROUNDS {
            peer = peer.min(seconds(|| read_and_sort(file.path()))?);
            ours = ours.min(seconds(|| documents(&cli.args, io::sink()))?);
        }
        println!("K = {min_size:>8}: {ours:.2} s against {peer:.2} s, ratio {:.2}", ours / peer);
        worst = worst.max(ours / peer);
    }
    let peak = peak_bytes()?;
    println!("peak memory: {} MB", peak / 1_000_000);
    ensure!(worst < 3.0 && peak < 1_000_000_000, "over the budget of 3 times and 1 GB");
    Ok(())
}

/// Sizes from 1 kB to 1 GB, as many in each octave, so that most are distinct.
fn generate(path: &Path) -> Result<()> {
    let mut out = BufWriter::new(File::create(path)?);
    let mut state = 1u64;
    for _ in 0..OBJECTS {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        let octave = 1 << (10 + (state >> 48) % 20);
        writeln!(out, "{}", octave + (state >> 16) % octave)?;
    }
    Ok(out.flush()?)
}

fn read_and_sort(path: &Path) -> Result<()> {
    let mut reader = BufReader::new(File::open(path)?);
    let (mut sizes, mut line) = (Vec::<u64>::new(), String::new());
    while reader.read_line(&mut line)? > 0 {
        sizes.push(line.trim_end().parse()?);
        line.clear();
    }
    sizes.sort_unstable();
    black_box(sizes);
    Ok(())
}

fn seconds(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    work()?;
    Ok(start.elapsed().as_secs_f64())
}

fn peak_bytes() -> Result<u64> {
    let status = fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).context("no VmHWM")?;
    Ok(line.trim_end_matches("kB").trim().parse::<u64>()? * 1024)
}
