//! What the back end answers to each URL.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, Read};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use flate2::read::MultiGzDecoder;
use ureq::http::{HeaderMap, header};
use url::Url;

use crate::http::{self, Client, GZIP, Header, TIMEOUT};
use crate::input::{Input, MAX_URLS, other_hosts};
use crate::references::{self, Reference};
use crate::{parallel, report};

/// The requests that the back end gets at once.
const WORKERS: usize = 4;
/// Only so much of a page or a style sheet is searched for objects.
const MAX_PARSED: usize = 16 << 20;
/// A larger size in a HAR file counts as this one, which no class is sensible for either.
const MAX_RECORDED_BYTES: u64 = 1 << 36;
/// A slower answer is timed again, since a cold cache or a stall of this machine may be the cause.
const SLOW: Duration = Duration::from_millis(10);

/// A URL and its response.
#[derive(Debug)]
pub(crate) struct Resource {
    pub(crate) url: Url,
    /// Whether the user gave the URL. Otherwise a page names it.
    pub(crate) is_listed: bool,
    pub(crate) status: u16,
    pub(crate) is_html: bool,
    pub(crate) head_bytes: u64,
    /// For a client that takes gzip.
    pub(crate) body_bytes: u64,
    /// For one that does not.
    pub(crate) plain_bytes: u64,
    /// Of its body. Two URLs with the same content do not hide each other.
    pub(crate) digest: u64,
    /// From the request to the response's head, and to its end.
    pub(crate) wait: Duration,
    pub(crate) time: Duration,
    /// The header with which a browser asks if its copy is still good.
    pub(crate) validator: Option<Header>,
    pub(crate) references: Vec<Reference>,
}

/// All that was fetched.
#[derive(Debug, Default)]
pub(crate) struct Site {
    pub(crate) resources: Vec<Resource>,
    places: BTreeMap<Url, usize>,
    has_several_hosts: bool,
    /// What was left out.
    pub(crate) notes: Vec<String>,
}

impl Site {
    /// Fetches the input's URLs from the back end. Unless a browser has recorded that, it also fetches what they name.
    pub(crate) fn survey(input: &Input, back_end: SocketAddr) -> Result<Self> {
        let hosts: BTreeSet<_> = input.urls.iter().map(http::host).collect();
        let clients: Vec<_> = (0..WORKERS).map(|_| Client::new(back_end)).collect();
        let mut site = Self { has_several_hosts: hosts.len() > 1, ..Self::default() };
        let mut seen: BTreeSet<_> = input.urls.iter().cloned().collect();
        let (mut next, mut elsewhere, mut failures) = (input.urls.clone(), BTreeSet::new(), Vec::new());
        let mut is_listed = true;
        while !next.is_empty() {
            let urls = std::mem::take(&mut next);
            for (url, result) in urls.iter().zip(parallel::map("fetching", &clients, &urls, measure)) {
                let resource = match result {
                    Ok(resource) => Resource { is_listed, ..resource },
                    Err(error) => {
                        failures.push(format!("{} ({error:#})", site.name(url)));
                        continue;
                    }
                };
                if is_listed && resource.status >= 400 {
                    failures.push(format!("{} (status {})", site.name(url), resource.status));
                }
                for Reference { url, .. } in resource.references.iter().filter(|_| input.visits.is_empty()) {
                    if !hosts.contains(http::host(url)) {
                        elsewhere.insert(http::host(url).to_owned());
                    } else if seen.insert(url.clone()) {
                        next.push(url.clone());
                    }
                }
                site.add(resource);
            }
            ensure!(seen.len() <= MAX_URLS, "the pages name over {MAX_URLS} URLs; list a sample for --urls");
            is_listed = false;
        }
        if !site.resources.iter().any(|resource| (200..300).contains(&resource.status)) {
            bail!(
                "{back_end} serves none of these URLs{}. It must speak plain HTTP. Check that it serves this site, and \
                 under this host name",
                failures.first().map_or(", and only redirects".into(), |first| format!(", such as {first}"))
            );
        }
        site.count_recorded_sizes(input);
        site.notes.extend(other_hosts(&elsewhere));
        site.notes.extend((!failures.is_empty()).then(|| {
            format!("URLs left out because the back end does not serve them: {}", report::some_of(&failures))
        }));
        Ok(site)
    }

    pub(crate) fn add(&mut self, resource: Resource) {
        self.places.insert(resource.url.clone(), self.resources.len());
        self.resources.push(resource);
    }

    /// A browser with cookies may have got more than this client does.
    fn count_recorded_sizes(&mut self, input: &Input) {
        for fetch in input.visits.iter().flatten() {
            if let Some((&place, bytes)) = self.places.get(&fetch.url).zip(fetch.body_bytes) {
                let resource = &mut self.resources[place];
                resource.body_bytes = resource.body_bytes.max(bytes.min(MAX_RECORDED_BYTES));
            }
        }
    }

    pub(crate) fn get(&self, url: &Url) -> Option<&Resource> {
        self.places.get(url).map(|&place| &self.resources[place])
    }

    /// Those that are no errors.
    pub(crate) fn served(&self) -> impl Iterator<Item = &Resource> {
        self.resources.iter().filter(|resource| resource.status < 400)
    }

    /// What the output calls a URL.
    pub(crate) fn name(&self, url: &Url) -> String {
        let host = if self.has_several_hosts { http::host(url) } else { "" };
        format!("{host}{}", http::target(url))
    }
}

impl Resource {
    /// The larger of its two bodies.
    pub(crate) fn largest_body(&self) -> u64 {
        self.body_bytes.max(self.plain_bytes)
    }
}

fn measure(client: &Client, url: &Url) -> Result<Resource> {
    let first = fetch(client, url)?;
    if first.wait <= SLOW {
        return Ok(first);
    }
    let second = fetch(client, url)?;
    Ok(if second.wait < first.wait { second } else { first })
}

fn fetch(client: &Client, url: &Url) -> Result<Resource> {
    let start = Instant::now();
    let (head, body) = client.get(url, [GZIP])?.into_parts();
    let wait = start.elapsed();
    let text = |name| head.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
    let media_type =
        text(header::CONTENT_TYPE).split(';').next().unwrap_or_default().trim().to_ascii_lowercase();
    let is_html = head.status.is_success() && matches!(&*media_type, "text/html" | "application/xhtml+xml");
    let is_css = head.status.is_success() && media_type == "text/css";

    let mut content =
        Content { start, bytes: 0, hasher: DefaultHasher::new(), kept: (is_html || is_css).then(Vec::new) };
    let mut wire = body.into_reader().take(u64::MAX);
    if text(header::CONTENT_ENCODING).eq_ignore_ascii_case("gzip") {
        io::copy(&mut MultiGzDecoder::new(&mut wire), &mut content)?;
    } else {
        io::copy(&mut wire, &mut content)?;
    }
    let time = start.elapsed();
    let references = match &content.kept {
        Some(html) if is_html => references::in_html(url, html),
        Some(css) => references::in_css(url, css),
        None if head.status.is_redirection() => references::in_location(url, text(header::LOCATION)),
        None => Vec::new(),
    };
    Ok(Resource {
        url: url.clone(),
        is_listed: false,
        status: head.status.as_u16(),
        is_html,
        head_bytes: head_bytes(&head.headers),
        body_bytes: u64::MAX - wire.limit(),
        plain_bytes: content.bytes,
        digest: content.hasher.finish(),
        wait,
        time,
        validator: [
            (header::ETAG, header::IF_NONE_MATCH),
            (header::LAST_MODIFIED, header::IF_MODIFIED_SINCE),
        ]
        .into_iter()
        .find_map(|(given, asked)| Some((asked, head.headers.get(given)?.clone()))),
        references,
    })
}

/// With room for a long status line.
fn head_bytes(headers: &HeaderMap) -> u64 {
    48 + headers.iter().map(|(name, value)| (name.as_str().len() + value.len() + 4) as u64).sum::<u64>()
}

/// Takes in a decoded body.
struct Content {
    start: Instant,
    bytes: u64,
    hasher: DefaultHasher,
    kept: Option<Vec<u8>>,
}

impl io::Write for Content {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.start.elapsed() > TIMEOUT {
            return Err(io::Error::other(format!("it has not ended after {TIMEOUT:?}")));
        }
        self.bytes += bytes.len() as u64;
        self.hasher.write(bytes);
        if let Some(kept) = &mut self.kept {
            kept.extend(&bytes[..bytes.len().min(MAX_PARSED - kept.len())]);
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
impl Resource {
    /// One that the back end serves at once.
    pub(crate) fn example(path: &str, bytes: u64, references: &[(&str, references::Role)]) -> Self {
        let url = |path| Url::parse("http://site").unwrap().join(path).unwrap();
        Self {
            url: url(path),
            is_listed: true,
            status: 200,
            is_html: path.ends_with(".html"),
            head_bytes: 0,
            body_bytes: bytes,
            plain_bytes: bytes,
            digest: bytes,
            wait: Duration::ZERO,
            time: Duration::ZERO,
            validator: None,
            references: references.iter().map(|&(path, role)| Reference { url: url(path), role }).collect(),
        }
    }
}
