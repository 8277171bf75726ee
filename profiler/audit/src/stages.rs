//! The tests that come before the classifier: shapes, then the features that matter most, then all of them.
//!
//! Each stage gets a fixed share of the false-alarm rate, and divides it equally among its tests (Bonferroni). The shares
//! and the classifier's add up to 1, so the audit as a whole keeps to the rate.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::dataset::Dataset;
use crate::exact::{self, Imbalance, Labels};
use crate::features::{ABSENT, RESPONSE_DELAY, Shape};

const SHAPE_SHARE: f64 = 0.2;
const KEY_SHARE: f64 = 0.3;
const REST_SHARE: f64 = 0.25;
pub(crate) const CLASSIFIER_SHARE: f64 = 1.0 - SHAPE_SHARE - KEY_SHARE - REST_SHARE;

/// Odd shapes that go with a label forbid a pass from this p-value on, and from the second if no other label has any.
const SUSPICION: [f64; 2] = [0.01, 0.05];
const LISTED_DIFFERENCES: usize = 5;

/// A property that goes with a label.
#[derive(Debug, Serialize)]
pub(crate) struct Difference {
    pub(crate) property: String,
    #[serde(flatten)]
    pub(crate) imbalance: Imbalance,
}

/// The smallest leaks that the tests would have found in the rarest label. `None` means that no leak is large enough.
#[derive(Debug, Serialize)]
pub(crate) struct Sensitivity {
    /// In so many of so many captures: other counts or sizes.
    pub(crate) shape: Option<[u64; 2]>,
    /// Likewise, a delay that stands clear of the noise.
    pub(crate) timing: Option<[u64; 2]>,
    /// In all of them: a response that is this many nanoseconds later.
    pub(crate) delay: Option<i64>,
}

#[derive(Debug, Serialize)]
pub(crate) struct Findings {
    /// The strongest first. Their p-values are corrected for every test of the audit.
    pub(crate) differences: Vec<Difference>,
    /// Captures whose counts or sizes are not the usual ones.
    pub(crate) odd_shapes: usize,
    /// Set if those seem to go with a label, but are too few to report a leak.
    #[serde(skip)]
    pub(crate) suspect: Option<Imbalance>,
    pub(crate) sensitivity: Sensitivity,
}

pub(crate) fn run(dataset: &Dataset, false_alarm_rate: f64) -> Findings {
    let samples = &dataset.samples;
    let labels = Labels::new(samples.iter().map(|sample| sample.label).collect(), dataset.labels.len());
    let mut differences = Vec::new();
    let mut judge = |property: String, found: Imbalance, share: f64| {
        let imbalance = Imbalance { p_value: found.p_value / share, ..found };
        if imbalance.p_value <= false_alarm_rate {
            differences.push(Difference { property, imbalance });
        }
    };

    let usual = usual_shape(samples.iter().map(|sample| &sample.shape));
    let odd: Vec<_> = samples.iter().map(|sample| !sample.shape.resembles(usual)).collect();
    let shapes = labels.test(&odd);
    judge(format!("not the usual {usual}"), shapes, SHAPE_SHARE);

    let names: Vec<_> = samples[0].features.iter().map(|feature| feature.name).collect();
    let values =
        |column: usize| samples.iter().map(|sample| sample.features[column].value).collect::<Vec<_>>();
    let [key_share, _] = [(true, KEY_SHARE), (false, REST_SHARE)].map(|(is_key, share)| {
        let columns = (0..names.len()).filter(|&column| names[column].is_key() == is_key);
        let splits = exact::splits(columns.map(|column| (column, values(column))));
        let share = share / splits.len().max(1) as f64;
        for split in splits {
            judge(names[split.column].is_over(split.cut), labels.test(&split.marked), share);
        }
        share
    });

    differences.sort_by(|a, b| a.imbalance.p_value.total_cmp(&b.imbalance.p_value));
    differences.truncate(LISTED_DIFFERENCES);
    // A leak would make more features vary, and so add tests.
    let (level, delay) =
        (false_alarm_rate * key_share / 2.0, names.iter().position(|&name| name == RESPONSE_DELAY));
    Findings {
        differences,
        odd_shapes: odd.iter().filter(|&&odd| odd).count(),
        suspect: Some(shapes)
            .filter(|shapes| shapes.p_value <= SUSPICION[usize::from(shapes.among_others[0] == 0)]),
        sensitivity: Sensitivity {
            shape: labels.fewest_visible(false_alarm_rate * SHAPE_SHARE),
            timing: labels.fewest_visible(level),
            delay: (delay
                .map(values)
                .filter(|delays| 2 * delays.iter().filter(|&&delay| delay == ABSENT).count() < delays.len()))
            .and_then(|delays| labels.least_visible_shift(&delays, level)),
        },
    }
}

/// The commonest of all labels together.
fn usual_shape<'a>(shapes: impl Iterator<Item = &'a Shape>) -> &'a Shape {
    let mut counts = BTreeMap::<_, usize>::new();
    shapes.for_each(|shape| *counts.entry(shape).or_default() += 1);
    counts.into_iter().rev().max_by_key(|&(_, count)| count).expect("there are captures").0
}
