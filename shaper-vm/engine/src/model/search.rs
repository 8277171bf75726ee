//! The search. A *group* is every state that runs can be in if they have had the same public inputs and have released
//! the same. All of a group must send the same at the next boundary, which compares each pair of runs without listing
//! the pairs.
//!
//! A tenant cannot be copied, so a state is kept as the history that leads to it, and is rebuilt from that.

use std::boxed::Box;
use std::collections::{BTreeSet, HashSet};
use std::vec::Vec;

use super::Scenario;
use super::guest::Act;
use super::network::{Move, Network};
use super::run::{Coverage, Outcome, Run, Wire};

/// What a guest did, each act with the number of the epoch that it came before.
type History = Vec<(usize, Act)>;

#[derive(Debug, Default)]
pub(super) struct Summary {
    pub(super) states: usize,
    pub(super) groups: usize,
    pub(super) transitions: usize,
    pub(super) coverage: BTreeSet<Coverage>,
}

/// Two runs with the same public inputs that released the same, and sent something different at the last boundary.
#[derive(Debug)]
pub(super) struct Counterexample {
    pub(super) moves: Vec<Move>,
    runs: Box<[(History, Wire); 2]>,
}

impl Counterexample {
    pub(super) fn has(&self, act: Act) -> bool {
        self.runs.iter().flat_map(|(history, _)| history).any(|&(_, done)| done == act)
    }
}

/// A group's states, each with a shortest history.
#[derive(Default)]
struct Group {
    /// By length, each with its fingerprint.
    histories: Vec<Vec<(u64, History)>>,
    fingerprints: HashSet<u64>,
}

impl Group {
    /// Histories must come shortest first, so that a state keeps the most acts that can be left to it.
    fn insert(&mut self, fingerprint: u64, history: &History) {
        if self.fingerprints.insert(fingerprint) {
            self.histories.resize(self.histories.len().max(history.len() + 1), Vec::new());
            self.histories[history.len()].push((fingerprint, history.clone()));
        }
    }
}

pub(super) fn explore(scenario: &Scenario) -> Result<Summary, Counterexample> {
    let mut search = Search { scenario, summary: Summary::default() };
    let mut start = Group::default();
    start.insert(Run::new(scenario).fingerprint(), &History::new());
    search.visit(&Network::default(), &Wire::default(), start)?;
    Ok(search.summary)
}

struct Search<'a> {
    scenario: &'a Scenario,
    summary: Summary,
}

impl Search<'_> {
    /// Explores all that can follow a boundary at which a group sent `wire`.
    fn visit(&mut self, network: &Network, wire: &Wire, mut group: Group) -> Result<(), Counterexample> {
        self.let_guests_act(&network.moves, &mut group);
        self.summary.groups += 1;
        self.summary.states += group.fingerprints.len();
        for next_step in network.next_steps(self.scenario, wire) {
            let is_last = next_step.moves.len() == self.scenario.boundaries;
            let mut successors: Vec<(&History, Outcome, Group)> = Vec::new();
            for (_, history) in group.histories.iter().flatten() {
                let mut run = self.replay(&network.moves, history);
                let outcome = run.epoch(network.moves.len(), &next_step.moves[network.moves.len()]);
                self.summary.coverage.extend(&outcome.coverage);
                let at = successors.iter().position(|(_, first, _)| first.released == outcome.released);
                if let Some((other, first, _)) = at.map(|at| &successors[at]) {
                    if first.wire != outcome.wire {
                        let runs = [((*other).clone(), first.wire.clone()), (history.clone(), outcome.wire)];
                        return Err(Counterexample { moves: next_step.moves, runs: Box::new(runs) });
                    }
                    self.summary
                        .coverage
                        .extend((first.contents != outcome.contents).then_some(Coverage::SecretsDiffer));
                }
                let goes_on = !is_last && !outcome.is_over;
                let at = at.unwrap_or_else(|| {
                    successors.push((history, outcome, Group::default()));
                    successors.len() - 1
                });
                if goes_on {
                    successors[at].2.insert(run.fingerprint(), history);
                }
            }
            for (_, outcome, successor) in
                successors.into_iter().filter(|(.., successor)| !successor.histories.is_empty())
            {
                self.visit(&next_step, &outcome.wire, successor)?;
            }
        }
        Ok(())
    }

    /// Adds all that the guests can make of a group's states before the next boundary.
    fn let_guests_act(&mut self, moves: &[Move], group: &mut Group) {
        let mut arrivals = core::mem::take(group).histories.into_iter();
        for length in 0..=self.scenario.acts {
            for (fingerprint, history) in arrivals.next().into_iter().flatten() {
                group.insert(fingerprint, &history);
            }
            let shorter = length.checked_sub(1).and_then(|length| group.histories.get(length).cloned());
            for (_, history) in shorter.into_iter().flatten() {
                for &act in &self.scenario.possible_acts {
                    let history = [&history[..], &[(moves.len(), act)]].concat();
                    group.insert(self.replay(moves, &history).fingerprint(), &history);
                }
            }
        }
    }

    fn replay(&mut self, moves: &[Move], history: &History) -> Run {
        self.summary.transitions += 1;
        let mut run = Run::new(self.scenario);
        for epoch in 0..=moves.len() {
            history.iter().filter(|&&(before, _)| before == epoch).for_each(|&(_, act)| run.guest.act(act));
            if let Some(input) = moves.get(epoch) {
                run.epoch(epoch, input);
            }
        }
        run
    }
}
