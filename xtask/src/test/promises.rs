//! Every test that `docs/promises.md` names exists.

use std::fs;

use anyhow::{Context, Result, ensure};

use crate::support::workspace;

pub(super) fn check() -> Result<()> {
    let docs = workspace::root().join("docs");
    let page = fs::read_to_string(docs.join("promises.md"))?;
    check_page(&page, |path| {
        fs::read_to_string(docs.join(path)).with_context(|| format!("cannot read {path}"))
    })
}

/// A row is ``| promise | [`test`](file), ... |``.
fn check_page(page: &str, read: impl Fn(&str) -> Result<String>) -> Result<()> {
    let is_row =
        |line: &&str| line.starts_with('|') && !["| Promise ", "| ---"].iter().any(|s| line.starts_with(s));
    let rows: Vec<_> = page.lines().filter(is_row).collect();
    ensure!(!rows.is_empty(), "docs/promises.md has no table");
    for row in rows {
        ensure!(row.contains("[`"), "this promise names no test: {row}");
        for link in row.split("[`").skip(1) {
            let parts = link.split_once("`](").and_then(|(name, rest)| Some((name, rest.split_once(')')?.0)));
            let (name, path) = parts.with_context(|| format!("a link is malformed in: {row}"))?;
            ensure!(
                has_test(&read(path)?, name),
                "docs/promises.md names `{name}`, which is no test in {path}"
            );
        }
    }
    Ok(())
}

/// A check of a suite is a string, which has spaces. Any other test is a function that is not ignored.
fn has_test(source: &str, name: &str) -> bool {
    if name.contains(' ') {
        return source.contains(&format!("\"{name}\""));
    }
    source.split_once(&format!("fn {name}(")).is_some_and(|(before, _)| {
        let attributes = before.rsplit("\n\n").next().unwrap_or_default();
        (attributes.contains("#[test]") || attributes.contains("#[tokio::test"))
            && !attributes.contains("#[ignore")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_test_that_runs_holds_a_promise() {
        let source =
            "#[test]\nfn real() {}\n\nfn helper() {}\n\n#[test]\n#[ignore]\nfn idle() {}\n(\"a check\", f)";
        let holds =
            |tests: &str| check_page(&format!("| It works | {tests} |"), |_| Ok(source.into())).is_ok();
        assert!(holds("[`real`](a.rs), [`a check`](a.rs)"));
        for tests in [
            "[`real`](a.rs), [`gone`](a.rs)",
            "[`helper`](a.rs)",
            "[`idle`](a.rs)",
            "[`a che`](a.rs)",
            "none",
        ] {
            assert!(!holds(tests), "{tests}");
        }
    }
}
