//! The list of URLs. A line is a URL, or a label and a URL, or a row of a table that has a `url` column.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use pacer_config::text;
use pacer_profiler::read::table::{self, DELIMITERS};

use crate::dataset::{MAX_LABELS, directory_name};

/// The longest name of a directory.
const MAX_LABEL: usize = 255;

#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub(crate) struct Target {
    pub(crate) label: String,
    pub(crate) url: String,
}

pub(crate) fn load(path: &Path) -> Result<Vec<Target>> {
    let text = text::strict(path, text::read_file(path, 1, "list a sample of the site")?)?;
    parse(&text).with_context(|| path.display().to_string())
}

/// The URLs of a list of any length, without their labels.
pub fn read_urls(path: &Path) -> Result<Vec<String>> {
    let text = text::strict(path, text::read_file(path, 16, "list a sample of the site")?)?;
    let targets = targets(&text, usize::MAX).with_context(|| path.display().to_string())?;
    Ok(targets.into_iter().map(|target| target.url).collect())
}

fn parse(text: &str) -> Result<Vec<Target>> {
    let targets = targets(text, MAX_LABEL)?;
    let count = targets.iter().map(|target| &target.label).collect::<BTreeSet<_>>().len();
    ensure!(
        (2..=MAX_LABELS).contains(&count),
        "it has {count} URLs or labels, and an audit takes 2 to {MAX_LABELS}"
    );
    Ok(targets)
}

fn targets(text: &str, max_label: usize) -> Result<Vec<Target>> {
    let (mut targets, mut labels) = (Vec::new(), BTreeMap::new());
    let mut table = None;
    for (line, number) in text.lines().zip(1..) {
        let target = match &table {
            Some(table) => Table::row(table, line),
            None if targets.is_empty() && Table::from_header(line).is_some() => {
                table = Table::from_header(line);
                continue;
            }
            None => parse_line(line, targets.is_empty()),
        };
        let target = target.with_context(|| format!("line {number}"))?;
        let Some(target) = target else { continue };
        ensure!(
            directory_name(&target.label).len() <= max_label,
            "line {number}: put a shorter label before this URL"
        );
        match labels.insert(target.url.clone(), target.label.clone()) {
            None => targets.push(target),
            Some(label) => {
                ensure!(label == target.label, "line {number}: this URL already has the label `{label}`")
            }
        }
    }
    Ok(targets)
}

/// Where a table has its URLs and labels.
struct Table {
    separator: u8,
    width: usize,
    url: usize,
    label: Option<usize>,
}

impl Table {
    fn from_header(line: &str) -> Option<Self> {
        let separator = line.bytes().find(|byte| DELIMITERS.contains(byte))?;
        let names = fields(line, separator);
        let find = |name: &str| names.iter().position(|cell| cell.eq_ignore_ascii_case(name));
        let url = find("url")?;
        Some(Self { separator, width: names.len(), url, label: find("label").or((url > 0).then_some(0)) })
    }

    fn row(&self, line: &str) -> Result<Option<Target>> {
        let fields = fields(line, self.separator);
        if fields.iter().all(|field| field.is_empty()) || fields[0].starts_with('#') {
            return Ok(None);
        }
        let field = |index: usize| fields.get(index).map_or("", String::as_str);
        ensure!(
            !field(self.url).is_empty() && fields.iter().skip(self.width).all(|field| field.is_empty()),
            "expected {} columns, with a URL in column {}; quote a field that holds `{}`",
            self.width,
            self.url + 1,
            char::from(self.separator)
        );
        parse_line(&format!("{} {}", self.label.map_or("", field), field(self.url)), false)
    }
}

fn fields(line: &str, separator: u8) -> Vec<String> {
    // People type a space after the separator, and CSV then takes the quote for text.
    let unpadded = |(index, part)| if index % 2 == 0 { str::trim_end_matches(part, ' ') } else { part };
    let line = line.split('"').enumerate().map(unpadded).collect::<Vec<_>>().join("\"");
    table::cells(&line, separator).iter().map(|field| field.trim_matches(is_padding).into()).collect()
}

fn is_padding(c: char) -> bool {
    text::is_blank(c) || ",;|\"".contains(c)
}

/// Titles may come before the first URL.
fn parse_line(line: &str, may_be_title: bool) -> Result<Option<Target>> {
    let line = line.trim_matches(is_padding);
    if line.is_empty() || line.starts_with('#') {
        return Ok(None);
    }
    let lower = line.to_ascii_lowercase();
    let Some(start) = ["http://", "https://"].iter().filter_map(|scheme| lower.find(scheme)).min() else {
        let like_address =
            |word: &str| word.contains('/') && word.contains(|c: char| c.is_ascii_alphabetic());
        if may_be_title && !line.split(is_padding).any(like_address) {
            return Ok(None);
        }
        bail!("expected a URL that starts with http:// or https://, after an optional label");
    };
    let (label, url) = (line[..start].trim_matches(is_padding), &line[start..]);
    ensure!(
        !url.contains(|c: char| c.is_whitespace() || c.is_control() || c == '"'),
        "text follows the URL; put a label before it, and write a space in it as %20"
    );
    text::check_decoded(url)?;
    let label = if label.is_empty() { url } else { label };
    Ok(Some(Target { label: label.into(), url: url.into() }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn saved_forms_read_like_the_clean_one() {
        let clean = parse("home http://site/\nmy news https://site/n?a=1,2\n").unwrap();
        assert_eq!(clean[1], Target { label: "my news".into(), url: "https://site/n?a=1,2".into() });
        let saved = "\u{feff}Pages;;\r\nLabel;URL;\r\n\"home\";\"http://site/\";\r\n;;\r\nmy news;https://site/n?a=1,2";
        assert_eq!(parse(saved).unwrap(), clean);
        let table = "url,label,seen\nhttp://site/,home,yes\n\"https://site/n?a=1,2\",my news,no";
        assert_eq!(parse(table).unwrap(), clean);
        let wide = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&wide, saved.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()).unwrap();
        assert_eq!(load(wide.path()).unwrap(), clean);
    }

    #[test]
    fn mistakes_name_their_line() {
        for (text, complaint) in [
            ("", "0 URLs"),
            ("site/a\nhttp://site/b\nhttp://site/c", "line 1: expected a URL"),
            ("http://site/a\n--output x", "line 2: expected a URL"),
            ("http://site/a home", "line 1: text follows"),
            ("label,url\nhome,http://site/a,b", "line 2: expected 2 columns"),
            ("a http://site/\nb http://site/", "line 2: this URL already"),
        ] {
            let error = format!("{:#}", parse(text).unwrap_err());
            assert!(error.contains(complaint), "{error}");
        }
    }
}
