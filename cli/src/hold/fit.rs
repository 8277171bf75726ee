//! Whether predictions fit the classes. A schedule does not wait for a held response, and predictions never
//! fall, so one that outgrew a class's `delay` would reset all of its responses until a restart.

use std::time::Duration;

use anyhow::{Result, bail};
use pacer_abi::{Class, Nanos};

use super::rule::{Rule, Scope};
use crate::http::exchange;

/// A setting that fails only for some clients or some responses.
pub(crate) struct Doubt {
    pub text: String,
    pub fix: String,
}

/// Fails if no class can wait for the responses to some path, or for any response at all.
pub(super) fn check(rules: &[Rule], limit: Nanos, classes: &[Class], is_http: bool) -> Result<Vec<Doubt>> {
    let overruns = |rule: &Rule, class: &Class| {
        let delay = exchange(class).filter(|exchange| exchange.extend.is_none())?.delay;
        doubt(rule, limit, class, ("delay", delay), "every response would be reset")
    };
    let is_ignored = |rule: &Rule, class: &Class| {
        let at = exchange(class)?.indicator_at.filter(|_| is_http)?;
        doubt(rule, limit, class, ("indicator_at", at), "every Pacer-Class would be ignored")
    };
    // In HTTP each class has a rule of its own, which follows the plain one.
    let own_rule = |class: &Class| rules.iter().find(|rule| rule.scope == Scope::Class(class.name));
    let mut doubts = Vec::new();
    for rule in rules.iter().filter(|rule| !matches!(rule.scope, Scope::Class(_))) {
        let rule_in = |class| own_rule(class).filter(|_| rule.scope == Scope::Rest).unwrap_or(rule);
        let late: Vec<_> = classes.iter().filter_map(|class| overruns(rule_in(class), class)).collect();
        if let Some(Doubt { text, fix }) = late.first().filter(|_| late.len() == classes.len()) {
            bail!("{text}; {fix}");
        }
        let ignored = || classes.iter().find_map(|class| is_ignored(rule_in(class), class));
        doubts.extend(late.into_iter().next().or_else(ignored));
    }
    Ok(doubts)
}

/// What to say if a rule's predictions can reach the time that a class's setting gives.
fn doubt(
    rule: &Rule,
    limit: Nanos,
    class: &Class,
    (setting, time): (&str, Nanos),
    effect: &str,
) -> Option<Doubt> {
    let steps = (0..).map(|level| rule.steps.at(level));
    let highest = steps.clone().find(|&step| step >= limit).filter(|&highest| highest >= time)?;
    let fix = match steps.take_while(|&step| step < time).last().map(Duration::from_nanos) {
        Some(fits) => format!("give --hold-limit {fits:?}, or lengthen `{setting}`"),
        None => format!("shorten --hold, or lengthen `{setting}`"),
    };
    let (highest, scope, name) = (Duration::from_nanos(highest), &rule.scope, class.name);
    let text = format!(
        "--hold for {scope} can reach {highest:?}, past the `{setting}` of `{name}`, and then {effect}"
    );
    Some(Doubt { text, fix })
}
