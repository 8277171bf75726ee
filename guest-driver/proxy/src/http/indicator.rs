//! Turns paths and headers into traffic indicators.
//!
//! An indicator is public. A document's class therefore follows from its path or its `Pacer-Class` alone, and never
//! from its size. A size chooses a class only for what holds no document, and only if the map has a fallback: for a TLS
//! handshake, and for an error or a redirect at a path that the map lacks.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use anyhow::{Result, bail, ensure};
use itertools::Itertools;
use pacer_abi::{Class, Exchange, Name};
use pacer_config::Map;
use pacer_core::cell_capacity;
use pacer_user::Stream;
use tracing::warn;

use super::parser::Event;
use super::tls;
use crate::class::exchange;

/// Bounds the set of warnings given, since a back end can send any number of unknown class names.
const MAX_WARNINGS: usize = 64;

pub(super) struct Classifier {
    map: Map,
    /// The classes that a size may choose, from the smallest: those of a map that has a fallback.
    by_size: Vec<(Name, Exchange)>,
    offered: BTreeSet<Name>,
    warned: Mutex<BTreeSet<String>>,
}

impl Classifier {
    /// Fails unless a client of some class can be given each class of the map. Errors name `file` as
    /// the source of `classes`.
    pub(super) fn new(map_file: Option<&Path>, classes: &[Class], file: &Path) -> Result<Self> {
        let file = file.display();
        let (mut map, mut by_size) = (Map::default(), Vec::new());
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
                by_size.extend(map.fallback().map(|_| (name, *named)));
            }
            by_size.sort_by_key(|(_, class)| class.cells);
        }
        if classes.iter().filter_map(exchange).all(|class| class.indicator_at.is_none()) {
            warn!("no class in {file} has `indicator_at`, so a Pacer-Class header can name none");
        }
        let offered = classes.iter().map(|class| class.name).collect();
        Ok(Self { map, by_size, offered, warned: Mutex::default() })
    }

    /// The class that `event` names, if any, for a response on `flow`.
    pub(super) fn classify(&self, flow: &Stream, is_tls: bool, event: Event<'_>) -> Option<Name> {
        match event {
            Event::RequestEnd | Event::ResponseEnd(_) => None,
            Event::RequestPath(target) => self.map.get(target).or(self.map.fallback()),
            // An exchange that holds only the start of a request has no response to make room for.
            Event::UploadPath(target) => self.map.get(target),
            // A revalidation must look like the document itself.
            Event::NoDocument { target, .. } if self.map.get(target).is_some() => None,
            Event::NoDocument { length, .. } => {
                self.smallest_holding(flow, if is_tls { tls::in_records(length) } else { length })
            }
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

    /// The smallest class that holds `length` bytes, or else the largest, of those that a size may choose on `flow`.
    pub(super) fn smallest_holding(&self, flow: &Stream, length: u64) -> Option<Name> {
        let tunnel = flow.tunnel()?;
        let (own, capacity) = (exchange(&tunnel.class)?, cell_capacity(tunnel.payload) as u64);
        let nameable = self.by_size.iter().filter(|(_, class)| own.may_name(class));
        nameable.find_or_last(|(_, class)| u64::from(class.cells) * capacity >= length).map(|&(name, _)| name)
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
