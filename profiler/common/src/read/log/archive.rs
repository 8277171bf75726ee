//! A HAR file as a record of requests.

use std::collections::{HashMap, HashSet};

use anyhow::Result;

use super::{Request, Tally};
use crate::read::har;
use crate::read::input::Input;
use crate::read::path::split_url;

pub(super) fn recognises(head: &str) -> bool {
    const START: &str = r#"{"log":{"#;
    head.chars().filter(|c| !c.is_whitespace()).take(START.len()).eq(START.chars())
}

/// Only the hosts of the pages themselves count. What a page loads from elsewhere passes no tunnel to the site,
/// so it hides nothing there.
pub(super) fn read(input: Input, tally: &mut Tally<'_>) -> Result<()> {
    let entries = har::parse(input.stream)?;
    let on_the_web =
        || entries.iter().zip(1u64..).filter_map(|(entry, n)| Some((entry, n, split_url(&entry.url)?.0)));
    let mut documents = HashMap::new();
    for (entry, _, host) in on_the_web().filter(|(entry, ..)| matches!(entry.status, 200 | 304)) {
        let first = documents.entry(&entry.page).or_insert((entry.started, host));
        if entry.started < first.0 {
            *first = (entry.started, host);
        }
    }
    // Beside pages, the requests that belong to none are those of workers and extensions.
    if documents.len() > 1 {
        documents.remove(&None);
    }
    let site: HashSet<_> = documents.into_values().map(|(_, host)| host).collect();

    let (own, others): (Vec<_>, Vec<_>) = on_the_web().partition(|(.., host)| site.contains(host));
    for (entry, number, _) in own {
        let request = Request {
            is_get: entry.method.eq_ignore_ascii_case("GET"),
            target: entry.url.as_str().into(),
            status: entry.status.into(),
            bytes: entry.body_bytes,
        };
        tally.add(format_args!("entry {number}"), &request);
    }
    tally.note = others.first().map(|(.., host)| {
        format!("requests left out as not for a page's own host: {}, such as one to {host:?}", others.len())
    });
    Ok(())
}
