//! A benchmark's result beside its target.

use std::fs;
use std::path::Path;

use anyhow::Result;
use serde::{Deserialize, Serialize};

/// A measured ratio that has a target.
#[derive(Debug, Serialize, Deserialize)]
pub struct Figure {
    /// What was measured.
    pub name: String,
    /// The ratio.
    pub value: f64,
    /// What it should reach.
    pub target: f64,
    more_is_better: bool,
}

impl Figure {
    /// A cost.
    pub fn at_most(name: impl Into<String>, value: f64, target: f64) -> Self {
        Self { name: name.into(), value, target, more_is_better: false }
    }

    /// A rate.
    pub fn at_least(name: impl Into<String>, value: f64, target: f64) -> Self {
        Self { more_is_better: true, ..Self::at_most(name, value, target) }
    }

    /// The speed as a share of the target's: 1 or more meets it.
    pub fn attainment(&self) -> f64 {
        if self.more_is_better { self.value / self.target } else { self.target / self.value }
    }

    /// Hands figures to another process, through a file.
    pub fn save(figures: &[Self], file: &Path) -> Result<()> {
        Ok(fs::write(file, serde_json::to_vec(figures)?)?)
    }

    /// Reads that file.
    pub fn load(file: &Path) -> Result<Vec<Self>> {
        Ok(serde_json::from_slice(&fs::read(file)?)?)
    }
}
