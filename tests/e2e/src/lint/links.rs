//! Every relative link in the Markdown files leads to a file, and every anchor to a heading.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use pacer_build::workspace;
use pulldown_cmark::{Event, LinkType, Options, Parser, Tag, TagEnd};

pub(super) fn check() -> Result<()> {
    let broken = broken_links(&workspace::root())?;
    ensure!(
        broken.is_empty(),
        "correct these links, or restore what they lead to:\n  {}",
        broken.join("\n  ")
    );
    Ok(())
}

/// A line for each broken link in the pages under `root`.
fn broken_links(root: &Path) -> Result<Vec<String>> {
    let pages = markdown_files(root)?;
    ensure!(!pages.is_empty(), "{} has no Markdown file", root.display());
    let mut broken = Vec::new();
    for page in pages {
        for (line, link) in relative_links(&read(&page)?) {
            if let Err(error) = resolve(&page, &link) {
                broken.push(format!("{}:{line}: {link}: {error}", page.strip_prefix(root)?.display()));
            }
        }
    }
    Ok(broken)
}

/// Leaves out hidden directories, and those that cargo builds in.
fn markdown_files(dir: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in dir.read_dir().with_context(|| format!("cannot list {}", dir.display()))? {
        let entry = entry?;
        let (path, name) = (entry.path(), entry.file_name());
        if entry.file_type()?.is_dir() && name != "target" && !name.as_encoded_bytes().starts_with(b".") {
            files.extend(markdown_files(&path)?);
        } else if path.extension().is_some_and(|extension| extension == "md") {
            files.push(path);
        }
    }
    files.sort();
    Ok(files)
}

fn read(page: &Path) -> Result<String> {
    fs::read_to_string(page).with_context(|| format!("cannot read {}", page.display()))
}

fn parse(text: &str) -> Parser<'_> {
    Parser::new_ext(text, Options::ENABLE_TABLES)
}

/// The line and the destination of each link and image that has no scheme.
fn relative_links(text: &str) -> Vec<(usize, String)> {
    let links = parse(text).into_offset_iter().filter_map(|(event, span)| match event {
        Event::Start(Tag::Link { link_type, dest_url, .. } | Tag::Image { link_type, dest_url, .. })
            if link_type != LinkType::Email && !dest_url.contains(':') =>
        {
            Some((text[..span.start].matches('\n').count() + 1, dest_url.into_string()))
        }
        _ => None,
    });
    links.collect()
}

fn resolve(page: &Path, link: &str) -> Result<()> {
    let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
    let target = if file.is_empty() { page.to_owned() } else { page.with_file_name(file) };
    ensure!(target.exists(), "no such file");
    ensure!(anchor.is_empty() || anchors(&read(&target)?).contains(anchor), "no such heading");
    Ok(())
}

/// The anchors that GitHub gives a page's headings: lower case, with no punctuation and with hyphens for spaces. A
/// repeated one ends in `-1`, `-2` and so on.
fn anchors(text: &str) -> BTreeSet<String> {
    let (mut anchors, mut title) = (BTreeSet::new(), String::new());
    for event in parse(text) {
        match event {
            Event::Start(Tag::Heading { .. }) => title.clear(),
            Event::Text(part) | Event::Code(part) => title += &part,
            Event::End(TagEnd::Heading(_)) => {
                let mut slug = title.to_lowercase().replace(' ', "-");
                slug.retain(|c| c.is_alphanumeric() || c == '-' || c == '_');
                let (mut anchor, mut repeats) = (slug.clone(), 0);
                while !anchors.insert(anchor) {
                    repeats += 1;
                    anchor = format!("{slug}-{repeats}");
                }
            }
            _ => {}
        }
    }
    anchors
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_missing_files_and_headings_are_reported() -> Result<()> {
        let root = tempfile::tempdir()?;
        fs::create_dir(root.path().join("docs"))?;
        let page = "# The `shaper.toml` file\n## Keys\n## Keys\n```sh\n# comment\n[in code](absent.md)\n```\n\
                    [up](../README.md) [here](#keys-1) [not here](#keys-2)\n";
        fs::write(root.path().join("docs/page.md"), page)?;
        let readme = "[good](docs/page.md#the-shapertoml-file) [folder](docs/) [outside](https://example.test/a)\n\
                      [not a heading](docs/page.md#comment)\n\n\
                      | Table |\n| --- |\n| ![picture](absent.svg) |\n";
        fs::write(root.path().join("README.md"), readme)?;
        let expected = [
            "README.md:2: docs/page.md#comment: no such heading",
            "README.md:6: absent.svg: no such file",
            "docs/page.md:8: #keys-2: no such heading",
        ];
        assert_eq!(broken_links(root.path())?, expected);
        Ok(())
    }
}
