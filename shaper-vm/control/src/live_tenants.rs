//! The tenants that were added live, in `tenants.toml` under the state directory.
//!
//! The file has the `[tenant.NAME]` tables of `shaper.toml`, and the same code reads both. A change is checked by
//! reading the text that would be written, so whatever was accepted can be read again.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result, anyhow, ensure};
use pacer_config::table::{Source, read_text};
use serde::Deserialize;
use tokio::sync::watch;
use toml::{Table, Value};
use tracing::error;

use crate::admin::live::Tables;
use crate::config::{Config, Origin};
use crate::run_dir::lock_directory;

const HEADER: &str = "# Written by `pacer tenant`. Edit it only while the shaper is stopped.\nversion = 1\n";

/// The file, before its settings are checked.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Saved {
    version: Option<u32>,
    #[serde(default)]
    tenant: BTreeMap<String, Table>,
}

#[derive(Clone)]
pub(crate) struct LiveTenants {
    path: PathBuf,
    /// Each tenant's name and settings, parents before their children.
    entries: Vec<(String, Value)>,
    /// What the file holds.
    saved: watch::Sender<Tables>,
    _lock: Rc<File>,
}

impl LiveTenants {
    /// Locks the state directory's list for this supervisor, and adds its tenants to `config`.
    pub(crate) fn open(config: Config) -> Result<(Self, Config)> {
        let lock = Rc::new(lock(&config.state_dir)?);
        let (path, text) = read(&config.state_dir)?;
        let config = config.with_tenants(Source { path: &path, text: &text }, Origin::Live)?;
        let document: Table = text.parse()?;
        let entries = (config.tenants.iter().filter(|tenant| tenant.origin == Origin::Live))
            .filter_map(|tenant| {
                let settings = document.values().find_map(|group| group.get(&tenant.name))?;
                Some((tenant.name.clone(), settings.clone()))
            })
            .collect();
        let opened = Self { path, entries, saved: watch::Sender::default(), _lock: lock };
        opened.publish();
        Ok((opened, config))
    }

    /// Like [`open`](Self::open), but leaves out each tenant that `config` makes invalid. A container's supervisor must start, or
    /// nobody could reach it to mend that tenant.
    pub(crate) fn open_valid(mut config: Config) -> Result<(Self, Config)> {
        let lock = Rc::new(lock(&config.state_dir)?);
        let (path, text) = read(&config.state_dir)?;
        let mut opened = Self { path, entries: Vec::new(), saved: watch::Sender::default(), _lock: lock };
        let saved: Saved =
            toml::from_str(&text).with_context(|| format!("cannot read {}", opened.path.display()))?;
        ensure!(
            saved.version.is_none_or(|version| version == 1),
            "{} is of a later release",
            opened.path.display()
        );
        let mut entries = Vec::from_iter(saved.tenant);
        entries.sort_by_key(|(_, settings)| settings.contains_key("parent"));
        for (name, settings) in entries {
            let next = opened.with(&name, settings.clone());
            match next.apply(config.clone()) {
                Ok(applied) => (opened, config) = (next, applied),
                Err(error) => error!(
                    "{error}; it is left out until it is added again, and had {}",
                    toml::Value::from(settings)
                ),
            }
        }
        opened.publish();
        Ok((opened, config))
    }

    pub(crate) fn saved(&self) -> watch::Receiver<Tables> {
        self.saved.subscribe()
    }

    pub(crate) fn contains(&self, name: &str) -> bool {
        self.entries.iter().any(|(other, _)| other == name)
    }

    /// With this tenant added, or changed.
    pub(crate) fn with(&self, name: &str, settings: Table) -> Self {
        let mut changed = self.without(name);
        changed.entries.push((name.into(), settings.into()));
        // A changed parent must still come before its children.
        if self.contains(name) {
            changed.entries.sort_by_key(|(_, settings)| settings.get("parent").is_some());
        }
        changed
    }

    pub(crate) fn without(&self, name: &str) -> Self {
        let mut changed = self.clone();
        changed.entries.retain(|(other, _)| other != name);
        changed
    }

    /// `config`, with these as its live tenants. An error names no line, since the text is in no file yet.
    pub(crate) fn apply(&self, mut config: Config) -> Result<Config> {
        config.tenants.retain(|tenant| tenant.origin == Origin::File);
        let source = Source { path: &self.path, text: &self.text()? };
        config.with_tenants(source, Origin::Live).map_err(|error| anyhow!(error.message))
    }

    /// Replaces the file. A crash at any point leaves the old one or the new, whole.
    pub(crate) fn save(&self) -> Result<()> {
        let (text, temporary) = (self.text()?, self.path.with_extension("toml.new"));
        let save = || {
            let mut file =
                File::options().write(true).create(true).truncate(true).mode(0o640).open(&temporary)?;
            file.write_all(text.as_bytes())?;
            file.sync_all()?;
            fs::rename(&temporary, &self.path)?;
            File::open(self.path.with_file_name("."))?.sync_all()
        };
        save().map(|()| self.publish()).with_context(|| format!("cannot write {}", self.path.display()))
    }

    fn publish(&self) {
        let table = |(name, settings): &(String, Value)| Some((name.clone(), settings.as_table()?.clone()));
        self.saved.send_replace(self.entries.iter().filter_map(table).collect());
    }

    fn text(&self) -> Result<String> {
        let mut text = HEADER.to_owned();
        // One at a time, because a table would sort them.
        for entry in &self.entries {
            let group = Table::from_iter([("tenant".into(), Table::from_iter([entry.clone()]).into())]);
            text = text + "\n" + &toml::to_string(&group)?;
        }
        Ok(text)
    }
}

/// `config` with its live tenants, whether or not a supervisor runs.
pub(crate) fn with_live_tenants(config: Config) -> Result<Config> {
    let (path, text) = read(&config.state_dir)?;
    Ok(config.with_tenants(Source { path: &path, text: &text }, Origin::Live)?)
}

/// The file's path, and its text, which is empty until a tenant is added.
fn read(directory: &Path) -> Result<(PathBuf, String)> {
    let path = directory.join("tenants.toml");
    let exists = path.try_exists().with_context(|| format!("cannot read {}", path.display()))?;
    let text = if exists { read_text(&path)? } else { String::new() };
    Ok((path, text))
}

fn lock(directory: &Path) -> Result<File> {
    let shown = directory.display();
    let lock = (DirBuilder::new().recursive(true).mode(0o750).create(directory))
        .and_then(|()| {
            File::options().append(true).create(true).mode(0o600).open(directory.join("tenants.lock"))
        })
        .with_context(|| format!("cannot write in {shown}; choose another `state_dir`"))?;
    lock_directory(&lock, directory, "state_dir").map(|()| lock)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tenant_that_new_settings_make_invalid_is_left_out_with_its_child() {
        let home = tempfile::tempdir().unwrap();
        let config = Config::parse("[shaper]\nepoch = '2ms'", &home.path().join("shaper.toml")).unwrap();
        let tenants = [("z", "interval = '1ms'"), ("a", "parent = 'z'"), ("y", ""), ("b", "parent = 'y'")];
        let tables = (1..)
            .zip(tenants)
            .map(|(port, (name, more))| format!("[tenant.{name}]\naddress6 = '::'\nport = {port}\n{more}\n"));
        fs::create_dir(&config.state_dir).unwrap();
        let text = [HEADER, &tables.collect::<String>()].concat();
        fs::write(config.state_dir.join("tenants.toml"), text).unwrap();

        assert!(LiveTenants::open(config.clone()).is_err());
        let (_, config) = LiveTenants::open_valid(config).unwrap();
        assert_eq!(Vec::from_iter(config.tenants.iter().map(|tenant| &tenant.name)), ["y", "b"]);
    }
}
