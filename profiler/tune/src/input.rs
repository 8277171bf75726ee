//! The URLs that the user gives: as a folder, as a list, or in HAR files.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use pacer_profiler::{WebRoot, har};
use url::Url;

use crate::http::{host, normalise};

/// The most URLs of a site, with the objects that its pages name.
pub(crate) const MAX_URLS: usize = 100_000;
/// In a HAR file, a longer silence ends a page load.
const IDLE: Duration = Duration::from_secs(2);

/// What the user says of the site.
#[derive(Debug, Default)]
pub(crate) struct Input {
    /// Each once.
    pub(crate) urls: Vec<Url>,
    /// The page loads that a browser recorded, each in order of time.
    pub(crate) visits: Vec<Vec<Fetch>>,
    /// What was left out.
    pub(crate) notes: Vec<String>,
}

/// A request that a browser recorded.
#[derive(Debug)]
pub(crate) struct Fetch {
    pub(crate) url: Url,
    /// From the start of its page load.
    pub(crate) start: Duration,
    pub(crate) end: Duration,
    /// `None` if it came from a cache.
    pub(crate) body_bytes: Option<u64>,
}

impl Input {
    /// The files under `root`, as the site at `host` offers them.
    pub(crate) fn from_root(root: &Path, host: &str) -> Result<Self> {
        ensure!(
            root.is_dir(),
            "{} is not a directory; give --root the one that the back end serves",
            root.display()
        );
        let base = Url::parse(&format!("http://{host}/")).ok().filter(|url| url.path() == "/");
        let base = base.with_context(|| format!("{host:?} is not a host name, such as www.example.com"))?;
        let WebRoot { files, notes, .. } = WebRoot::read(root).with_context(|| root.display().to_string())?;
        let url = |(path, _): &(String, u64)| {
            let mut url = base.clone();
            url.path_segments_mut().expect("an HTTP URL has a path").pop().extend(path.split('/').skip(1));
            url
        };
        Self { urls: files.iter().map(url).collect(), notes, ..Self::default() }.checked(root)
    }

    /// The URLs of a list, as `pacer audit --urls` reads it.
    pub(crate) fn from_list(path: &Path) -> Result<Self> {
        let parse = |text: String| {
            let url = Url::parse(&text).ok().as_ref().and_then(normalise);
            url.with_context(|| format!("{}: {text:?} is not a valid URL", path.display()))
        };
        let urls = pacer_audit::read_urls(path)?.into_iter().map(parse).collect::<Result<_>>()?;
        Self { urls, ..Self::default() }.checked(path)
    }

    /// The page loads in some HAR files. The site is the hosts at which they begin.
    pub(crate) fn from_archives(paths: &[PathBuf]) -> Result<Self> {
        let (mut pages, mut not_get) = (BTreeMap::<_, Vec<_>>::new(), 0);
        for (file, path) in paths.iter().enumerate() {
            for entry in har::read(path)? {
                match Url::parse(&entry.url).ok().as_ref().and_then(normalise) {
                    Some(url) if entry.method.eq_ignore_ascii_case("GET") => {
                        pages.entry((file, entry.page.clone())).or_default().push((url, entry));
                    }
                    Some(_) => not_get += 1,
                    None => {}
                }
            }
        }
        pages.values_mut().for_each(|entries| entries.sort_by_key(|(_, entry)| entry.started));
        let hosts: BTreeSet<_> = pages.values().map(|entries| host(&entries[0].0).to_owned()).collect();

        let (mut input, mut elsewhere, mut late) = (Self::default(), BTreeSet::new(), 0);
        for ((_, page), entries) in pages {
            let (own, others): (Vec<_>, Vec<_>) =
                entries.into_iter().partition(|(url, _)| hosts.contains(host(url)));
            elsewhere.extend(others.iter().map(|(url, _)| host(url).to_owned()));
            input.urls.extend(own.iter().map(|(url, _)| url.clone()));
            let mut bursts = bursts(own);
            if page.is_some() && bursts.len() > 1 {
                late += bursts.drain(1..).flatten().count();
            }
            input.visits.extend(bursts);
        }
        input.notes.extend((not_get > 0).then(|| format!("requests other than GET left out: {not_get}")));
        input.notes.extend(other_hosts(&elsewhere));
        input.notes.extend((late > 0).then(|| {
            format!("requests that come over {IDLE:?} after the rest of their page, and may start a lease of their own: {late}")
        }));
        input.checked(&paths[0])
    }

    fn checked(mut self, source: &Path) -> Result<Self> {
        self.urls.sort_unstable();
        self.urls.dedup();
        let (count, source) = (self.urls.len(), source.display());
        ensure!(count > 0, "{source} has nothing to fetch");
        ensure!(
            count <= MAX_URLS,
            "{source} has {count} URLs, and the limit is {MAX_URLS}; list a sample for --urls"
        );
        Ok(self)
    }
}

/// The note on objects that the back end is not asked for.
pub(crate) fn other_hosts(hosts: &BTreeSet<String>) -> Option<String> {
    (!hosts.is_empty()).then(|| {
        format!(
            "objects on other hosts are not tunnelled, and can show the page: {}; with --root, --host names your own",
            crate::report::some_of(hosts)
        )
    })
}

/// Cuts requests, which are in order of time, wherever none was in progress for [`IDLE`].
fn bursts(entries: Vec<(Url, har::Entry)>) -> Vec<Vec<Fetch>> {
    let mut bursts: Vec<Vec<Fetch>> = Vec::new();
    let Some(mut origin) = entries.first().map(|(_, entry)| entry.started) else { return bursts };
    let mut busy_until = Duration::ZERO;
    for (url, har::Entry { started, time, body_bytes, .. }) in entries {
        let mut start = started.duration_since(origin).unwrap_or_default();
        if bursts.is_empty() || start.saturating_sub(busy_until) > IDLE {
            bursts.push(Vec::new());
            (origin, start, busy_until) = (started, Duration::ZERO, Duration::ZERO);
        }
        let end = start.saturating_add(time);
        busy_until = busy_until.max(end);
        bursts.last_mut().expect("one was just added").push(Fetch { url, start, end, body_bytes });
    }
    bursts
}

#[cfg(test)]
mod tests {
    use std::fs;

    use serde_json::json;

    use super::*;

    #[test]
    fn a_file_keeps_its_name_in_its_url() {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir(root.path().join("a b")).unwrap();
        for name in ["a b/100%41?#.html", "café"] {
            fs::write(root.path().join(name), "").unwrap();
        }
        let urls = Input::from_root(root.path(), "site:81").unwrap().urls;
        let urls: Vec<_> = urls.iter().map(Url::as_str).collect();
        assert_eq!(urls, ["http://site:81/a%20b/100%2541%3F%23.html", "http://site:81/caf%C3%A9"]);
    }

    #[test]
    fn an_archive_gives_the_sites_own_gets_as_page_loads() {
        let entry = |(page, seconds, method, url)| {
            let started = format!("2026-03-01T09:00:0{seconds}Z");
            json!({ "pageref": page, "startedDateTime": started, "time": 50, "request": { "method": method, "url": url } })
        };
        let entries = [
            ("1", "0.2", "GET", "https://site/a.css"),
            ("1", "0.0", "GET", "https://site/a#top"),
            ("1", "0.3", "GET", "https://cdn/x.js"),
            ("1", "0.3", "GET", "data:,"),
            ("1", "0.4", "POST", "https://site/buy"),
            ("1", "5.0", "GET", "https://site/poll"),
            ("2", "6.0", "GET", "https://site/b"),
        ];
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, json!({ "log": { "entries": entries.map(entry) } }).to_string()).unwrap();
        let input = Input::from_archives(&[file.path().into()]).unwrap();
        assert_eq!(input.urls.iter().map(Url::path).collect::<Vec<_>>(), ["/a", "/a.css", "/b", "/poll"]);
        let starts =
            |visit: &Vec<Fetch>| visit.iter().map(|fetch| fetch.start.as_millis()).collect::<Vec<_>>();
        assert_eq!(input.visits.iter().map(starts).collect::<Vec<_>>(), [vec![0, 200], vec![0]]);
        assert_eq!(input.notes.len(), 3, "{:?}", input.notes);
    }
}
