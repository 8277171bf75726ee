//! `pacer shaper domain`: a tenant's guest, with artificial time.

use std::path::PathBuf;

use anyhow::Result;
use pacer_config::units;
use pacer_domain::Guest;
use pacer_profiler::refuse_overwrite;

use crate::runtime::stop_signal;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The socket of a tenant that has an `interval`
    #[arg(long, value_name = "SOCKET")]
    shaper: PathBuf,
    /// The guest's kernel
    #[arg(long, value_name = "FILE")]
    kernel: PathBuf,
    /// Its root file system; it has no disk
    #[arg(long, value_name = "FILE")]
    initrd: PathBuf,
    /// More of its kernel's command line
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    append: String,
    /// Its memory
    #[arg(long, value_name = "SIZE", default_value = "512M", value_parser = mebibytes)]
    memory: u64,
    /// The instructions that it gets for each interval [default: one for every 16 ns]
    #[arg(long, value_name = "N")]
    instructions: Option<u64>,
    /// Give it a serial port that writes to this file; that is not shaped
    #[arg(long, value_name = "FILE")]
    console: Option<PathBuf>,
    /// The QEMU to run it with
    #[arg(long, value_name = "PROGRAM", default_value = "qemu-system-x86_64")]
    qemu: PathBuf,
}

fn mebibytes(text: &str) -> Result<u64, &'static str> {
    units::size(&text.to_lowercase(), units::MEMORY)
        .ok()
        .map(|bytes| bytes >> 20)
        .filter(|&size| size >= 32)
        .ok_or("give a size from 32M, such as 512M or 2G")
}

pub(crate) async fn run(args: Args) -> Result<()> {
    [&args.kernel, &args.initrd]
        .into_iter()
        .try_for_each(|input| refuse_overwrite(input, [&args.console]))?;
    let mut guest = Guest::new(args.kernel, args.initrd);
    (guest.append, guest.memory, guest.instructions) = (args.append, args.memory, args.instructions);
    (guest.console, guest.qemu) = (args.console, args.qemu);
    pacer_domain::run(&args.shaper, &guest, stop_signal()?).await
}
