//! The audit's result, as JSON, as text and as a page.

use std::process::ExitCode;

use anyhow::Result;
use pacer_profiler::{Page, Plot};
use serde::Serialize;

use crate::classify::{self, Example, FOLDS};
use crate::dataset::Dataset;
use crate::exact::Imbalance;
use crate::features::percentile;
use crate::stages::{self, CLASSIFIER_SHARE, Difference, Findings, Sensitivity};
use crate::statistics::{self, Score};

/// A pass needs this many captures of each label, and enough in all to notice this much over chance.
const MIN_CAPTURES: usize = 20;
const MAX_THRESHOLD_OVER_CHANCE: f64 = 0.2;
const LISTED_FEATURES: usize = 5;

/// What an audit concludes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    /// Nothing told the labels apart.
    Pass,
    /// A test or the classifier did.
    Leak,
    /// Nothing did, but the captures are too few, or too empty, for that to mean much.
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
    #[serde(flatten)]
    pub(crate) findings: Findings,
    /// Why it is inconclusive.
    doubt: Option<String>,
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
        let (mut score, captures) = (Score::of(&confusion, false_alarm_rate), dataset.counts());
        let findings = stages::run(&dataset, false_alarm_rate);
        let alarm = Score::of(&confusion, false_alarm_rate * CLASSIFIER_SHARE);
        let (verdict, doubt) = match doubt(&dataset, &score, &findings) {
            _ if alarm.beats_chance() || !findings.differences.is_empty() => (Verdict::Leak, None),
            None => (Verdict::Pass, None),
            doubt => (Verdict::Inconclusive, doubt),
        };
        score.threshold = alarm.threshold;
        let clues = clues(&dataset, &examples);
        let Dataset { labels, warnings, .. } = dataset;
        Ok(Self {
            version: 1,
            verdict,
            score,
            seed,
            labels,
            captures,
            confusion,
            clues,
            findings,
            doubt,
            warnings,
        })
    }

    /// What `pacer audit` prints.
    pub fn text(&self) -> String {
        let mut lines = vec![format!("{}.", self.headline())];
        lines.extend(self.explanation());
        if self.verdict == Verdict::Leak {
            lines.push("\nThe features that differ most, and the range of their medians over labels:".into());
            lines.extend(self.clues.iter().map(|clue| format!("  {}: {}", clue.feature, clue.range())));
        }
        lines.extend(self.warnings.iter().map(|warning| format!("warning: {warning}")));
        lines.join("\n")
    }

    pub(crate) fn page(&self) -> Page {
        let page = self.explanation().iter().fold(Page::new(self.headline()), Page::paragraph);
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
            .paragraph("Even without a leak, some features come first by luck.")
            .table(&["feature", "variance between labels", "medians"], self.clues.iter().map(row).collect())
            .plot(&plot.dots("a capture; the outer 5% at each end are left out", best.values.clone()))
    }

    fn headline(&self) -> &'static str {
        match self.verdict {
            Verdict::Pass => "Pass: nothing told the labels apart",
            Verdict::Leak => "Leak: the traffic tells the labels apart",
            Verdict::Inconclusive => "Inconclusive: these captures cannot pass",
        }
    }

    fn explanation(&self) -> Vec<String> {
        let Score { accuracy, chance, interval: [low, high], threshold, false_alarm_rate, .. } = self.score;
        let [accuracy, chance, low, high, threshold] = [accuracy, chance, low, high, threshold].map(percent);
        let [confidence, rate] =
            [1.0 - 2.0 * false_alarm_rate, false_alarm_rate].map(|share| (share * 1e8).round() / 1e6);
        let (captures, labels) = (self.captures.iter().sum::<usize>(), self.labels.len());
        let Findings { differences, odd_shapes, sensitivity, .. } = &self.findings;
        if let Some(doubt) = &self.doubt {
            return vec![doubt.clone(), format!("There are {captures} captures of {labels} labels.")];
        }
        let mut lines = Vec::new();
        lines.extend(differences.iter().map(|Difference { property, imbalance }| {
            format!("In {}: {property} (p = {:.1e}).", tally(imbalance, &self.labels), imbalance.p_value)
        }));
        lines.extend([
            format!("Of {captures} captures of {labels} labels, {odd_shapes} have unusual sizes or counts."),
            format!(
                "A classifier's balanced accuracy is {accuracy} ({confidence}% interval: {low} to {high}) in \
                 {FOLDS}-fold cross-validation, and chance is {chance}."
            ),
            format!(
                "Its alarm sounds from {threshold}. All tests together have a false-alarm rate of {rate}%."
            ),
        ]);
        if self.verdict == Verdict::Pass {
            lines.push(smallest_leaks(sensitivity));
        }
        lines
    }
}

/// Why these captures could not pass.
fn doubt(dataset: &Dataset, score: &Score, findings: &Findings) -> Option<String> {
    let empty = dataset.samples.iter().filter(|sample| sample.shape.is_empty()).count();
    if 5 * empty > dataset.samples.len() {
        return Some(format!(
            "{empty} captures hold no data, only heartbeats or acknowledgements. Capture while the fetch runs, on the \
             tunnel's port."
        ));
    }
    if dataset.counts().iter().any(|&count| count < MIN_CAPTURES)
        || score.threshold - score.chance > MAX_THRESHOLD_OVER_CHANCE + 1e-9
    {
        return Some(format!(
            "They are too few. A pass needs {MIN_CAPTURES} of each label and 80 to 90 in all, or more at a lower \
             false-alarm rate. Capture 50 of each."
        ));
    }
    findings.suspect.map(|odd| {
        format!(
            "Sizes or counts are unusual in {}. That may be chance: capture more.",
            tally(&odd, &dataset.labels)
        )
    })
}

fn tally(
    &Imbalance { label, among_its: [hits, size], among_others: [others, rest], .. }: &Imbalance,
    labels: &[String],
) -> String {
    format!("{hits} of {size} captures of {:?}, and {others} of {rest} others", labels[label])
}

fn smallest_leaks(&Sensitivity { shape, timing, delay }: &Sensitivity) -> String {
    let leaks = [
        shape.map(|[hits, size]| format!("other sizes or counts in {hits} of its {size} captures")),
        timing.map(|[hits, size]| format!("a clear delay in {hits} of {size}")),
        delay.map(|delay| format!("a response that is always {:.1} µs later", delay as f64 / 1e3)),
    ];
    let leaks: Vec<_> = leaks.into_iter().flatten().collect();
    format!(
        "The smallest leaks that it could have seen in one label: {}. For smaller ones, capture more.",
        leaks.join("; ")
    )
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
