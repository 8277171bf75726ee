//! A provider's commands to a running shaper, hosted or in a VM.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::pacer::Pacer;
use crate::process::CommandExt;

/// The means to send commands to one shaper.
pub struct Admin<'a> {
    /// The binary that sends them.
    pub pacer: &'a Pacer,
    /// The shaper's `shaper.toml`.
    pub file: PathBuf,
}

impl Admin<'_> {
    /// `pacer` with words that spaces separate, and this shaper's file.
    pub fn command(&self, words: &str) -> Command {
        let mut command = self.pacer.command();
        command.args(words.split(' ')).arg("--config").arg(&self.file);
        command
    }

    /// Runs that command, and returns what it prints.
    pub fn run(&self, words: &str) -> Result<String> {
        self.command(words).read()
    }

    /// What `pacer shaper status --json` prints.
    pub fn status(&self) -> Result<Value> {
        serde_json::from_str(&self.run("shaper status --json")?)
            .context("pacer shaper status printed no JSON")
    }

    /// Each tenant's part of the status.
    pub fn tenants(&self) -> Result<Vec<Value>> {
        serde_json::from_value(self.status()?["tenants"].take()).context("the status lists no tenants")
    }

    /// One tenant's, or null.
    pub fn tenant(&self, name: &str) -> Result<Value> {
        Ok(self.tenants()?.into_iter().find(|tenant| tenant["name"] == name).unwrap_or_default())
    }

    /// One of a tenant's public counters, such as `cells_sent`.
    pub fn traffic(&self, name: &str, counter: &str) -> Result<u64> {
        let tenant = self.tenant(name)?;
        tenant["traffic"][counter].as_u64().with_context(|| format!("{name} has no {counter}: {tenant}"))
    }

    /// The process of the hosted shaper, or of QEMU.
    pub fn shaper_pid(&self) -> Result<u32> {
        serde_json::from_value(self.status()?["pid"].take()).context("no shaper is running")
    }
}
