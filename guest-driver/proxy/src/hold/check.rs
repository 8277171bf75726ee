//! Checks that predictions fit the classes. A schedule does not wait for a held response, and predictions never
//! shrink, so one that outgrew a class's `delay` would reset all of its responses until a restart.

use std::time::Duration;

use anyhow::{Result, bail};
use pacer_abi::{Class, Exchange, Nanos};

use super::rule::{HoldRule, Scope};
use crate::class::exchange;

/// A setting that works, but fails for some clients or some responses.
#[non_exhaustive]
pub struct HoldWarning {
    /// What would go wrong.
    pub text: String,
    /// How to prevent it.
    pub fix: String,
}

/// Fails if no class can wait for the responses to some path, or for any response at all.
pub(super) fn check(
    rules: &[HoldRule],
    limit: Nanos,
    classes: &[Class],
    is_http: bool,
) -> Result<Vec<HoldWarning>> {
    let overruns = |rule: &HoldRule, class: &Class| {
        // A small leak budget is soon used up.
        let delay =
            exchange(class).filter(|exchange| exchange.extend <= Some(Exchange::SMALL_LEAK_BUDGET))?.delay;
        outgrows(rule, limit, class, ("delay", delay), "every response would be reset")
    };
    let misses_indicator = |rule: &HoldRule, class: &Class| {
        let at = exchange(class)?.indicator_at.filter(|_| is_http)?;
        outgrows(rule, limit, class, ("indicator_at", at), "every Pacer-Class would be ignored")
    };
    // In HTTP each class has a rule of its own, which takes the place of the default rule.
    let own_rule = |class: &Class| rules.iter().find(|rule| rule.scope == Scope::Class(class.name));
    let any_extends = classes.iter().filter_map(exchange).any(|exchange| exchange.extend.is_some());
    let mut warnings = Vec::new();
    for rule in rules.iter().filter(|rule| !matches!(rule.scope, Scope::Class(_))) {
        let rule_in = |class| own_rule(class).filter(|_| rule.scope == Scope::Default).unwrap_or(rule);
        let late: Vec<_> = classes.iter().filter_map(|class| overruns(rule_in(class), class)).collect();
        if let Some(HoldWarning { text, fix }) =
            late.first().filter(|_| late.len() == classes.len() && !any_extends)
        {
            bail!("{text}; {fix}");
        }
        let ignored = || classes.iter().find_map(|class| misses_indicator(rule_in(class), class));
        warnings.extend(late.into_iter().next().or_else(ignored));
    }
    Ok(warnings)
}

/// A warning, if a rule's predictions can grow to `time`, which is the value of the class's `setting`.
fn outgrows(
    rule: &HoldRule,
    limit: Nanos,
    class: &Class,
    (setting, time): (&str, Nanos),
    effect: &str,
) -> Option<HoldWarning> {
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
    Some(HoldWarning { text, fix })
}
