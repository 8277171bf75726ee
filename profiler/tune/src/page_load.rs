//! What a browser with an empty cache asks for when it opens a URL, and what each request waits for.
//!
//! The pauses are those of Chromium on two cores that it shares with other work.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::time::Duration;

use crate::input::{Fetch, Input};
use crate::references::{Reference, Role};
use crate::site::{Resource, Site};

/// From a part of a page to the requests for the objects that it names.
const PARSE: Duration = Duration::from_millis(60);
/// From a style sheet or a redirect to the request that it causes.
const FOLLOW: Duration = Duration::from_millis(15);
/// From a page's last script to its first layout: so long, and so much more for each kB of HTML.
const LAYOUT: (Duration, Duration) = (Duration::from_millis(60), Duration::from_micros(300));
/// Likewise, to the load event, after which the icon is fetched.
const LOAD_EVENT: (Duration, Duration) = (Duration::from_millis(120), Duration::from_millis(2));
/// A longer pause in a HAR file, during a long poll, counts as this one.
const MAX_PAUSE: Duration = Duration::from_secs(5);
/// Further requests of one page are left out.
const MAX_REQUESTS: usize = 1000;

/// The requests of one load. The first is for the URL that was opened.
#[derive(Debug)]
pub(crate) struct PageLoad<'a> {
    pub(crate) requests: Vec<Request<'a>>,
    /// The requests that wait for all of the others that can be made.
    pub(crate) last: Vec<usize>,
}

/// One request of a load.
#[derive(Debug)]
pub(crate) struct Request<'a> {
    pub(crate) resource: &'a Resource,
    /// From what it waits for until it is sent.
    pub(crate) pause: Duration,
    /// The requests that wait for the start of its response, and those that wait for the end.
    pub(crate) after_start: Vec<usize>,
    pub(crate) after_end: Vec<usize>,
}

impl<'a> PageLoad<'a> {
    /// A load for each page, and one for each other URL that the user gave and no page loads.
    pub(crate) fn all(site: &'a Site, input: &Input) -> Vec<Self> {
        let mut loads: Vec<_> = input.visits.iter().filter_map(|visit| Self::recorded(site, visit)).collect();
        // Of several visits to one page, the largest counts.
        loads.sort_by_key(|load| (&load.document().url, Reverse(load.bytes())));
        loads.dedup_by_key(|load| &load.document().url);
        let listed = || {
            site.served()
                .filter(|resource| resource.is_listed)
                .map(|resource| Self::predicted(site, resource))
        };
        if loads.is_empty() {
            loads.extend(listed().filter(Self::is_page));
        }
        let loaded: BTreeSet<_> =
            loads.iter().flat_map(|load| &load.requests).map(|request| request.resource.url.path()).collect();
        loads.extend(listed().filter(|load| !loaded.contains(load.document().url.path())));
        loads
    }

    /// The fetch of one file, and nothing more.
    pub(crate) fn new(document: &'a Resource) -> Self {
        let mut load = Self { requests: Vec::new(), last: Vec::new() };
        load.push(document, Duration::ZERO);
        load
    }

    fn push(&mut self, resource: &'a Resource, pause: Duration) -> usize {
        self.requests.push(Request { resource, pause, after_start: Vec::new(), after_end: Vec::new() });
        self.requests.len() - 1
    }

    /// From what the responses name.
    pub(crate) fn predicted(site: &'a Site, document: &'a Resource) -> Self {
        let (mut load, mut seen) = (Self::new(document), BTreeSet::from([&document.url]));
        let (mut late, mut parent) = (Vec::new(), 0);
        while let Some(&Request { resource, .. }) = load.requests.get(parent) {
            for Reference { url, role } in &resource.references {
                let Some(object) = site.get(url).filter(|_| load.requests.len() < MAX_REQUESTS) else {
                    continue;
                };
                let pause = match role {
                    Role::Layout | Role::Icon => {
                        late.push((*role, object));
                        continue;
                    }
                    _ if !seen.insert(url) => continue,
                    Role::Head | Role::Body => PARSE,
                    Role::Import | Role::Location => FOLLOW,
                };
                let (request, parent) = (load.push(object, pause), &mut load.requests[parent]);
                if *role == Role::Head { &mut parent.after_start } else { &mut parent.after_end }
                    .push(request);
            }
            parent += 1;
        }
        let html = load
            .requests
            .iter()
            .filter(|request| request.resource.is_html)
            .map(|request| request.resource.plain_bytes);
        let kilobytes = u32::try_from(html.sum::<u64>() / 1000).unwrap_or(u32::MAX);
        for (role, object) in late {
            if load.requests.len() < MAX_REQUESTS && seen.insert(&object.url) {
                let (fixed, for_each_kilobyte) = if role == Role::Icon { LOAD_EVENT } else { LAYOUT };
                let request = load.push(object, fixed + for_each_kilobyte * kilobytes);
                load.last.push(request);
            }
        }
        load
    }

    /// From what a browser did. A request is taken to wait for the response that ended last before it, if any had.
    fn recorded(site: &'a Site, visit: &[Fetch]) -> Option<Self> {
        let fetches = visit.iter().filter_map(|fetch| Some((fetch, site.get(&fetch.url)?)));
        let fetches: Vec<_> = fetches.take(MAX_REQUESTS).collect();
        let &(first, document) = fetches.first()?;
        let mut load = Self::new(document);
        for (place, &(fetch, resource)) in fetches.iter().enumerate().skip(1) {
            // What came from a cache took no time, and held nothing up.
            let earlier = fetches[..place].iter().map(|(fetch, _)| fetch).enumerate();
            let ended =
                earlier.filter(|(_, earlier)| earlier.body_bytes.is_some() && earlier.end <= fetch.start);
            match ended.max_by_key(|(_, earlier)| earlier.end) {
                Some((parent, earlier)) => {
                    let request = load.push(resource, (fetch.start - earlier.end).min(MAX_PAUSE));
                    load.requests[parent].after_end.push(request);
                }
                None => {
                    let request = load.push(resource, (fetch.start - first.start).min(PARSE));
                    load.requests[0].after_start.push(request);
                }
            }
        }
        Some(load)
    }

    /// What was opened.
    pub(crate) fn document(&self) -> &'a Resource {
        self.requests[0].resource
    }

    /// What it shows, after any redirects.
    pub(crate) fn content(&self) -> &'a Resource {
        let mut resources = self.requests.iter().map(|request| request.resource);
        resources.find(|resource| !(300..400).contains(&resource.status)).unwrap_or(self.document())
    }

    pub(crate) fn is_page(&self) -> bool {
        self.content().is_html
    }

    /// Whether it is a page with objects, other than the icon that every page has.
    pub(crate) fn has_objects(&self) -> bool {
        let is_icon = |resource: &Resource| {
            self.content()
                .references
                .iter()
                .any(|reference| reference.role == Role::Icon && reference.url == resource.url)
        };
        let resources = self.requests.iter().map(|request| request.resource);
        self.is_page() && resources.filter(|it| (200..300).contains(&it.status) && !is_icon(it)).count() > 1
    }

    /// Of all its responses.
    pub(crate) fn bytes(&self) -> u64 {
        self.requests.iter().map(|request| request.resource.head_bytes + request.resource.body_bytes).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn site() -> Site {
        let mut site = Site::default();
        let page =
            [("/a.css", Role::Head), ("/i.png", Role::Icon), ("/b.js", Role::Body), ("/a.css", Role::Body)];
        site.add(Resource::example("/p.html", 100_000, &page));
        site.add(Resource::example("/a.css", 1, &[("/a.css", Role::Import), ("/f.woff", Role::Layout)]));
        site.add(Resource::example("/bare.html", 1, &[("/i.png", Role::Icon)]));
        for path in ["/b.js", "/i.png", "/f.woff", "/report.pdf"] {
            site.add(Resource::example(path, 1, &[]));
        }
        site
    }

    fn pauses(load: &PageLoad<'_>) -> Vec<(String, u128)> {
        load.requests
            .iter()
            .map(|request| (request.resource.url.path().into(), request.pause.as_millis()))
            .collect()
    }

    #[test]
    fn a_page_asks_for_each_object_once_and_for_fonts_and_its_icon_last() {
        let site = site();
        let loads = PageLoad::all(&site, &Input::default());
        let kinds: Vec<_> = loads
            .iter()
            .map(|load| (load.document().url.path(), load.is_page(), load.has_objects()))
            .collect();
        assert_eq!(
            kinds,
            [("/p.html", true, true), ("/bare.html", true, false), ("/report.pdf", false, false)]
        );
        let expected = [("/p.html", 0), ("/a.css", 60), ("/b.js", 60), ("/i.png", 320), ("/f.woff", 90)];
        assert_eq!(pauses(&loads[0]), expected.map(|(path, pause)| (path.into(), pause)));
        let Request { after_start, after_end, .. } = &loads[0].requests[0];
        assert_eq!([after_start, after_end, &loads[0].last], [&vec![1], &vec![2], &vec![3, 4]]);
    }

    #[test]
    fn a_recorded_request_waits_for_the_last_response_from_the_network() {
        let site = site();
        let fetch = |(place, start, end, body_bytes): (usize, _, _, _)| {
            let [start, end] = [start, end].map(Duration::from_millis);
            Fetch { url: site.resources[place].url.clone(), start, end, body_bytes }
        };
        let visit = [(0, 0, 90, Some(1)), (1, 40, 150, Some(1)), (3, 160, 160, None), (6, 650, 700, Some(1))]
            .map(fetch);
        let load = PageLoad::recorded(&site, &visit).unwrap();
        assert_eq!(pauses(&load).iter().map(|(_, pause)| *pause).collect::<Vec<_>>(), [0, 40, 10, 500]);
        assert_eq!([&load.requests[0].after_start, &load.requests[1].after_end], [&vec![1], &vec![2, 3]]);
    }
}
