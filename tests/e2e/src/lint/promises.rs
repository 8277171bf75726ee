//! Every test and item that `docs/internals/promises.md` and `docs/internals/security.md` name exists.

use std::fs;

use anyhow::{Context, Result, ensure};
use pacer_build::workspace;

pub(super) fn check() -> Result<()> {
    let docs = workspace::root().join("docs/internals");
    let read =
        |path: &str| fs::read_to_string(docs.join(path)).with_context(|| format!("cannot read {path}"));
    ["promises.md", "security.md"].into_iter().try_for_each(|name| {
        check_page(&read(name)?, read).with_context(|| format!("in docs/internals/{name}"))
    })
}

/// A row ends in ``| [`test`](file), ... |``. Any other link of that form names an item in its file.
fn check_page(page: &str, read: impl Fn(&str) -> Result<String>) -> Result<()> {
    let is_row =
        |line: &&str| line.starts_with('|') && !line.starts_with("| ---") && !line.ends_with("| Held by |");
    let rows: Vec<_> = page.lines().filter(is_row).collect();
    ensure!(!rows.is_empty(), "there is no table");
    for row in rows {
        let tests = links(row.rsplit('|').nth(1).unwrap_or_default())?;
        ensure!(!tests.is_empty(), "this row names no test: {row}");
        for (name, path) in tests {
            ensure!(has_test(&read(path)?, name), "`{name}` is no test in {path}");
        }
    }
    for (name, path) in links(page)?.into_iter().filter(|(name, _)| !name.contains(' ')) {
        ensure!(has_item(&read(path)?, name), "`{name}` is not defined in {path}");
    }
    Ok(())
}

/// The name and the path of each ``[`name`](path)``.
fn links(text: &str) -> Result<Vec<(&str, &str)>> {
    let links = text.split("[`").skip(1).map(|link| {
        let parts = link.split_once("`](").and_then(|(name, rest)| Some((name, rest.split_once(')')?.0)));
        parts.with_context(|| format!("a link is malformed at: {link}"))
    });
    links.collect()
}

fn has_item(source: &str, name: &str) -> bool {
    let words: Vec<_> = source.split(|c: char| !c.is_alphanumeric() && c != '_').collect();
    words.windows(2).any(|pair| ["fn", "struct", "enum", "trait"].contains(&pair[0]) && pair[1] == name)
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

    #[test]
    fn an_item_must_be_defined_and_is_no_test() {
        let source = "#[test]\nfn real() {}\n\nstruct Port;\n\nfn fill_cell() {}";
        let holds = |page: &str| check_page(page, |_| Ok(source.into())).is_ok();
        assert!(holds("[`Port`](a.rs)\n| [`fill_cell`](a.rs) | [`real`](a.rs) |"));
        assert!(!holds("[`Gone`](a.rs)\n| It works | [`real`](a.rs) |"));
        assert!(!holds("| [`fill`](a.rs) | [`real`](a.rs) |"));
        assert!(!holds("| [`real`](a.rs) | [`fill_cell`](a.rs) |"));
    }
}
