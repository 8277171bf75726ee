//! Stored files: both versions read the same file, and must make the same of it.

use std::fs;
use std::net::TcpStream;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use pacer_build::command::CommandExt;
use pacer_rig::http::{self, Page};
use pacer_rig::pacer::Pacer;
use pacer_rig::scratch::Scratch;
use pacer_rig::tcp::ANY_PORT;
use serde_json::{Value, json};

use crate::Versions;
use crate::compare::{json, same_values};
use crate::release::Release;
use crate::tunnel::{self, DELAYS, ROUND_TRIP, SHAPER, Site};

/// How an editor may have saved a file.
#[derive(Clone, Copy, Debug)]
enum Encoding {
    Utf8,
    Utf8WithBomAndCrLf,
    Utf8WithCr,
    Utf16Le,
    Utf16Be,
    Latin1,
}

use Encoding::{Latin1, Utf8, Utf8WithBomAndCrLf, Utf8WithCr, Utf16Be, Utf16Le};

const UNICODE: &[Encoding] = &[Utf8, Utf8WithBomAndCrLf, Utf8WithCr, Utf16Le, Utf16Be];

impl Encoding {
    fn encode(self, text: &str) -> Result<Vec<u8>> {
        let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        Ok(match self {
            Utf8 => text.into(),
            Utf8WithBomAndCrLf => windows.into(),
            Utf8WithCr => text.replace('\n', "\r").into(),
            Utf16Le => windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            Utf16Be => windows.encode_utf16().flat_map(u16::to_be_bytes).collect(),
            Latin1 => text.chars().map(u8::try_from).collect::<Result<_, _>>()?,
        })
    }
}

impl Versions<'_> {
    /// Saves `text` in each encoding, and compares what `read` makes of the file with each version.
    fn read_alike(
        &self,
        name: &str,
        text: &str,
        encodings: &[Encoding],
        read: impl Fn(&Pacer, &Path) -> Result<Value>,
    ) -> Result<()> {
        encodings.iter().try_for_each(|encoding| {
            let file = self.scratch.write(name, encoding.encode(text)?)?;
            let released = read(self.released, &file)
                .with_context(|| format!("the release cannot read {name} in {encoding:?}"))?;
            let today = read(self.today, &file)
                .with_context(|| format!("today's pacer cannot read {name} in {encoding:?}"))?;
            same_values(&released, &today)
                .with_context(|| format!("{name} in {encoding:?} has changed its meaning"))
        })
    }

    fn classes_alike(&self, name: &str, text: &str, encodings: &[Encoding]) -> Result<()> {
        let site = Site::new(self.scratch, self.released)?;
        self.read_alike(name, text, encodings, |pacer, classes| {
            // A record log starts with every setting of every class.
            let (mut serve, log) = (
                pacer.serve(ANY_PORT, site.backend.local_addr()?, &site.key, classes),
                self.scratch.path("record"),
            );
            let _server = pacer.start(self.scratch, "serve", serve.arg("--record").arg(&log))?;
            log_header(&fs::read_to_string(log)?)
        })
    }
}

/// The capacity of a cell, and the settings of each class by its name.
fn log_header(log: &str) -> Result<Value> {
    // Version 2 holds the classes file itself. This gives what it means, in the lines of version 1.
    let log = if log.starts_with("pacer-log 1") {
        log.into()
    } else {
        pacer_schedule::log::read(log.as_bytes(), |_, _| {})?.to_string()
    };
    let mut header = json!({});
    for line in log.lines() {
        match line.split(' ').collect::<Vec<_>>()[..] {
            ["cell_capacity", bytes] => header["cell_capacity"] = bytes.into(),
            ["class", name, kind, ref settings @ ..] => {
                header["class"][name]["kind"] = kind.into();
                for (setting, value) in settings.iter().filter_map(|setting| setting.split_once('=')) {
                    header["class"][name][setting] = value.into();
                }
            }
            _ => {}
        }
    }
    ensure!(header["class"].is_object(), "the log names no class: {log}");
    Ok(header)
}

pub(crate) fn keys_and_classes(versions: &Versions<'_>) -> Result<()> {
    versions.classes_alike("classes.toml", include_str!("../files/classes.toml"), UNICODE)?;

    // A key means the same if it opens a tunnel to a released server that holds it.
    let &Versions { released, scratch, .. } = versions;
    let site = Site::new(scratch, released)?;
    let server = site.serve(released, &[])?;
    versions.read_alike("client.key", &fs::read_to_string(&site.key)?, UNICODE, |pacer, key| {
        pacer.dial(scratch, &mut tunnel::client(scratch, pacer, &server, key)?)?.status("/tunnel/state")
    })
}

pub(crate) fn written_classes(versions: &Versions<'_>) -> Result<()> {
    let &Versions { released, scratch, .. } = versions;
    for preset in ["web", "api", "llm", "video", "ssh"] {
        let dir = scratch.path(preset);
        released.command().args(["init", "--preset", preset]).arg(&dir).read()?;
        versions.classes_alike(
            &format!("{preset}.toml"),
            &fs::read_to_string(dir.join("classes.toml"))?,
            &[Utf8],
        )?;
    }
    versions.classes_alike("clustered.toml", &cluster(scratch, released)?.0, &[Utf8])?;
    let fitted = released.command().arg("profile").arg(record(scratch, released)?).read()?;
    versions.classes_alike("fitted.toml", &fitted, &[Utf8])
}

/// The second is percent-encoded in a map, and the third stands for its `index.html`.
const PAGES: [Page; 3] =
    [Page::new("/small", 500, 0), Page::new("/caf%C3%A9%20menu", 9_000, 0), Page::new("/docs/", 30_000, 0)];
const PAGE_FILES: [&str; 3] = ["small", "café menu", "docs/index.html"];

/// The classes and the map that `pacer cluster` writes for [`PAGES`], with a class for each.
fn cluster(scratch: &Scratch, pacer: &Pacer) -> Result<(String, String)> {
    let [root, classes, map] = ["www", "classes.toml", "site.map"].map(|name| scratch.path(name));
    fs::create_dir_all(root.join("docs"))?;
    PAGES.iter().zip(PAGE_FILES).try_for_each(|(page, file)| fs::write(root.join(file), page.body()))?;
    let mut cluster = pacer.command();
    cluster
        .arg("cluster")
        .arg(root)
        .args(["--min-size", "1", "--classes"])
        .arg(&classes)
        .arg("--map")
        .arg(&map)
        .read()?;
    Ok((fs::read_to_string(classes)?, fs::read_to_string(map)?))
}

/// A map means the same if each page gets the same class, which the server's record log shows. The client is the
/// release's, so it also has to follow today's indicators.
pub(crate) fn maps(versions: &Versions<'_>) -> Result<()> {
    let &Versions { released, scratch, .. } = versions;
    let (key, origin, (_, map)) =
        (released.keygen(scratch)?, http::serve_locally(&PAGES)?, cluster(scratch, released)?);
    let mut classes = format!("[class.default]\n{DELAYS}cells = 40\nindicator_at = '1500ms'\n");
    for (_, class) in map.lines().filter_map(|line| line.split_once('\t')) {
        classes +=
            &format!("[class.{class}]\n{DELAYS}cells = {}\nnameable = true\n", class.trim_start_matches('c'));
    }
    let classes = scratch.write("classes.toml", classes + SHAPER)?;

    versions.read_alike("site.map", &map, &[Utf8, Utf8WithBomAndCrLf], |pacer, map| {
        let (mut serve, log) =
            (pacer.serve(ANY_PORT, origin.address, &key, &classes), scratch.path("record"));
        let server = pacer.start(scratch, "serve", serve.arg("--map").arg(map).arg("--record").arg(&log))?;
        let client = released.dial(scratch, &mut tunnel::client(scratch, released, &server, &key)?)?;
        PAGES.iter().try_for_each(|page| page.fetch(TcpStream::connect(client.address)?))?;
        // The server writes the rest of its log as it stops.
        drop(server);
        let log = fs::read_to_string(log)?;
        let mut indicated: Vec<_> =
            log.lines().filter_map(|line| Some(line.split_once(" indicator ")?.1)).collect();
        indicated.dedup();
        ensure!(indicated.len() == PAGES.len(), "the pages got the classes {indicated:?}, and not one each");
        Ok(json!({ "class of each page": indicated }))
    })
}

/// A log of traffic in an exchange class and in a steady one.
fn record(scratch: &Scratch, pacer: &Pacer) -> Result<PathBuf> {
    let (site, log) = (Site::new(scratch, pacer)?, scratch.path("record"));
    let server = site.serve(pacer, &["--record", &log.to_string_lossy()])?;
    for class in ["default", "steady"] {
        site.converse(&site.connect(pacer, &server, &["--class", class])?, ROUND_TRIP)?;
    }
    Ok(log)
}

pub(crate) fn record_logs(versions: &Versions<'_>) -> Result<()> {
    let log = fs::read_to_string(record(versions.scratch, versions.released)?)?;
    versions.read_alike("record", &log, &[Utf8, Utf8WithBomAndCrLf], |pacer, log| {
        // Warnings are advice in prose, which follows the product. Their place in the output stays.
        let mut profile = json(pacer.command().arg("profile").arg(log))?;
        profile["warnings"] = profile["warnings"].is_array().into();
        // The release's leases had no headroom, and told pages apart. What the log holds of each must stay.
        for lease in profile["leases"].as_array_mut().into_iter().flatten() {
            for schedule in ["recorded", "fitted", "trial"] {
                let figures = lease[schedule].as_object_mut().into_iter().flatten();
                let is_replayed = |name: &str| name == "load_ns" || schedule != "recorded" && name != "loads";
                figures
                    .filter(|(name, _)| is_replayed(name))
                    .for_each(|(_, figure)| *figure = figure.is_number().into());
            }
        }
        Ok(profile)
    })
}

pub(crate) fn profiler_inputs(versions: &Versions<'_>) -> Result<()> {
    const SIZES: &str = "100 /a\n2500 /café\n2600 /c\n90000 /d\n";
    const TABLE: &str = "Path;Bytes;Views\n/a;100;7\n\"/café;b\";2500;1\n/c;2600;0\n/d;90000;3\n";
    const ACCESS_LOG: &str = "192.0.2.7 - - [01/Mar/2027:09:00:00 +0000] \"GET /a?x=1 HTTP/1.1\" 200 100 \"-\" \"café\"\n\
        192.0.2.7 - - [01/Mar/2027:09:00:01 +0000] \"GET /b HTTP/1.1\" 200 2500 \"-\" \"curl\"\n\
        192.0.2.7 - - [01/Mar/2027:09:00:02 +0000] \"GET /c HTTP/1.1\" 404 150 \"-\" \"curl\"\n";
    const SEGMENTS: &str =
        "video,kbps,segment,bytes\ncafé,500,0,1000\ncafé,500,1,3000\nb,500,0,2000\nb,500,1,2500\n";
    const URLS: &str = "label,url\nhome,http://site.internal/\ncafé,http://site.internal/menu?day=1\n";

    for (name, text) in
        [("sizes.txt", SIZES), ("sizes.csv", TABLE), ("access.txt", ACCESS_LOG), ("segments.csv", SEGMENTS)]
    {
        // Such a file still opens. But its letters are not guessed at, so it gives no map, and names are escaped.
        versions.read_alike(name, text, &[Latin1], |pacer, input| {
            let mut summary = json(pacer.command().arg("cluster").arg(input).args(["--min-size", "2"]))?;
            let clusters = summary["clusters"].as_array_mut().into_iter().flatten();
            clusters.for_each(|cluster| cluster["videos"] = Value::Null);
            Ok(summary)
        })?;
        versions.read_alike(name, text, UNICODE, |pacer, input| {
            let map = versions.scratch.path("site.map");
            let summary =
                json(pacer.command().arg("cluster").arg(input).args(["--min-size", "2", "--map"]).arg(&map))?;
            Ok(json!({ "summary": summary, "map": fs::read_to_string(map)? }))
        })?;
    }
    versions.read_alike("urls.csv", URLS, UNICODE, |pacer, urls| {
        json(pacer.command().args(["audit", "--dry-run", "--urls"]).arg(urls))
    })
}

/// The libvirt domain shows most settings of `[vm]` without starting it.
pub(crate) fn vm_settings(versions: &Versions<'_>) -> Result<()> {
    versions.read_alike("shaper.toml", include_str!("../files/shaper-vm.toml"), UNICODE, |pacer, file| {
        let xml = pacer.command().args(["shaper", "libvirt", "--config"]).arg(file).read()?;
        // The frequency is measured in each run. AppArmor refused the release's way to the image, the monitor and the
        // regions.
        const DIFFERENT: [&str; 9] = [
            "-freq",
            "<kernel>",
            "<initrd>",
            "'-chardev'",
            "'-mon'",
            "pacer-monitor",
            "'-object'",
            "mem-path",
            "ivshmem",
        ];
        let lines = xml.lines().filter(|line| !DIFFERENT.iter().any(|text| line.contains(text)));
        // Each line is a key, so that today's domain may have more.
        Ok(lines.map(|line| (line.trim(), true)).collect())
    })
}

/// Every provider edits this file, so any change to the packaged one stops each upgrade at a question from dpkg.
pub(crate) fn packaged_settings(release: Release) -> Result<()> {
    let released = fs::read_to_string(release.source()?.join("packaging/shaper.toml"))?;
    ensure!(released == include_str!("../../../packaging/shaper.toml"), "packaging/shaper.toml has changed");
    Ok(())
}
