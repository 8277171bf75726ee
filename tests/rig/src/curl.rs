//! curl, as every test runs it.

use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;

use pacer_build::tools::CURL;

use crate::process::TIMEOUT;

/// A curl that reads no settings of the user's, and is [`CurlExt::strict`].
pub fn command() -> Command {
    let mut curl = CURL.command();
    curl.arg("--disable").strict();
    curl
}

/// The flags that tests give to a curl, be it from [`command`] or from a recipe.
pub trait CurlExt {
    /// Go through no proxy, print only errors, and fail at the first error or at a hang.
    fn strict(&mut self) -> &mut Self;
    /// Verify the server against this certificate.
    fn trust(&mut self, certificate: &Path) -> &mut Self;
    /// Connect to `address`, whatever host a URL names.
    fn connect_to(&mut self, address: SocketAddr) -> &mut Self;
    /// Fetch `url`, and write its body to `file`.
    fn download(&mut self, url: &str, file: &Path) -> &mut Self;
}

impl CurlExt for Command {
    fn strict(&mut self) -> &mut Self {
        self.args(["--silent", "--show-error", "--fail", "--fail-early", "--noproxy", "*"]);
        self.args(["--max-time", &TIMEOUT.as_secs().to_string()])
    }

    fn trust(&mut self, certificate: &Path) -> &mut Self {
        self.arg("--cacert").arg(certificate)
    }

    fn connect_to(&mut self, address: SocketAddr) -> &mut Self {
        self.args(["--connect-to", &format!("::{address}")])
    }

    fn download(&mut self, url: &str, file: &Path) -> &mut Self {
        self.args([url, "--output"]).arg(file)
    }
}
