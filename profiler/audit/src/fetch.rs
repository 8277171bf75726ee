//! Making captures: a program fetches each URL many times, in shuffled order, while tcpdump watches.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use pacer_profiler::progress;

use crate::dataset::{MAX_CAPTURES, directory_name};
use crate::frame::Content;
use crate::packet::{Kind, Wire};
use crate::program::{Fetcher, TIMEOUT};
use crate::tcpdump::Tcpdump;
use crate::urls::Target;

/// Unrecorded fetches, which open the congestion window. Each URL has at least one, to fill the server's caches.
const WARM_UP: usize = 8;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Making captures")]
pub(crate) struct Options {
    /// Make the captures by fetching these. A line is a URL, or a label and a URL
    #[arg(long, value_name = "FILE")]
    pub(crate) urls: Option<PathBuf>,
    /// The network interface to watch
    #[arg(long, value_name = "NAME", conflicts_with = "captures")]
    interface: Option<String>,
    /// How often to fetch each URL, at least 5 times
    #[arg(long, default_value_t = 50, conflicts_with = "captures", value_parser = clap::value_parser!(u16).range(5..))]
    rounds: u16,
    /// Capture each fetch for this many milliseconds, and do not wait for quiet: for steady classes
    #[arg(long, value_name = "MS", conflicts_with = "captures", value_parser = clap::value_parser!(u64).range(1..=600_000))]
    window: Option<u64>,
    /// Keep the captures in this new directory
    #[arg(long, value_name = "DIR", conflicts_with = "captures")]
    pub(crate) keep: Option<PathBuf>,
    /// One more argument for curl, such as --curl=--insecure; repeat it for more
    #[arg(long, value_name = "ARG", conflicts_with = "captures", allow_hyphen_values = true)]
    curl: Vec<OsString>,
    /// Print the labels and URLs, and fetch nothing
    #[arg(long, conflicts_with_all = ["captures", "report"])]
    pub(crate) dry_run: bool,
    /// In place of curl, a command whose whole session is judged, such as a browser. `{}` stands for the URL
    #[arg(last = true, value_name = "COMMAND", conflicts_with_all = ["captures", "curl"])]
    command: Vec<String>,
}

impl Options {
    /// Fills `dir` with a directory of captures for each label. Returns a warning if fetches were reset.
    pub(crate) fn capture(
        &self,
        targets: &[Target],
        dir: &Path,
        wire: Wire,
        gap: Duration,
        seed: u64,
    ) -> Result<Option<String>> {
        let (interface, port) =
            self.interface.as_deref().zip(wire.port).context("--urls needs --interface and --port")?;
        let fetches = targets.len() * usize::from(self.rounds);
        ensure!(fetches <= MAX_CAPTURES, "{fetches} fetches are over {MAX_CAPTURES}; lower --rounds");
        let unused = fs::read_dir(dir).map_or(true, |mut entries| entries.next().is_none());
        ensure!(unused, "{} is not empty; give --keep a new directory", dir.display());

        // One shuffle of all fetches, not one for each round: then the state that a fetch leaves behind says nothing about
        // the next one's label.
        let mut order: Vec<_> = targets.iter().cycle().take(fetches).collect();
        fastrand::Rng::with_seed(seed).shuffle(&mut order);
        let warm_up = targets.len().max(WARM_UP);
        let bar = progress("fetching", (warm_up + fetches) as u64);

        let mut fetcher = Fetcher::new(&self.command, &self.curl, self.rounds)?;
        let mut watch = Watch { tcpdump: Tcpdump::start(interface, port)?, wire, gap, last: None };
        for (index, target) in bar.wrap_iter(targets.iter().cycle().take(warm_up).chain(order).enumerate()) {
            let fetch = || fetcher.fetch(&target.url);
            let records = watch.during(self.window.map(Duration::from_millis), fetch)?;
            if let Some(failure) = fetcher.last_failure.as_ref().filter(|_| records.is_empty()) {
                bail!("{failure}");
            }
            ensure!(
                !records.is_empty(),
                "fetching {} sent no data on port {port} of {interface}; check --interface and --port",
                target.url
            );
            if let Some(number) = index.checked_sub(warm_up) {
                let folder = dir.join(directory_name(&target.label));
                let path = folder.join(format!("{number:05}.pcap"));
                let mut save = || {
                    fs::create_dir_all(&folder)?;
                    watch
                        .last
                        .insert(File::create(&path)?)
                        .write_all(&[&watch.tcpdump.header[..], &records].concat())
                };
                save().with_context(|| format!("cannot write {}", path.display()))?;
            }
        }
        watch.tcpdump.finish()?;
        Ok(fetcher.warning())
    }
}

struct Watch {
    tcpdump: Tcpdump,
    wire: Wire,
    gap: Duration,
    /// The last fetch's capture, which gets the records of its time that tcpdump hands over late.
    last: Option<File>,
}

impl Watch {
    /// The records from the start of `fetch` until the window ends, or else until no data has passed for the
    /// gap: a schedule may outlast the program. Empty if none had data.
    fn during(&mut self, window: Option<Duration>, fetch: impl FnOnce() -> Result<()>) -> Result<Vec<u8>> {
        let (began, start) = (Instant::now(), i64::try_from(SystemTime::UNIX_EPOCH.elapsed()?.as_nanos())?);
        fetch()?;
        let (fetched, took) = (Instant::now(), began.elapsed());
        ensure!(window.is_none_or(|window| took <= window), "a fetch took {took:.0?}; raise --window");
        let end = window
            .map_or(Ok(i64::MAX), |window| i64::try_from(window.as_nanos()).map(|nanos| start + nanos))?;

        let (mut records, mut has_data) = (Vec::new(), false);
        let mut deadline = window.map_or(fetched, |window| began + window) + self.gap;
        // Silence at first may be tcpdump waiting for a processor.
        while let Some(record) =
            self.tcpdump.next(if has_data { deadline } else { deadline + TIMEOUT / 30 })?
        {
            let frame = self.tcpdump.frame(&record);
            if frame.at > end {
                break;
            }
            if frame.at < start {
                self.last
                    .as_mut()
                    .filter(|_| window.is_none())
                    .map_or(Ok(()), |file| file.write_all(&record))?;
                continue;
            }
            if let Content::Datagram(datagram) = frame.unpack(self.wire.port)?
                && datagram.packets(self.wire).any(|packet| packet.kind == Kind::Data)
            {
                has_data = true;
                if window.is_none() {
                    ensure!(
                        fetched.elapsed() < TIMEOUT,
                        "the link never goes quiet; for a steady class, give --window"
                    );
                    deadline = Instant::now() + self.gap;
                }
            }
            records.extend(record);
        }
        Ok(if has_data { records } else { Vec::new() })
    }
}
