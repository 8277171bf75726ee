//! `pacer cluster`.

use std::io::{self, BufWriter, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use pacer_profiler::read::{self, Aliases};
use pacer_profiler::{
    Output, Wire, ignore_broken_pipe, progress, refuse_overwrite, refuse_same_file, warn_if_alone, write_file,
};

use crate::compare::Score;
use crate::report::Summary;
use crate::{Corpus, Factor, Objective, Partition, classes, fewest_clusters, least_padding};

/// The command's arguments.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// A directory, a list of sizes, a CSV, an access log or a HAR file; `-` is standard input
    input: PathBuf,
    /// The fewest objects in a cluster
    #[arg(long, value_name = "K", default_value_t = 8)]
    #[arg(value_parser = clap::builder::RangedU64ValueParser::<usize>::new().range(1..))]
    min_size: usize,
    /// Instead, make the fewest clusters in which no object grows more than F times
    #[arg(long, value_name = "F", conflicts_with_all = ["min_size", "objective"])]
    max_factor: Option<Factor>,
    /// What to make least [default: relative, or popularity if weights are named]
    #[arg(long, visible_alias = "by")]
    objective: Option<Objective>,
    /// Read the input as videos: a segment table, or a DASH or HLS folder [default: if it looks like one]
    #[arg(long)]
    videos: bool,
    /// Read it as separate objects, even if it looks like videos
    #[arg(long, conflicts_with = "videos")]
    documents: bool,
    /// Write the classes, for `pacer serve --classes`
    #[arg(long, value_name = "FILE")]
    classes: Option<PathBuf>,
    /// Write each path's class, for `pacer serve --map`
    #[arg(long, value_name = "FILE")]
    map: Option<PathBuf>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    reading: read::Options,
    #[command(flatten)]
    wire: Wire,
}

/// Runs the command.
pub fn run(args: Args) -> Result<ExitCode> {
    let outputs = [&args.classes, &args.map, &args.output.report];
    refuse_same_file(outputs)?;
    for input in args.reading.weights.iter().chain([&args.input]) {
        refuse_overwrite(input, outputs)?;
    }
    if args.videos || !args.documents && pacer_video::recognises(&args.input) {
        videos(args)?;
    } else {
        documents(&args, io::stdout().lock())?;
    }
    Ok(ExitCode::SUCCESS)
}

fn videos(args: Args) -> Result<()> {
    ensure!(
        args.max_factor.is_none() && args.objective.is_none() && args.reading == read::Options::default(),
        "videos are clustered by --min-size alone; drop the options for documents, or add --documents"
    );
    let options = pacer_video::Options {
        min_size: args.min_size,
        classes: args.classes,
        map: args.map,
        wire: args.wire,
    };
    pacer_video::command::run(&args.input, &options, &args.output)
}

/// Clusters documents, writes the files that `args` names, and prints the result to `out`.
pub fn documents(args: &Args, out: impl Write) -> Result<()> {
    let mut objects = read::objects(&args.input, &args.reading)?;
    let aliases = Aliases::take(&mut objects, &args.input, &args.reading)?;
    let read::Objects { sizes, weights, paths, undecodable, mut notes } = objects;
    if let Some(manifest) = paths.iter().find(|path| !args.documents && pacer_video::is_manifest(path)) {
        notes.push(format!(
            "{manifest:?} is a video's manifest, but each file was clustered by itself, so a video's sequence of \
             sizes still identifies it; give the site's folder with --videos"
        ));
    }
    if let (Some(problem), Some(_)) = (undecodable, &args.map) {
        bail!(problem);
    }
    let corpus =
        Corpus::new(sizes, (!weights.is_empty()).then_some(weights), (!paths.is_empty()).then_some(paths))
            .with_context(|| args.input.display().to_string())?;
    notes.iter().for_each(|note| eprintln!("note: {note}"));

    let weighted = args.reading.weights.is_some() || args.reading.weight_column.is_some();
    let objective =
        args.objective.unwrap_or(if weighted { Objective::Popularity } else { Objective::Relative });
    let objects = corpus.sizes().len();
    let partition = match args.max_factor {
        Some(factor) => fewest_clusters(&corpus, factor),
        None => least_padding(&corpus, args.min_size, objective, &progress("clustering", objects as u64))?,
    };
    let summary = Summary {
        version: 1,
        objects,
        min_size: args.max_factor.is_none().then_some(args.min_size),
        objective: args.max_factor.is_none().then_some(objective),
        max_factor: args.max_factor.map(Factor::approximate),
        class_count: write_configuration(args, &partition, &aliases)?,
        score: Score::of(&partition),
        comparison: Score::of_rules(&corpus, args.wire.capacity()),
        clusters: &partition,
    };
    if let Some(path) = &args.output.report {
        write_file(path, summary.page(objective)?.html().as_bytes())?;
    }
    ignore_broken_pipe(print(&summary, args.output.json, out)).context("cannot print the result")
}

/// Writes neither file unless both can be made. Returns the number of classes, if any were wanted.
fn write_configuration(args: &Args, partition: &Partition<'_>, aliases: &Aliases) -> Result<Option<usize>> {
    if args.classes.is_none() && args.map.is_none() {
        return Ok(None);
    }
    let mut classes = classes::classes(&args.wire, partition)?;
    if let Some(path) = &args.map {
        let mut map = classes::map(&args.wire, partition)?;
        if let Some(warning) = warn_if_alone(&map, |path| path) {
            eprintln!("warning: {warning}; a --min-size of 2 or more hides each");
        }
        aliases.add_to(&mut map)?;
        if args.classes.is_some() {
            pacer_profiler::shrink_default(&mut classes, &mut map);
        }
        write_file(path, map.text().as_bytes())?;
    }
    if let Some(path) = &args.classes {
        write_file(path, args.wire.classes_file(&classes).as_bytes())?;
    }
    Ok(Some(classes.len()))
}

/// JSON is streamed: millions of clusters would take more memory as text than all else together.
fn print(summary: &Summary<'_>, json: bool, out: impl Write) -> io::Result<()> {
    let mut out = BufWriter::with_capacity(1 << 16, out);
    if json {
        serde_json::to_writer(&mut out, summary)?;
        writeln!(out)?;
    } else {
        out.write_all(summary.text().as_bytes())?;
    }
    out.flush()
}
