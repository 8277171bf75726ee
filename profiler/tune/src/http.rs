//! An HTTP client that connects to one address, whatever a URL or a redirect names.

use std::io::{self, Read};
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Result, ensure};
use ureq::http::{HeaderName, HeaderValue, Response, header};
use ureq::{Agent, Body};
use url::{Position, Url};

/// The connections that a browser opens to one host.
pub(crate) const CONNECTIONS: usize = 6;
/// How long a server may be silent.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(60);

/// A header of a request.
pub(crate) type Header = (HeaderName, HeaderValue);

/// Asks for a compressed body, as a browser does.
pub(crate) const GZIP: Header = (header::ACCEPT_ENCODING, HeaderValue::from_static("gzip"));

/// Its connections stay open until it is dropped.
pub(crate) struct Client {
    agent: Agent,
    address: SocketAddr,
}

impl Client {
    pub(crate) fn new(address: SocketAddr) -> Self {
        let config = Agent::config_builder()
            .proxy(None)
            .max_redirects(0)
            .http_status_as_error(false)
            .max_idle_connections_per_host(CONNECTIONS)
            .user_agent(concat!("pacer-tune/", env!("CARGO_PKG_VERSION")))
            .timeout_connect(Some(TIMEOUT))
            .timeout_per_read(Some(TIMEOUT));
        Self { agent: config.build().new_agent(), address }
    }

    /// Sends a GET in plain HTTP, and returns once the response's head has come. The URL's host goes in the `Host` header.
    pub(crate) fn get(&self, url: &Url, headers: impl IntoIterator<Item = Header>) -> Result<Response<Body>> {
        let request =
            self.agent.get(format!("http://{}{}", self.address, target(url))).header(header::HOST, host(url));
        Ok(headers.into_iter().fold(request, |request, (name, value)| request.header(name, value)).call()?)
    }
}

/// Reads up to `limit` bytes of a body. It fails if the body breaks off, or if the status is none of those `expected`.
pub(crate) fn finish(response: Response<Body>, expected: &[u16], limit: u64) -> Result<()> {
    let status = response.status().as_u16();
    io::copy(&mut response.into_body().into_reader().take(limit), &mut io::sink())?;
    ensure!(expected.contains(&status), "the status was {status}, and {} without Pacer", expected[0]);
    Ok(())
}

/// The host, with its port unless that is the scheme's.
pub(crate) fn host(url: &Url) -> &str {
    &url[Position::BeforeHost..Position::AfterPort]
}

/// The path and the query.
pub(crate) fn target(url: &Url) -> &str {
    &url[Position::BeforePath..Position::AfterQuery]
}

/// The one spelling of a web address: in plain HTTP, with no user or fragment. `None` for `data:` and other schemes.
pub(crate) fn normalise(url: &Url) -> Option<Url> {
    let is_web = matches!(url.scheme(), "http" | "https");
    is_web.then(|| Url::parse(&format!("http://{}{}", host(url), target(url))).ok()).flatten()
}
