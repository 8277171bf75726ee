//! Making captures: curl fetches each URL many times, in shuffled order, while tcpdump watches.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use pacer_profiler::progress;

use crate::dataset::{MAX_CAPTURES, directory_name};
use crate::frame::{Kind, Wire};
use crate::tcpdump::Tcpdump;
use crate::urls::Target;

/// The longest that a fetch may take, and that data may flow after it.
const TIMEOUT: Duration = Duration::from_secs(60);
/// Unrecorded fetches, which open the congestion window. Each URL has at least one, to fill the server's caches.
const WARM_UP: usize = 8;
/// curl's statuses for a connection that broke: in the TLS handshake, while sending, and while receiving.
const RESET: [i32; 3] = [35, 55, 56];

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Making captures")]
pub(crate) struct Options {
    /// Make the captures by fetching these. A line is a URL, or a label and a URL
    #[arg(long, value_name = "FILE")]
    pub(crate) urls: Option<PathBuf>,
    /// The network interface to watch
    #[arg(long, value_name = "NAME", conflicts_with = "captures")]
    interface: Option<String>,
    /// How often to fetch each URL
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

        let mut resets = Resets::new(self.rounds);
        let mut watch = Watch { tcpdump: Tcpdump::start(interface, port)?, wire, gap, last: None };
        for (index, target) in bar.wrap_iter(targets.iter().cycle().take(warm_up).chain(order).enumerate()) {
            let fetch = || resets.judge(&target.url, &self.curl(&target.url)?);
            let records = watch.during(self.window.map(Duration::from_millis), fetch)?;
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
        Ok(resets.warning())
    }

    fn curl(&self, url: &str) -> Result<Output> {
        Command::new("curl")
            .args(["--disable", "--silent", "--show-error", "--fail", "--globoff", "--noproxy", "*"])
            .args(["--proto", "=http,https", "--max-time", &TIMEOUT.as_secs().to_string()])
            .args(&self.curl)
            .args(["--url", url])
            .stdout(Stdio::null())
            .output()
            .context("cannot run curl; install it, and put it on the PATH")
    }
}

/// A fitted class lets some responses overrun. That must not show on the wire, so such fetches are judged with
/// the rest. But an audit of a URL that mostly fails would pass, and mean nothing.
struct Resets<'a> {
    by_url: BTreeMap<&'a str, u16>,
    most: u16,
}

impl<'a> Resets<'a> {
    fn new(rounds: u16) -> Self {
        Self { by_url: BTreeMap::new(), most: rounds / 5 }
    }

    fn judge(&mut self, url: &'a str, curl: &Output) -> Result<()> {
        if curl.status.success() {
            return Ok(());
        }
        let said = String::from_utf8_lossy(&curl.stderr);
        ensure!(
            curl.status.code().is_some_and(|code| RESET.contains(&code)),
            "cannot fetch {url}: {}",
            said.trim()
        );
        let count = self.by_url.entry(url).or_default();
        *count += 1;
        ensure!(
            *count <= self.most,
            "{count} fetches of {url} failed; see the server's log: {}",
            said.trim()
        );
        Ok(())
    }

    fn warning(&self) -> Option<String> {
        let count: u16 = self.by_url.values().sum();
        (count > 0).then(|| format!("Fetches that were reset, and judged with the rest: {count}."))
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
    /// gap: a schedule may outlast curl. Empty if none had data.
    fn during(&mut self, window: Option<Duration>, fetch: impl FnOnce() -> Result<()>) -> Result<Vec<u8>> {
        let (began, start) = (Instant::now(), i64::try_from(SystemTime::UNIX_EPOCH.elapsed()?.as_nanos())?);
        fetch()?;
        let (fetched, took) = (Instant::now(), began.elapsed());
        ensure!(window.is_none_or(|window| took <= window), "a fetch took {took:.0?}; raise --window");
        let end = window
            .map_or(Ok(i64::MAX), |window| i64::try_from(window.as_nanos()).map(|nanos| start + nanos))?;

        let (mut records, mut packets, mut has_data) = (Vec::new(), Vec::new(), false);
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
            frame.unpack(self.wire, &mut packets)?;
            if packets.drain(..).any(|packet| packet.kind == Kind::Data) {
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

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;
    use std::process::ExitStatus;

    use super::*;

    #[test]
    fn a_few_resets_draw_a_warning_and_other_failures_an_error() {
        let curl =
            |code: i32| Output { status: ExitStatus::from_raw(code << 8), stdout: vec![], stderr: vec![] };
        let mut resets = Resets::new(10);
        assert!(resets.judge("a", &curl(0)).is_ok() && resets.warning().is_none());
        assert!(resets.judge("a", &curl(22)).is_err());
        assert_eq!(
            ["a", "b", "a", "a"].map(|url| resets.judge(url, &curl(56)).is_ok()),
            [true, true, true, false]
        );
        assert!(resets.warning().unwrap().ends_with(": 4."));
    }
}
