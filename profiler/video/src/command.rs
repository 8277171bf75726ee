//! `pacer cluster`, for videos.

use std::path::Path;

use anyhow::{Result, ensure};
use pacer_profiler::{Output, write_file};

use crate::classes::Plan;
use crate::compare::{self, Method};
use crate::corpus::{Cluster, Corpus};
use crate::padding::Costs;
use crate::report::{Group, Point, Summary};
use crate::{Options, paper, read, search, twins};

/// Clusters a segment table or a folder of streams, writes the files that are wanted, and prints the result.
pub fn run(input: &Path, options: &Options, output: &Output) -> Result<()> {
    let Options { min_size, wire, .. } = *options;
    ensure!(min_size > 0, "--min-size must be at least 1");
    let corpus = read::corpus(input, options.map.is_some())?;
    let videos = corpus.videos.len();
    ensure!(
        min_size <= videos,
        "--min-size {min_size} is above the number of videos in {}; use at most {videos}, or add videos",
        input.display()
    );
    let costs = Costs::new(&corpus);
    let (paper, ours) = both(&costs, min_size);
    let mut plan = Plan::new(&corpus, &ours, &wire)?;
    Plan::notes(&corpus, &wire).for_each(|note| eprintln!("note: {note}"));
    let alone = options.map.as_ref().and_then(|_| plan.warn_if_alone(&corpus));
    for warning in twins::warning(&corpus, &ours, min_size).into_iter().chain(alone) {
        eprintln!("warning: {warning}");
    }
    if options.classes.is_some() && options.map.is_some() {
        pacer_profiler::shrink_default(&mut plan.classes, &mut plan.map);
    }
    if let Some(path) = &options.classes {
        write_file(path, wire.classes_file(&plan.classes).as_bytes())?;
    }
    if let Some(path) = &options.map {
        write_file(path, plan.map.text().as_bytes())?;
    }

    let mut comparison = vec![
        compare::clustered("Pacer", &corpus, &costs, &ours),
        compare::clustered("the paper's algorithm", &corpus, &costs, &paper),
    ];
    comparison.extend(compare::roundings(&corpus, &costs, wire.capacity()));
    let summary = Summary {
        clusters: ours.iter().map(|cluster| Group::new(&corpus, &costs, cluster)).collect(),
        videos,
        segments: costs.segments,
        min_size,
        padding: costs.mean(&ours),
        paper_padding: costs.mean(&paper),
        classes: plan.classes.len(),
        served: served(&corpus, &costs, &plan, wire.capacity()),
        comparison,
    };
    output.emit(&summary, || summary.text(), || summary.page(&curve(&costs, &summary)))
}

/// The paper's clusters, and ours.
fn both(costs: &Costs, min_size: usize) -> (Vec<Cluster>, Vec<Cluster>) {
    let paper = paper::cluster(costs, min_size);
    let ours = search::improve(costs, min_size, &paper);
    (paper, ours)
}

/// The classes as written: in whole cells, with room for headers.
fn served(corpus: &Corpus, costs: &Costs, plan: &Plan, capacity: u64) -> Method {
    let bytes = |cells: &Vec<u32>| cells.iter().map(|&cells| u64::from(cells) * capacity).collect();
    compare::judge(
        "Pacer, with headers, in cells",
        corpus,
        costs,
        &plan.cells.iter().map(bytes).collect::<Vec<_>>(),
    )
}

/// Padding at each power of two, at the size that was asked for, and in one cluster.
fn curve(costs: &Costs, summary: &Summary) -> Vec<Point> {
    let powers = (0..=summary.videos.ilog2()).map(|power| 1 << power);
    let mut sizes: Vec<usize> = powers.chain([summary.min_size, summary.videos]).collect();
    sizes.sort_unstable();
    sizes.dedup();
    let point = |min_size| {
        if min_size == summary.min_size {
            return Point { min_size, paper: summary.paper_padding, ours: summary.padding };
        }
        let (paper, ours) = both(costs, min_size);
        Point { min_size, paper: costs.mean(&paper), ours: costs.mean(&ours) }
    };
    sizes.into_iter().map(point).collect()
}
