//! The list of URLs. A line is a URL, or a label and a URL.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use crate::dataset::{MOST_LABELS, directory_name};

const LARGEST_FILE: usize = 1 << 20;
/// The longest name of a directory.
const LONGEST_LABEL: usize = 255;

#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub(crate) struct Target {
    pub(crate) label: String,
    pub(crate) url: String,
}

pub(crate) fn load(path: &Path) -> Result<Vec<Target>> {
    let load = || {
        let mut bytes = Vec::new();
        File::open(path)?.take(LARGEST_FILE as u64 + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() <= LARGEST_FILE, "it is over 1 MiB; list a sample of the site");
        parse(&decode(bytes).context("it is not UTF-8 or UTF-16; save it as UTF-8")?)
    };
    load().with_context(|| path.display().to_string())
}

fn decode(bytes: Vec<u8>) -> Option<String> {
    let unit = match bytes[..] {
        [0xff, 0xfe, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] => u16::from_be_bytes,
        _ => return String::from_utf8(bytes).ok(),
    };
    char::decode_utf16(bytes.as_chunks().0.iter().copied().map(unit)).collect::<Result<_, _>>().ok()
}

fn parse(text: &str) -> Result<Vec<Target>> {
    let (mut targets, mut labels) = (Vec::new(), BTreeMap::new());
    for (line, number) in text.replace("\r\n", "\n").split(['\n', '\r']).zip(1..) {
        let target = parse_line(line, targets.is_empty()).with_context(|| format!("line {number}"))?;
        let Some(target) = target else { continue };
        match labels.insert(target.url.clone(), target.label.clone()) {
            None => targets.push(target),
            Some(label) => {
                ensure!(label == target.label, "line {number}: this URL already has the label `{label}`")
            }
        }
    }
    let count = labels.values().collect::<BTreeSet<_>>().len();
    ensure!(
        (2..=MOST_LABELS).contains(&count),
        "it has {count} URLs or labels, and an audit takes 2 to {MOST_LABELS}"
    );
    Ok(targets)
}

/// Titles and column heads may come before the first URL.
fn parse_line(line: &str, may_be_title: bool) -> Result<Option<Target>> {
    let is_padding = |c: char| c.is_whitespace() || ",;|\"\u{feff}\u{1a}".contains(c);
    let line = line.trim_matches(is_padding);
    if line.is_empty() || line.starts_with('#') {
        return Ok(None);
    }
    let lower = line.to_ascii_lowercase();
    let Some(start) = ["http://", "https://"].iter().filter_map(|scheme| lower.find(scheme)).min() else {
        let mut heads = lower.split(is_padding).filter(|head| !head.is_empty());
        ensure!(
            heads.next() != Some("url") || heads.next().is_none(),
            "put the label's column before the URL's"
        );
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
    let label = if label.is_empty() { url } else { label };
    ensure!(directory_name(label).len() <= LONGEST_LABEL, "put a shorter label before this URL");
    Ok(Some(Target { label: label.into(), url: url.into() }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn saved_forms_read_like_the_clean_one() {
        let clean = parse("home http://site/\nmy news https://site/n?a=1,2\n").unwrap();
        assert_eq!(clean[1], Target { label: "my news".into(), url: "https://site/n?a=1,2".into() });
        let saved = "\u{feff}Pages;;\r\nLabel;URL;\r\n\"home\";\"http://site/\";\r\n;;\r\nmy news\thttps://site/n?a=1,2";
        assert_eq!(parse(saved).unwrap(), clean);
        let wide = saved.encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_eq!(decode(wide).unwrap(), saved);
    }

    #[test]
    fn mistakes_name_their_line() {
        for (text, complaint) in [
            ("", "0 URLs"),
            ("site/a\nhttp://site/b\nhttp://site/c", "line 1: expected a URL"),
            ("http://site/a\n--output x", "line 2: expected a URL"),
            ("http://site/a home", "line 1: text follows"),
            ("url,label\nhttp://site/a,home", "line 1: put the label's column"),
            ("a http://site/\nb http://site/", "line 2: this URL already"),
        ] {
            let error = format!("{:#}", parse(text).unwrap_err());
            assert!(error.contains(complaint), "{error}");
        }
    }
}
