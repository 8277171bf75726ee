//! The audit's result, as JSON, as text and as a page.

use std::process::ExitCode;

use anyhow::Result;
use pacer_profiler::{Page, Plot};
use serde::Serialize;

use crate::classify::{self, Example, FOLDS};
use crate::dataset::Dataset;
use crate::features::percentile;
use crate::statistics::{self, Score};

/// A pass needs this many captures of each label, and enough in all to notice this much over chance.
const MIN_CAPTURES: usize = 20;
const MAX_THRESHOLD_OVER_CHANCE: f64 = 0.2;
const LISTED_FEATURES: usize = 5;

/// What an audit concludes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    /// The classifier did no better than chance.
    Pass,
    /// It did better.
    Leak,
    /// It did no better, but had too few captures for that to mean much.
    Inconclusive,
}

impl From<Verdict> for ExitCode {
    /// 1 is an error, and 2 a bad command line.
    fn from(verdict: Verdict) -> Self {
        match verdict {
            Verdict::Pass => Self::SUCCESS,
            Verdict::Leak => Self::from(3),
            Verdict::Inconclusive => Self::from(4),
        }
    }
}

/// The result of an audit.
#[derive(Debug, Serialize)]
pub struct Audit {
    version: u32,
    /// The conclusion.
    pub verdict: Verdict,
    #[serde(flatten)]
    score: Score,
    seed: u64,
    labels: Vec<String>,
    captures: Vec<usize>,
    confusion: Vec<Vec<u64>>,
    clues: Vec<Clue>,
    /// What may have misled it.
    pub warnings: Vec<String>,
}

/// A feature that differs between labels more than the others do.
#[derive(Debug, Serialize)]
struct Clue {
    feature: String,
    explained: f64,
    /// For each label.
    medians: Vec<i64>,
    #[serde(skip)]
    values: Vec<(f64, f64)>,
}

impl Audit {
    pub(crate) fn of(dataset: Dataset, false_alarm_rate: f64, seed: u64) -> Result<Self> {
        let examples: Vec<Example> = (dataset.samples.iter())
            .map(|sample| (sample.features.iter().map(|feature| feature.value).collect(), sample.label))
            .collect();
        let confusion = classify::confusion(&examples, dataset.labels.len(), seed)?;
        let (score, captures) = (Score::of(&confusion, false_alarm_rate), dataset.counts());
        let enough = captures.iter().all(|&count| count >= MIN_CAPTURES)
            && score.threshold - score.chance <= MAX_THRESHOLD_OVER_CHANCE + 1e-9;
        let verdict = match (score.beats_chance(), enough) {
            (true, _) => Verdict::Leak,
            (_, true) => Verdict::Pass,
            _ => Verdict::Inconclusive,
        };
        let clues = clues(&dataset, &examples);
        let Dataset { labels, warnings, .. } = dataset;
        Ok(Self { version: 1, verdict, score, seed, labels, captures, confusion, clues, warnings })
    }

    pub(crate) fn text(&self) -> String {
        let mut lines = vec![format!("{}.", self.headline())];
        lines.extend(self.findings());
        if self.verdict == Verdict::Leak {
            lines.push("\nThe features that differ most, and the range of their medians over labels:".into());
            lines.extend(self.clues.iter().map(|clue| format!("  {}: {}", clue.feature, clue.range())));
        }
        lines.extend(self.warnings.iter().map(|warning| format!("warning: {warning}")));
        lines.join("\n")
    }

    pub(crate) fn page(&self) -> Page {
        let page = self.findings().iter().fold(Page::new(self.headline()), Page::paragraph);
        let page =
            self.warnings.iter().fold(page, |page, warning| page.paragraph(format!("Warning: {warning}")));
        let page = page.heading("Confusion matrix");
        let page =
            page.matrix("Rows are true labels, and columns are guesses", &self.labels, &self.confusion);
        let Some(best) = self.clues.first() else { return page };
        let row = |clue: &Clue| vec![clue.feature.clone(), percent(clue.explained), clue.range()];
        let plot =
            Plot::new(&best.feature, "label, numbered as in the matrix", "distance from the median of all");
        page.heading("The features that differ most")
            .paragraph(
                "Even without a leak, some features come first by luck. The verdict does not rest on them.",
            )
            .table(&["feature", "variance between labels", "medians"], self.clues.iter().map(row).collect())
            .plot(&plot.dots("a capture; the outer 5% at each end are left out", best.values.clone()))
    }

    fn headline(&self) -> &'static str {
        match self.verdict {
            Verdict::Pass => "Pass: the classifier did no better than chance",
            Verdict::Leak => "Leak: the traffic tells the labels apart",
            Verdict::Inconclusive => "Inconclusive: too few captures to pass",
        }
    }

    fn findings(&self) -> Vec<String> {
        let Score { accuracy, chance, interval: [low, high], threshold, false_alarm_rate, .. } = self.score;
        let [accuracy, chance, low, high, threshold] = [accuracy, chance, low, high, threshold].map(percent);
        let [confidence, rate] =
            [1.0 - 2.0 * false_alarm_rate, false_alarm_rate].map(|share| (share * 1e8).round() / 1e6);
        let (captures, labels) = (self.captures.iter().sum::<usize>(), self.labels.len());
        let mut findings = vec![
            format!(
                "Balanced accuracy is {accuracy} ({confidence}% interval: {low} to {high}), and chance is {chance}."
            ),
            format!("It comes from {FOLDS}-fold cross-validation on {captures} captures of {labels} labels."),
            format!("The alarm sounds from {threshold}, which is set for a false-alarm rate of {rate}%."),
        ];
        if self.verdict == Verdict::Inconclusive {
            findings.push(format!(
                "A pass needs {MIN_CAPTURES} captures of each label, and an alarm within {} points of chance. \
                 Capture more: 50 of each will do at the default rate.",
                MAX_THRESHOLD_OVER_CHANCE * 100.0
            ));
        }
        findings
    }
}

impl Clue {
    fn range(&self) -> String {
        let [low, high] = [self.medians.iter().min(), self.medians.iter().max()].map(|end| end.unwrap_or(&0));
        format!("{low} to {high}")
    }
}

fn clues(dataset: &Dataset, examples: &[Example]) -> Vec<Clue> {
    let (features, labels) = (&dataset.samples[0].features, dataset.labels.len());
    let mut ranked: Vec<_> =
        (0..features.len()).map(|column| (statistics::explained(examples, labels, column), column)).collect();
    ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
    let clue = |(explained, column): (f64, usize)| {
        let of_label = |label: Option<usize>, percent| {
            let chosen = examples.iter().filter(|example| label.is_none_or(|label| label == example.1));
            let mut values: Vec<_> = chosen.map(|example| example.0[column]).collect();
            values.sort_unstable();
            percentile(&values, percent).unwrap_or_default()
        };
        let [low, middle, high] = [5, 50, 95].map(|percent| of_label(None, percent));
        let shown = examples.iter().filter(|example| (low..=high).contains(&example.0[column]));
        Clue {
            feature: features[column].name.to_string(),
            explained,
            medians: (0..labels).map(|label| of_label(Some(label), 50)).collect(),
            values: shown
                .map(|(values, label)| ((label + 1) as f64, values[column] as f64 - middle as f64))
                .collect(),
        }
    };
    ranked.into_iter().take(LISTED_FEATURES).filter(|&(explained, _)| explained > 0.0).map(clue).collect()
}

fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}
