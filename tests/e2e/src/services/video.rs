//! ffmpeg plays DASH and HLS over a slow link, in the classes that `pacer cluster` gave each segment.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use pacer_build::tools::{CURL, ETHTOOL, FFMPEG, NGINX, OPENSSL, TCPDUMP};
use pacer_rig::audit::{Sampler, shuffled};
use pacer_rig::curl::{self, CurlExt};
use pacer_rig::netns::Link;
use pacer_rig::nginx::Nginx;
use pacer_rig::pacer::Pacer;
use pacer_rig::path::{Bottleneck, Path};
use pacer_rig::process::CommandExt;
use pacer_rig::recipe::Recipe;
use pacer_rig::scratch::Scratch;
use pacer_rig::stats::median;

use super::row::{Accuracy, Leaks, Pair, Row};
use super::{Mode, Service};

pub(super) const SERVICE: Service = Service {
    name: "video",
    claim: "ffmpeg plays DASH and HLS over 10 Mbit/s, in per-segment classes, with every frame intact",
    tools: &[CURL, ETHTOOL, FFMPEG, NGINX, OPENSSL, TCPDUMP],
    run: |pacer, mode| Scratch::with(|scratch| run(pacer, scratch, mode)),
};

const FRAME_RATE: u32 = 25;
/// Playback starts once this many frames are decoded.
const START_UP: u32 = 2 * FRAME_RATE;
/// Where nginx also listens, for players without Pacer.
const PLAIN: SocketAddr = SocketAddr::new(Link::SERVER_V4, 8080);
const MANIFESTS: [(&str, &str); 2] = [("DASH", "index.mpd"), ("HLS", "master.m3u8")];
const AUDITED: &str = "chunk-stream0-00002.m4s";
/// The silence that ends an audited fetch.
const GAP: Duration = Duration::from_millis(60);

/// Each title's name, and when its picture is grainy, which takes several times the bits.
const TITLES: [(&str, &str); 4] = [
    ("drama", "lt(mod(t,7),1)"),
    ("nature", "lt(mod(t,5),2.5)"),
    ("news", "gt(mod(t,9),3)"),
    ("sport", "gt(mod(t,4),0.5)"),
];

fn run(pacer: &Pacer, scratch: &Scratch, mode: Mode) -> Result<Vec<Row>> {
    let slow = Path { bottleneck: Some(Bottleneck::new(10, 50)), ..Path::default() };
    let (link, recipe) = (
        Link::over(if mode == Mode::Mobile { Path::MOBILE } else { slow })?,
        Recipe::open("video", pacer, scratch)?,
    );
    let (seconds, played) = if mode == Mode::Short { (4, &TITLES[..1]) } else { (16, &TITLES[..]) };
    for (title, grain) in TITLES {
        encode(&recipe, title, grain, seconds)?;
        for step in ["mkdir", "-f dash"] {
            recipe.command(&link.server, step)?.env("TITLE", title).read()?;
        }
    }
    let root = recipe.dir.join("www");
    let _nginx =
        Nginx::start_with(scratch, &link.server, &[], &format!("listen {PLAIN}; root {};", root.display()))?;
    recipe.run(&link.server, "cluster")?;
    recipe.run(&link.server, "keygen")?;
    let (server, client) = (recipe.start(&link.server, "serve")?, recipe.start(&link.client, "connect")?);
    let routes = [(PLAIN, PLAIN.port()), (client.address, server.address.port())];

    let mut rows = Vec::new();
    for (format, manifest) in MANIFESTS {
        let watch = |(site, port)| -> Result<(Vec<Playback>, u64)> {
            let mut sampler = Sampler::start(scratch, &link.client, Link::DEVICE, port, GAP)?;
            let plays = played.iter().map(|(title, _)| {
                sampler.sample(title, || {
                    Playback::of(&recipe, &link, scratch, &format!("http://{site}/{title}/{manifest}"))
                })
            });
            Ok((plays.collect::<Result<_>>()?, sampler.finish()?.bytes))
        };
        let ((plain, plain_bytes), (shaped, shaped_bytes)) = (watch(routes[0])?, watch(routes[1])?);
        for ((plain, shaped), (title, _)) in plain.iter().zip(&shaped).zip(played) {
            let frames = shaped.decoded.len();
            ensure!(frames == (seconds * FRAME_RATE) as usize, "{format} gave {frames} frames of {title}");
            ensure!(
                shaped.checksums == plain.checksums,
                "{format} gave other frames of {title} through Pacer"
            );
            if mode != Mode::Short {
                let slack = shaped.slack();
                println!(
                    "   {format}, {title}: starts after {:.2?}, least slack {slack:.2} s",
                    shaped.start()
                );
                ensure!(slack >= 0.0, "{title} stalled for {:.2} s", -slack);
            }
        }
        let start = |plays: &[Playback]| median(plays.iter().map(Playback::start));
        rows.push(Row {
            name: format!("ffmpeg, {format} start-up"),
            latency: Pair { plain: start(&plain), shaped: start(&shaped) },
            bytes: Pair { plain: plain_bytes, shaped: shaped_bytes },
            leaks: Leaks::default(),
            audit: None,
        });
    }

    let mut audit = None;
    if mode == Mode::Full {
        let fetch = |(site, port)| {
            let mut sampler = Sampler::start(scratch, &link.client, Link::DEVICE, port, GAP)?;
            for (title, _) in shuffled(&TITLES, 20) {
                let mut curl = link.client.enter(&curl::command());
                curl.download(&format!("http://{site}/{title}/{AUDITED}"), "/dev/null".as_ref());
                sampler.sample(title, || curl.read())?;
            }
            sampler.finish()?.audit(pacer)
        };
        let (plain, shaped) = (fetch(routes[0])?, fetch(routes[1])?);
        audit = Some(Accuracy::judge("segments", &plain, &shaped)?);
    }
    // Both formats share the segments and the tunnel.
    let leaks = Leaks::of([&server, &client])?;
    ensure!(leaks.resets == 0, "{} flows were reset", leaks.resets);
    Ok(rows.into_iter().map(|row| Row { leaks, audit, ..row }).collect())
}

/// Writes a title's source: H.264 at a constant quality, so at a varying bit rate, and AAC.
fn encode(recipe: &Recipe<'_>, title: &str, grain: &str, seconds: u32) -> Result<()> {
    let picture = format!("testsrc2=size=320x180:rate={FRAME_RATE},noise=alls=14:allf=t:enable='{grain}'");
    (FFMPEG.command().args(["-v", "error", "-f", "lavfi", "-i", &picture, "-f", "lavfi", "-i", "sine"]))
        .args(["-t", &seconds.to_string(), "-g", &START_UP.to_string()])
        .args(["-c:v", "libx264", "-preset", "ultrafast", "-crf", "27", "-c:a", "aac"])
        .arg(recipe.dir.join(format!("{title}.mp4")))
        .read()
        .map(drop)
}

/// One run of the player, which decodes as fast as it can.
struct Playback {
    /// A line for each frame of picture or sound.
    checksums: Vec<String>,
    /// When each picture was decoded, from the player's start.
    decoded: Vec<Duration>,
}

impl Playback {
    fn of(recipe: &Recipe<'_>, link: &Link, scratch: &Scratch, url: &str) -> Result<Self> {
        let (log, start) = (scratch.path("ffmpeg.log"), Instant::now());
        let mut command = recipe.command(&link.client, "framemd5")?;
        command.env("URL", url).env_remove("http_proxy").stdin(Stdio::null()).stdout(Stdio::piped());
        let mut player = command.stderr(File::create(&log)?).spawn()?;
        let mut play = Self { checksums: Vec::new(), decoded: Vec::new() };
        for line in BufReader::new(player.stdout.take().context("no output")?).lines().map_while(Result::ok) {
            play.decoded.extend(line.starts_with("0,").then(|| start.elapsed()));
            play.checksums.push(line);
        }
        if !player.wait()?.success() || play.decoded.len() <= START_UP as usize {
            bail!("ffmpeg cannot play {url}: {}", fs::read_to_string(log)?);
        }
        Ok(play)
    }

    fn start(&self) -> Duration {
        self.decoded[START_UP as usize - 1]
    }

    /// The least number of seconds by which a later frame was decoded before it was due. Below 0 is a stall.
    fn slack(&self) -> f64 {
        let due = |frame: u32| self.start().as_secs_f64() + f64::from(frame) / f64::from(FRAME_RATE);
        let later = (0..).zip(&self.decoded).skip(START_UP as usize);
        later.map(|(frame, decoded)| due(frame) - decoded.as_secs_f64()).fold(f64::INFINITY, f64::min)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_segment_that_outlasts_the_buffer_is_a_stall() {
        let slack = |second_segment| {
            let decoded =
                [1, second_segment].map(|at| vec![Duration::from_secs(at); START_UP as usize]).concat();
            Playback { checksums: Vec::new(), decoded }.slack().to_string()
        };
        assert_eq!([slack(2), slack(4)], ["1", "-1"]);
    }
}
