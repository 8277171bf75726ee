//! The predictions of response times, which all flows share.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use pacer_abi::{Class, Entry, Name, Nanos, SECONDS};
use pacer_timing::mitigation::{Bits, Mitigator, Penalty, RequestType};
use tokio::time::Instant;
use tracing::{info, warn};

use super::check::{HoldWarning, check};
use super::rule::{HoldRule, Scope};

/// The most bytes that a flow buffers in each direction, give or take one read.
pub(crate) const MAX_BUFFERED: usize = 1 << 20;

/// Holds each response until a predicted time, so that a client cannot tell how long the back end took.
pub struct Hold {
    /// What each request type covers. The first is [`Scope::Default`].
    scopes: Vec<Scope>,
    warnings: Vec<HoldWarning>,
    pub(super) limit: Nanos,
    /// The zero of the mitigator's clock.
    pub(super) origin: Instant,
    state: Mutex<State>,
}

pub(crate) struct State {
    pub(crate) mitigator: Mitigator<Vec<RequestType>>,
    /// How often a response was released in parts, which may show how much of it the back end had written.
    pub(super) splits: u64,
}

impl Hold {
    /// Checks the rules against the server's `classes`. One rule must name no class or path, and the others need
    /// `is_http`. `penalty` says which requests a misprediction slows, by default `Grace(5)`. Predictions stop
    /// growing at `limit`, by default 10 s.
    pub fn new(
        given: &[HoldRule],
        penalty: Option<Penalty>,
        limit: Option<Nanos>,
        classes: &[Class],
        is_http: bool,
    ) -> Result<Self> {
        let limit = limit.unwrap_or(10 * SECONDS);
        let default = given.iter().find(|rule| rule.scope == Scope::Default);
        let default =
            default.context("no --hold covers the other requests; add a plain one, such as --hold 50ms")?;
        let mut rules = vec![default.clone()];
        for (index, rule @ HoldRule { scope, steps }) in given.iter().enumerate() {
            let is_new = given[..index].iter().all(|earlier| earlier.scope != *scope);
            ensure!(is_new, "--hold is given twice for {scope}; remove one");
            ensure!(steps.at(0) <= limit, "--hold for {scope} starts above --hold-limit; raise that");
            if let Scope::Class(name) = scope {
                let is_offered = classes.iter().any(|class| class.name == *name);
                ensure!(is_offered, "--hold names {scope}, which --classes lacks; correct the name");
            }
            if *scope != Scope::Default {
                ensure!(is_http, "--hold for {scope} needs --http or --map: raw TCP has one request type");
                rules.push(rule.clone());
            }
        }
        for scope in classes.iter().filter(|_| is_http).map(|class| Scope::Class(class.name)) {
            if given.iter().all(|rule| rule.scope != scope) {
                rules.push(HoldRule { scope, steps: default.steps });
            }
        }
        let warnings = check(&rules, limit, classes, is_http)?;
        for HoldWarning { text, fix } in &warnings {
            warn!("{text}; {fix}");
        }
        let types = rules.iter().map(|rule| rule.steps.into()).collect();
        let mitigator = Mitigator::new(types, penalty.unwrap_or(Penalty::Grace(5)), limit);
        info!(
            "holding responses; M requests within {:?} each leak at most {}·log2(M + 1) bits by their time",
            Duration::from_nanos(limit),
            mitigator.most_epochs()
        );
        let scopes = rules.into_iter().map(|rule| rule.scope).collect();
        let state = Mutex::new(State { mitigator, splits: 0 });
        Ok(Self { scopes, warnings, limit, origin: Instant::now(), state })
    }

    /// The rules that suit only some of the classes. [`Self::new`] has logged them.
    pub fn warnings(&self) -> &[HoldWarning] {
        &self.warnings
    }

    /// A request's type: that of the longest prefix of its path, or else of its class.
    pub(crate) fn request_type(&self, path: &[u8], class: Option<Name>) -> usize {
        let specificity = |scope: &Scope| match scope {
            Scope::Default => Some(0),
            Scope::Class(name) => (Some(*name) == class).then_some(1),
            Scope::Prefix(prefix) => path.starts_with(prefix.as_bytes()).then_some(1 + prefix.len()),
        };
        (0..self.scopes.len()).max_by_key(|&index| specificity(&self.scopes[index])).unwrap_or(0)
    }

    /// The leak ledger's entry for the mispredictions so far.
    pub fn leaked(&self) -> Entry {
        let State { mitigator, splits } = &*self.state();
        let bits = Bits::parallel([mitigator.leaked(), Bits::of_epochs(*splits, MAX_BUFFERED as u64 - 1)]);
        Entry { count: mitigator.mispredictions(), bits: bits.ceil() }
    }

    pub(super) fn now(&self) -> Nanos {
        self.origin.elapsed().as_nanos().try_into().unwrap_or(Nanos::MAX)
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
