//! A generated site on two hosts, which nginx serves over HTTP/2, and the checks that a browser got all of it.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use pacer_rig::chromium::Chromium;
use pacer_rig::netns::Namespace;
use pacer_rig::nginx::Nginx;
use pacer_rig::process::wait_for;
use pacer_rig::scratch::Scratch;
use serde_json::Value;

pub(super) const PORT: u16 = 8443;
const WWW: &str = "https://www.example.test";
const STATIC: &str = "https://static.example.test";

pub(super) struct Page {
    pub(super) name: &'static str,
    images: usize,
    /// Of its largest object.
    bytes: usize,
}

pub(super) const PAGES: [Page; 4] = [
    Page { name: "contact", images: 3, bytes: 20_000 },
    Page { name: "news", images: 12, bytes: 25_000 },
    Page { name: "report", images: 4, bytes: 90_000 },
    Page { name: "gallery", images: 9, bytes: 60_000 },
];

impl Page {
    /// The body at each URL. One style sheet imports another, so that requests come in three waves.
    fn objects(&self) -> BTreeMap<String, String> {
        let (name, mut random) = (self.name, fastrand::Rng::with_seed(self.bytes as u64));
        let mut filler = || "x".repeat(random.usize(self.bytes / 4..self.bytes));
        let mut objects = BTreeMap::from([
            (
                format!("{WWW}/{name}/main.css"),
                format!("@import '{STATIC}/{name}/more.css'; /*{}*/", filler()),
            ),
            (format!("{STATIC}/{name}/more.css"), format!("img {{ width: 9px }} /*{}*/", filler())),
            (format!("{STATIC}/{name}/main.js"), format!("document.title = '{name}' //{}", filler())),
        ]);
        let mut html = format!(
            "<!doctype html><link rel=icon href=data:,><link rel=stylesheet href=main.css>\
             <script src={STATIC}/{name}/main.js></script>"
        );
        for (number, host) in (0..self.images).zip([STATIC, WWW].iter().cycle()) {
            let url = format!("{host}/{name}/{number}.svg");
            html += &format!("<img src={url}>");
            objects.insert(url, format!("<svg xmlns='http://www.w3.org/2000/svg'><!--{}--></svg>", filler()));
        }
        objects.insert(format!("{WWW}/{name}/index.html"), html);
        objects
    }
}

pub(super) struct Site<'a> {
    pub(super) nginx: Nginx<'a>,
    log: PathBuf,
}

impl<'a> Site<'a> {
    pub(super) fn start(scratch: &'a Scratch, host: &Namespace) -> Result<Self> {
        let (root, log) = (scratch.path("hosts"), scratch.path("access.log"));
        for (url, body) in PAGES.iter().flat_map(Page::objects) {
            let file = root.join(url.trim_start_matches("https://"));
            fs::create_dir_all(file.parent().context("a URL has no folder")?)?;
            fs::write(file, body)?;
        }
        let directives = format!(
            "listen {PORT} ssl http2;
             root {}/$host;
             access_log {};
             types {{ text/html html; text/css css; text/javascript js; image/svg+xml svg; }}
             add_header Cache-Control no-store;
             add_header Timing-Allow-Origin *;
             add_header Access-Control-Allow-Origin *;
             keepalive_requests 1000000;
             rewrite ^/go/(.*) {WWW}/$1/index.html redirect;",
            root.display(),
            log.display()
        );
        Ok(Self { nginx: Nginx::start_with(scratch, host, &[], &directives)?, log })
    }

    /// Loads a page through its redirect, and returns how long that took until the load event.
    pub(super) fn load(&self, browser: &mut Chromium, page: &Page) -> Result<Duration> {
        let (name, objects) = (page.name, page.objects());
        let logged = fs::read_to_string(&self.log)?.lines().count();
        browser.load(&format!("{WWW}/go/{name}"))?;

        let entries = browser.evaluate("performance.getEntries().map(entry => entry.toJSON())")?;
        let entries = entries.as_array().context("the page has no timings")?;
        for (url, body) in &objects {
            let entry = entries.iter().find(|entry| entry["name"] == **url).unwrap_or(&Value::Null);
            let is_whole =
                entry["nextHopProtocol"] == "h2" && entry["transferSize"].as_u64() > Some(body.len() as u64);
            ensure!(is_whole, "the page lacks {url}, of {} bytes: {entry}", body.len());
        }
        let shown =
            browser.evaluate("[...document.images].every(image => image.naturalWidth) && document.title")?;
        ensure!(shown == name, "the page {name} has a broken image or script");

        let lines = wait_for("nginx's log", || {
            let lines: Vec<_> =
                fs::read_to_string(&self.log)?.lines().skip(logged).map(String::from).collect();
            Ok(Some(lines).filter(|lines| lines.len() > objects.len()))
        })?;
        let count =
            |status: u16| lines.iter().filter(|line| line.contains(&format!("HTTP/2.0\" {status} "))).count();
        ensure!(
            [count(302), count(200), lines.len()] == [1, objects.len(), objects.len() + 1],
            "nginx should log a redirect and {} objects: {lines:#?}",
            objects.len()
        );
        let millis = entries.iter().find_map(|entry| entry["loadEventStart"].as_f64());
        Ok(Duration::from_secs_f64(millis.context("the page has no load time")? / 1e3))
    }
}
