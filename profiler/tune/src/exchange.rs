//! An exchange class for each size, for a site whose files are fetched one at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, BufReader};
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Parser;
use pacer_abi::{Class, Exchange, MICROS, MILLIS, Name, Nanos, Schedule};
use pacer_config::{ClassSet, Map};
use pacer_profiler::read::decode_path;
use pacer_schedule::{ClassesFile, Model, Profile, Recipe, Recording, capacity_of};

use crate::command::Goal;
use crate::http;
use crate::replay::nanos;
use crate::site::{Resource, Site};
use crate::trial::{self, Fetching};
use crate::tunnel::{Launcher, private_dir};

/// A response may be this much later than in the recording, since a server in use is busier than one that is being tuned.
const HEADROOM: Nanos = 20 * MILLIS;
/// Room beyond the largest head, for a cookie or a longer date. The least room is `pacer cluster`'s default.
const MORE_HEADER_BYTES: u64 = 512;
const LEAST_HEADER_BYTES: u64 = 1024;
/// The recording has twice the responses that the overrun rate needs, within these limits.
const RECORDED: [u64; 2] = [100, 2000];

/// Without compression, which makes the largest responses.
pub(crate) const FETCHING: Fetching = Fetching { connections: 1, encoding: None, limit: u64::MAX };

/// The site's files, each once: a page may name a listed file under another query.
pub(crate) fn files(site: &Site) -> Vec<&Resource> {
    let listed: BTreeSet<_> =
        site.served().filter(|file| file.is_listed).map(|file| file.url.path()).collect();
    site.served().filter(|file| file.is_listed || !listed.contains(file.url.path())).collect()
}

/// Clusters the files, records some of them through a tunnel, and fits the times to that.
pub(crate) fn fit(site: &Site, launcher: Launcher<'_>, goal: &Goal) -> Result<(ClassSet, Map)> {
    let files = files(site);
    let (clustered, map) = cluster(&files, goal)?;
    let timed = record(site, &files, &clustered, &map, launcher, goal)?;

    // A rate that lets a few responses be late must not let one slow file be late every time. This goes by a class's cells,
    // because `default` must stay like the smallest class.
    let cells: BTreeMap<_, _> =
        clustered.classes.iter().filter_map(|class| Some((class.name, as_exchange(class)?.cells))).collect();
    let mut slowest = BTreeMap::<u32, Nanos>::new();
    for file in &files {
        let wait = slowest.entry(cells[&class_of(&map, file)]).or_default();
        *wait = nanos(file.wait).max(*wait);
    }
    let mut classes = clustered;
    for (class, timed) in classes.classes.iter_mut().zip(timed.classes) {
        if let (Schedule::Exchange(own), Schedule::Exchange(timed)) = (&mut class.schedule, timed.schedule) {
            // Real clients send longer requests than this one, so those keep their slots.
            let Exchange { delay, spacing, cells, indicator_at, .. } = timed;
            let least = slowest.get(&own.cells).map_or(0, |wait| wait + HEADROOM);
            let delay = delay.max(least).next_multiple_of(MILLIS);
            *own = Exchange { delay, spacing, cells, indicator_at, ..*own };
        }
    }
    Ok((classes, map))
}

/// The class that a server with this map gives a file.
pub(crate) fn class_of(map: &Map, file: &Resource) -> Name {
    map.get(http::target(&file.url).as_bytes()).or(map.fallback()).unwrap_or(Name::DEFAULT)
}

/// Runs `pacer cluster` on the sizes that the back end sent, with a delay that is ample for a recording.
fn cluster(files: &[&Resource], goal: &Goal) -> Result<(ClassSet, Map)> {
    #[derive(Parser)]
    struct Cluster {
        #[command(flatten)]
        args: pacer_cluster::command::Args,
    }

    let dir = private_dir()?;
    let [sizes, classes, map] = ["sizes.csv", "classes.toml", "site.map"].map(|name| dir.path().join(name));
    let copies = copies(files);
    // A target has no quotes: they are percent-encoded.
    let rows = copies.iter().map(|((bytes, _), targets)| format!("\"{}\",{bytes}\n", targets[0]));
    fs::write(&sizes, rows.fold(String::from("path,bytes\n"), |table, row| table + &row))?;

    let head =
        files.iter().map(|file| file.head_bytes + MORE_HEADER_BYTES).fold(LEAST_HEADER_BYTES, u64::max);
    let delay = files.iter().map(|file| 2 * nanos(file.wait) + 2 * HEADROOM).max().unwrap_or(0);
    let spacing = goal.least_spacing(capacity_of(goal.cell_size)).next_multiple_of(MICROS);
    let Cluster { args } = Cluster::try_parse_from([
        "cluster".into(),
        sizes.display().to_string(),
        format!("--classes={}", classes.display()),
        format!("--map={}", map.display()),
        format!("--min-size={}", goal.min_size.min(copies.len())),
        format!("--header-bytes={head}"),
        format!("--delay={delay}ns"),
        format!("--spacing={spacing}ns"),
        format!("--cell-size={}", goal.cell_size),
        "--keep-query".into(),
    ])?;
    pacer_cluster::command::documents(&args, io::sink()).context("cannot cluster the files")?;
    let mut map = Map::load(&map)?;
    for targets in copies.values() {
        let class =
            map.get(targets[0].as_bytes()).with_context(|| format!("the map lacks {}", targets[0]))?;
        for target in &targets[1..] {
            map.insert(&decode_path(target)?, class);
        }
    }
    Ok((ClassSet::load(classes)?, map))
}

/// The targets that have each size and content. Copies do not hide each other, so only one of them is clustered.
fn copies<'a>(files: &[&'a Resource]) -> BTreeMap<(u64, u64), Vec<&'a str>> {
    // A map knows no hosts, so a target counts with its largest response.
    let mut contents = BTreeMap::new();
    for file in files {
        let content = contents.entry(http::target(&file.url)).or_default();
        *content = (file.largest_body(), file.digest).max(*content);
    }
    let mut copies = BTreeMap::<_, Vec<_>>::new();
    contents.into_iter().for_each(|(target, content)| copies.entry(content).or_default().push(target));
    copies
}

/// The classes as `pacer profile` fits them to a recording of files of all sizes.
fn record(
    site: &Site,
    files: &[&Resource],
    classes: &ClassSet,
    map: &Map,
    launcher: Launcher<'_>,
    goal: &Goal,
) -> Result<ClassSet> {
    let mut patient = classes.clone();
    for class in &mut patient.classes {
        if let Schedule::Exchange(schedule) = &mut class.schedule {
            schedule.extend = Some(u32::MAX);
        }
    }
    let mut file = ClassesFile::parse(&patient.classes_toml(), "the clustered classes")?;
    file.set("shaper", "cell_size", i64::try_from(goal.cell_size)?);

    let mut by_time = files.to_vec();
    by_time.sort_by_key(|file| file.time);
    let count = usize::try_from((2_000_000 / goal.overruns_ppm).clamp(RECORDED[0], RECORDED[1]))?;
    let mut sample: Vec<_> =
        (0..count).map(|step| by_time[step * (by_time.len() - 1) / (count - 1)]).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut sample);

    let dir = private_dir()?;
    let log = dir.path().join("site.log");
    let tunnels = launcher.start(&file, Some(&map.text()), Some(&log))?;
    trial::fetch_all(site, &sample, &tunnels, &FETCHING)?;
    // The log shows an exchange as whole once its connection has closed.
    tunnels
        .clients
        .iter()
        .try_for_each(|tunnel| tunnel.tap.wait_for_quiet(Duration::from_nanos(HEADROOM)))?;
    tunnels.stop()?;

    let (recording, server) = Recording::read_with_server(BufReader::new(File::open(log)?), |_| {})?;
    let model = Model { capacity: recording.header.capacity, lead: HEADROOM };
    let goal = pacer_schedule::Goal::new(model, goal.overruns_ppm, goal.least_spacing(model.capacity));
    Ok(Profile::with_classes(&recording, &server, Recipe::Replay, &goal)
        .context("cannot fit the recorded responses")?
        .1)
}

/// The schedule of a class that the map names.
pub(crate) fn schedule(classes: &ClassSet, name: Name) -> Result<Exchange> {
    let class = classes.iter().find(|(class, _)| class.name == name);
    class.and_then(|(class, options)| as_exchange(&options.flatten(class))).with_context(|| {
        format!("the map names `{name}`, which is no exchange class; undo that change, or give another --out")
    })
}

fn as_exchange(class: &Class) -> Option<Exchange> {
    match class.schedule {
        Schedule::Exchange(schedule) => Some(schedule),
        Schedule::Steady(_) => None,
    }
}

/// A silence that no exchange in this class has in it.
pub(crate) fn gap(class: &Exchange) -> Duration {
    Duration::from_nanos(class.delay + 2 * class.spacing + 100 * MILLIS)
}
