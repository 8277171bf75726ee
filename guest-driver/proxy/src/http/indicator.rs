//! Turns paths and headers into traffic indicators.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use anyhow::{Result, bail, ensure};
use pacer_abi::{Class, Name};
use pacer_config::Map;
use pacer_user::Stream;
use tracing::warn;

use super::parser::Event;
use crate::class::exchange;

/// Bounds the set of warnings given, since a back end can send any number of unknown class names.
const MAX_WARNINGS: usize = 64;

pub(super) struct Classifier {
    map: Map,
    offered: BTreeSet<Name>,
    warned: Mutex<BTreeSet<String>>,
}

impl Classifier {
    /// Fails unless a client of some class can be given each class of the map. Errors name `file` as
    /// the source of `classes`.
    pub(super) fn new(map_file: Option<&Path>, classes: &[Class], file: &Path) -> Result<Self> {
        let file = file.display();
        let mut map = Map::default();
        if let Some(map_file) = map_file {
            map = Map::load(map_file)?;
            ensure!(
                map != Map::default(),
                "{} maps no path; write it again, or use --http",
                map_file.display()
            );
            for name in map.classes() {
                let place = format!("{} names the class `{name}`", map_file.display());
                let Some(class) = classes.iter().find(|class| class.name == name) else {
                    bail!("{place}, which {file} lacks; add it there, or correct the map");
                };
                let Some(named) = exchange(class) else {
                    bail!("{place}, which is steady; only a client can choose a steady class");
                };
                ensure!(named.nameable, "{place}, which is not nameable; add `nameable = true` in {file}");
                ensure!(
                    classes.iter().filter_map(exchange).any(|own| own.may_name(named)),
                    "{place}, but no class in {file} has an `indicator_at` as early as its `delay`; give the \
                     clients' class one"
                );
            }
        }
        if classes.iter().filter_map(exchange).all(|class| class.indicator_at.is_none()) {
            warn!("no class in {file} has `indicator_at`, so a Pacer-Class header can name none");
        }
        Ok(Self { map, offered: classes.iter().map(|class| class.name).collect(), warned: Mutex::default() })
    }

    /// The class that `event` names, if any.
    pub(super) fn classify(&self, event: Event<'_>) -> Option<Name> {
        match event {
            Event::RequestEnd | Event::ResponseEnd(_) => None,
            Event::RequestPath(path) => self.map.get(path),
            Event::ClassHeader(value) => {
                let name = str::from_utf8(value).ok().and_then(Name::new);
                let class = name.filter(|name| self.offered.contains(name));
                if class.is_none() {
                    let value = value.get(..40).unwrap_or(value).escape_ascii();
                    self.warn_once(format!("ignored `Pacer-Class: {value}`: there is no such class"));
                }
                class
            }
        }
    }

    /// Gives an indicator. A refusal leaves the flow as it was.
    pub(super) fn indicate(&self, flow: &Stream, class: Name) {
        // The driver logs a late indicator, and the relay learns of a failed flow by itself.
        if flow.indicate(class).is_err_and(|error| error.kind() == ErrorKind::InvalidInput) {
            self.warn_once(format!(
                "a response kept its client's class in place of `{class}`, which takes `nameable = true` and \
                 a client's class with an `indicator_at` no later than its `delay`"
            ));
        }
    }

    fn warn_once(&self, message: String) {
        let mut warned = self.warned.lock().unwrap_or_else(PoisonError::into_inner);
        if warned.len() < MAX_WARNINGS && !warned.contains(&message) {
            warn!("{message}");
            warned.insert(message);
        }
    }
}
