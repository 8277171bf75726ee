//! Objects in order of size, and ways to cut them into runs.

use std::ops::Range;

use anyhow::{Result, ensure};
use pacer_profiler::read::MAX_SIZE;
use serde::Serialize;

/// At least one object, smallest first.
///
/// A cut may fall among equal sizes, and then pads those after it more, so the most popular come first.
#[derive(Debug, PartialEq)]
pub struct Corpus {
    sizes: Vec<u64>,
    weights: Option<Vec<f64>>,
    paths: Option<Vec<String>>,
}

impl Corpus {
    /// Checks and sorts the columns of a table of objects.
    pub fn new(mut sizes: Vec<u64>, weights: Option<Vec<f64>>, paths: Option<Vec<String>>) -> Result<Self> {
        ensure!(!sizes.is_empty(), "there are no objects to cluster");
        let Ok(count) = u32::try_from(sizes.len()) else {
            anyhow::bail!("there are more than {} objects", u32::MAX);
        };
        ensure!(sizes.iter().all(|&size| size <= MAX_SIZE), "a size is above the limit of 256 TiB");
        ensure!(paths.as_ref().is_none_or(|paths| paths.len() == sizes.len()), "each size needs one path");
        if let Some(weights) = &weights {
            ensure!(weights.len() == sizes.len(), "{} weights for {count} sizes", weights.len());
            ensure!(weights.iter().all(|w| (0.0..=1e30).contains(w)), "weights must be from 0 to 1e30");
        }
        if weights.is_none() && paths.is_none() {
            sizes.sort_unstable();
            return Ok(Self { sizes, weights, paths });
        }

        let weight = |i: u32| weights.as_ref().map_or(1.0, |weights| weights[i as usize]);
        let path = |i: u32| paths.as_ref().map(|paths| &paths[i as usize]);
        let mut order: Vec<(u64, u32)> = sizes.into_iter().zip(0..count).collect();
        order.sort_unstable_by(|&(x, i), &(y, j)| {
            x.cmp(&y).then_with(|| weight(j).total_cmp(&weight(i))).then_with(|| path(i).cmp(&path(j)))
        });
        Ok(Self {
            sizes: order.iter().map(|&(size, _)| size).collect(),
            // Weights that are all zero say nothing about popularity.
            weights: weights.filter(|all| all.iter().any(|&w| w > 1e-30)).map(|all| arrange(all, &order)),
            paths: paths.map(|all| arrange(all, &order)),
        })
    }

    /// The sizes, in bytes.
    pub fn sizes(&self) -> &[u64] {
        &self.sizes
    }

    /// How often each object is fetched, if that is known.
    pub fn weights(&self) -> Option<&[f64]> {
        self.weights.as_deref()
    }

    /// Each object's percent-encoded path or its URL, if that is known.
    pub fn paths(&self) -> Option<&[String]> {
        self.paths.as_deref()
    }
}

fn arrange<T: Default>(mut column: Vec<T>, order: &[(u64, u32)]) -> Vec<T> {
    order.iter().map(|&(_, i)| std::mem::take(&mut column[i as usize])).collect()
}

/// A corpus cut into runs with distinct ceilings.
#[derive(Debug)]
pub struct Partition<'a> {
    corpus: &'a Corpus,
    /// Where each run starts, and then where the last one ends.
    cuts: Vec<u32>,
}

/// Objects that are all padded to one size.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Cluster {
    /// The size of its largest member.
    pub ceiling: u64,
    /// How many members it has.
    pub count: usize,
    /// Where they are in the corpus.
    #[serde(skip)]
    pub members: Range<usize>,
}

impl<'a> Partition<'a> {
    /// Cuts from the largest object down: `start_of` says where the run with a given end starts.
    /// Runs with one ceiling look alike to an observer, so they become one.
    pub(crate) fn from_top(corpus: &'a Corpus, start_of: impl Fn(usize) -> usize) -> Self {
        let sizes = corpus.sizes();
        let mut end = sizes.len();
        let mut cuts = vec![index(end)];
        while end > 0 {
            let start = start_of(end);
            if start == 0 || sizes[start - 1] != sizes[end - 1] {
                cuts.push(index(start));
            }
            end = start;
        }
        cuts.reverse();
        Self { corpus, cuts }
    }

    /// What was cut.
    pub fn corpus(&self) -> &'a Corpus {
        self.corpus
    }

    /// The clusters, lowest ceiling first.
    pub fn clusters(&self) -> impl ExactSizeIterator<Item = Cluster> {
        self.cuts.windows(2).map(|cut| {
            let members = cut[0] as usize..cut[1] as usize;
            Cluster { ceiling: self.corpus.sizes[members.end - 1], count: members.len(), members }
        })
    }
}

/// A position in a corpus, at half the memory.
pub(crate) fn index(position: usize) -> u32 {
    position.try_into().expect("a corpus has at most u32::MAX objects")
}
