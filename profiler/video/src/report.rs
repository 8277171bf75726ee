//! The result as JSON, as text and as a page.

use std::fmt::Write;

use pacer_profiler::{Page, Plot};
use serde::Serialize;

use crate::compare::Method;
use crate::corpus::Corpus;
use crate::padding::Costs;

const COLUMNS: [&str; 5] = ["method", "mean padding", "extra bytes", "smallest crowd", "left alone"];

#[derive(Serialize)]
pub(crate) struct Summary {
    pub clusters: Vec<Group>,
    pub videos: usize,
    pub segments: usize,
    pub min_size: usize,
    pub padding: f64,
    pub paper_padding: f64,
    pub classes: usize,
    pub served: Method,
    pub comparison: Vec<Method>,
}

#[derive(Serialize)]
pub(crate) struct Group {
    /// The largest of `ceilings`.
    ceiling: u64,
    count: usize,
    padding: f64,
    videos: Vec<String>,
    /// For each bitrate, the ceiling of each segment.
    ceilings: Vec<Vec<u64>>,
}

/// The padding at one minimum size.
pub(crate) struct Point {
    pub min_size: usize,
    pub paper: f64,
    pub ours: f64,
}

impl Group {
    pub(crate) fn new(corpus: &Corpus, costs: &Costs, cluster: &[usize]) -> Self {
        let ceilings = corpus.ceilings(cluster);
        let videos = || cluster.iter().map(|&video| &corpus.videos[video]);
        Self {
            ceiling: ceilings.iter().copied().max().unwrap_or(0),
            count: cluster.len(),
            padding: costs.of(cluster) / videos().map(|video| video.segments().count()).sum::<usize>() as f64,
            videos: videos().map(|video| video.name.clone()).collect(),
            ceilings: corpus.rungs.iter().map(|rung| ceilings[rung.clone()].to_vec()).collect(),
        }
    }
}

impl Summary {
    pub(crate) fn text(&self) -> String {
        let mut text = format!("{}\n\n", self.headline());
        for [method, padding, bytes, smallest, alone] in
            [COLUMNS.map(String::from)].into_iter().chain(self.rows())
        {
            let _ = writeln!(text, "{method:<30}{padding:>13}{bytes:>13}{smallest:>16}{alone:>12}");
        }
        text + &self.warning().map_or(String::new(), |warning| format!("\n{warning}"))
    }

    pub(crate) fn page(&self, curve: &[Point]) -> Page {
        let line = |padding: fn(&Point) -> f64| {
            curve.iter().map(|point| (point.min_size as f64, 100.0 * padding(point))).collect()
        };
        let mut plot = Plot::new("Padding against privacy", "fewest videos in a cluster", "mean padding (%)")
            .log_x()
            .line("Pacer", line(|point| point.ours))
            .line("the paper's algorithm", line(|point| point.paper));
        for method in self.comparison.iter().skip(2) {
            plot = plot.dots(method.name, vec![(method.smallest as f64, 100.0 * method.padding)]);
        }
        let clusters = self.clusters.iter().map(|group| {
            vec![
                group.videos.join(", "),
                group.count.to_string(),
                group.ceiling.to_string(),
                percent(group.padding),
            ]
        });
        let page = Page::new("Video clusters").paragraph(self.headline());
        self.warning()
            .into_iter()
            .fold(page, Page::paragraph)
            .plot(&plot)
            .heading("Against other methods")
            .paragraph("A crowd is a set of videos that look the same when played to the end.")
            .table(&COLUMNS, self.rows().map(Vec::from).collect())
            .heading("Clusters")
            .table(&["videos", "count", "largest segment (bytes)", "mean padding"], clusters.collect())
    }

    fn headline(&self) -> String {
        format!(
            "Videos: {}. Segments: {}. Clusters of at least {}: {}. Classes: {}.",
            self.videos,
            self.segments,
            self.min_size,
            self.clusters.len(),
            self.classes
        )
    }

    fn warning(&self) -> Option<String> {
        (self.served.smallest < self.min_size).then(|| {
            format!(
                "Warning: some clusters mix lengths or bitrates, and classes do not hide how many segments a \
                 player fetches. Played to the end, a video can be narrowed down to {}, not {}. Give the videos \
                 of a cluster equal numbers of segments, or use a steady class.",
                self.served.smallest, self.min_size
            )
        })
    }

    fn rows(&self) -> impl Iterator<Item = [String; 5]> {
        self.comparison.iter().chain([&self.served]).map(|method| {
            let (smallest, alone) = (method.smallest.to_string(), method.alone.to_string());
            [method.name.into(), percent(method.padding), percent(method.byte_overhead), smallest, alone]
        })
    }
}

fn percent(share: f64) -> String {
    format!("{:.2}%", 100.0 * share)
}
