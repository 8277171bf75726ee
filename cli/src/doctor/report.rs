//! What the checks found, and how it is printed. Nothing here knows what is being checked.

use std::fmt::{self, Display};
use std::process::ExitCode;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Ok,
    /// It works, but probably not as meant.
    Warning,
    Failure,
    /// The check could not be made.
    Skipped,
}

/// The result of one check. Every verdict but `Ok` comes with a fix.
#[derive(Debug)]
pub(crate) struct Finding {
    pub(crate) verdict: Verdict,
    text: String,
    fix: Option<String>,
}

impl Finding {
    pub(crate) fn ok(text: impl Display) -> Self {
        Self { verdict: Verdict::Ok, text: text.to_string(), fix: None }
    }

    pub(crate) fn warning(text: impl Display, fix: impl Display) -> Self {
        Self::with_fix(Verdict::Warning, text, fix)
    }

    pub(crate) fn failure(text: impl Display, fix: impl Display) -> Self {
        Self::with_fix(Verdict::Failure, text, fix)
    }

    pub(crate) fn skipped(text: impl Display, fix: impl Display) -> Self {
        Self::with_fix(Verdict::Skipped, text, fix)
    }

    /// The alternate form prints an error's causes too.
    fn with_fix(verdict: Verdict, text: impl Display, fix: impl Display) -> Self {
        Self { verdict, text: format!("{text:#}"), fix: Some(fix.to_string()) }
    }
}

/// Findings in the order they were made, each under the name of its check.
#[derive(Default)]
pub(crate) struct Report(Vec<(&'static str, Finding)>);

impl Report {
    pub(crate) fn add(&mut self, check: &'static str, finding: Finding) {
        self.0.push((check, finding));
    }

    /// The value, or else nothing and a failure in the report.
    pub(crate) fn require<T>(
        &mut self,
        check: &'static str,
        result: Result<T, impl Display>,
        fix: &str,
    ) -> Option<T> {
        result.map_err(|error| self.add(check, Finding::failure(error, fix))).ok()
    }

    pub(crate) fn exit_code(&self) -> ExitCode {
        if self.count(Verdict::Failure) == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
    }

    fn count(&self, verdict: Verdict) -> usize {
        self.0.iter().filter(|(_, finding)| finding.verdict == verdict).count()
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = self.0.iter().map(|(check, _)| check.len()).max().unwrap_or(0);
        for (check, Finding { verdict, text, fix }) in &self.0 {
            let label = match verdict {
                Verdict::Ok => "ok",
                Verdict::Warning => "warn",
                Verdict::Failure => "FAIL",
                Verdict::Skipped => "skip",
            };
            writeln!(f, "{label:4}  {check:width$}  {text}")?;
            if let Some(fix) = fix {
                writeln!(f, "{:4}  {:width$}  fix: {fix}", "", "")?;
            }
        }
        let [ok, warned, failed, skipped] =
            [Verdict::Ok, Verdict::Warning, Verdict::Failure, Verdict::Skipped].map(|v| self.count(v));
        writeln!(f, "\n{ok} passed, {warned} warned, {failed} failed, {skipped} skipped")
    }
}
