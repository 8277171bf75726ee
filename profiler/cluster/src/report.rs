//! The result as JSON, as text and as a page.

use std::fmt::Write;

use anyhow::Result;
use pacer_profiler::{Page, Plot, progress};
use serde::{Serialize, Serializer};

use crate::compare::Score;
use crate::{Objective, Partition, least_padding};

/// The most clusters that a page lists.
const LISTED: usize = 40;
/// The most points in a plot of the objects.
const PLOTTED: usize = 1000;

#[derive(Serialize)]
pub(crate) struct Summary<'a> {
    pub version: u32,
    pub objects: usize,
    pub min_size: Option<usize>,
    pub objective: Option<Objective>,
    pub max_factor: Option<f64>,
    pub class_count: Option<usize>,
    #[serde(flatten)]
    pub score: Score,
    pub comparison: [Score; 3],
    #[serde(serialize_with = "each_cluster")]
    pub clusters: &'a Partition<'a>,
}

fn each_cluster<S: Serializer>(partition: &&Partition<'_>, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(partition.clusters())
}

impl Summary<'_> {
    pub(crate) fn text(&self) -> String {
        let (head, mut rows) = self.comparison();
        rows.insert(0, head.iter().map(|&name| name.to_owned()).collect());
        let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
        let mut text = format!("{}\n\n", self.headline());
        for row in &rows {
            let _ = write!(text, "{:<1$}", row[0], width(0));
            for (column, cell) in row.iter().enumerate().skip(1) {
                let _ = write!(text, "  {cell:>0$}", width(column));
            }
            text.push('\n');
        }
        let _ = match self.class_count {
            Some(count) => writeln!(text, "\nIn whole cells they make {count} classes, with `default`."),
            None => {
                writeln!(text, "\n--json lists the clusters; --classes and --map write them for a server.")
            }
        };
        text
    }

    pub(crate) fn page(&self, objective: Objective) -> Result<Page> {
        let (head, rows) = self.comparison();
        let sizes = self.clusters.corpus().sizes();
        let skipped = self.score.cluster_count.saturating_sub(LISTED);
        let listed = self.clusters.clusters().skip(skipped).map(|cluster| {
            let smallest = sizes[cluster.members.start];
            vec![cluster.ceiling.to_string(), smallest.to_string(), cluster.count.to_string()]
        });
        Ok(Page::new("Size classes")
            .paragraph(self.headline())
            .table(&head, rows)
            .paragraph("An object that is alone in its cluster is identified by its padded size.")
            .heading("Padding against privacy")
            .plot(&self.frontier(objective)?)
            .paragraph("Lower and further right is better. A scheme with no padding at all is not drawn.")
            .heading("The clusters")
            .plot(&self.staircase())
            .paragraph(format!("The {} with the highest ceilings:", self.score.cluster_count - skipped))
            .table(&["ceiling, bytes", "smallest member, bytes", "objects"], listed.collect()))
    }

    fn headline(&self) -> String {
        let Score { cluster_count, smallest_cluster, mean_relative_padding, leak_bits, .. } = self.score;
        let plural = |count: usize| if count == 1 { "" } else { "s" };
        format!(
            "{} object{} in {cluster_count} cluster{} of at least {smallest_cluster}: mean relative padding \
             {:.6}%.\nA padded size tells at most {leak_bits:.2} bits.",
            self.objects,
            plural(self.objects),
            plural(cluster_count),
            100.0 * mean_relative_padding,
        )
    }

    fn comparison(&self) -> (Vec<&'static str>, Vec<Vec<String>>) {
        let mut head = vec!["scheme", "clusters", "smallest", "alone", "mean padding", "worst", "bytes"];
        if self.score.popularity_padding.is_some() {
            head.extend(["by popularity", "traffic"]);
        }
        let row = |score: &Score| {
            let counts = [score.cluster_count, score.smallest_cluster, score.alone].map(|n| n.to_string());
            let paddings = [score.mean_relative_padding, score.max_relative_padding, score.byte_overhead]
                .into_iter()
                .chain(score.popularity_padding)
                .chain(score.traffic_overhead)
                .map(|fraction| format!("{:.2}%", 100.0 * fraction));
            [score.scheme.to_owned()].into_iter().chain(counts).chain(paddings).collect()
        };
        (head, [&self.score].into_iter().chain(&self.comparison).map(row).collect())
    }

    /// The optimum at each power of two, and a dot for each scheme.
    fn frontier(&self, objective: Objective) -> Result<Plot> {
        let point = |min_size: usize, score: &Score| {
            score.padding(objective).filter(|&padding| padding > 0.0).map(|p| (min_size as f64, 100.0 * p))
        };
        let steps = self.objects.ilog2();
        let bar = progress("plotting", u64::from(steps) * self.objects as u64);
        let mut curve = Vec::new();
        for min_size in (1..=steps).map(|step| 1 << step) {
            let partition = least_padding(self.clusters.corpus(), min_size, objective, &bar)?;
            curve.extend(point(min_size, &Score::of(&partition)));
        }
        let measure = match objective {
            Objective::Relative => "mean padding of an object, %",
            Objective::Popularity => "mean padding of a request, %",
            Objective::Bytes => "padding of all bytes, %",
            Objective::Traffic => "padding of all traffic, %",
        };
        let plot = Plot::new("The cost of hiding in a crowd", "objects in the smallest cluster", measure);
        let plot = plot.log_x().log_y().line("least padding", curve);
        Ok([&self.score].into_iter().chain(&self.comparison).fold(plot, |plot, score| {
            plot.dots(score.scheme, point(score.smallest_cluster, score).into_iter().collect())
        }))
    }

    fn staircase(&self) -> Plot {
        let sizes = self.clusters.corpus().sizes();
        let stride = self.objects.div_ceil(PLOTTED);
        let (mut real, mut padded) = (Vec::new(), Vec::new());
        for cluster in self.clusters.clusters() {
            for i in cluster.members.filter(|&i| i.is_multiple_of(stride) || i + 1 == self.objects) {
                real.push(((i + 1) as f64, sizes[i].max(1) as f64));
                padded.push(((i + 1) as f64, cluster.ceiling.max(1) as f64));
            }
        }
        let plot = Plot::new("Sizes before and after padding", "objects, smallest first", "bytes");
        plot.log_y().line("size", real).steps("ceiling", padded)
    }
}
