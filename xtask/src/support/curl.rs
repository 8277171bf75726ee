//! curl, as every check runs it.

use std::process::Command;

use super::process::PATIENCE;
use super::tools::CURL;

/// It reads no settings of the user's, and is [`strict`].
pub(crate) fn command() -> Command {
    let mut curl = CURL.command();
    strict(curl.arg("--disable"));
    curl
}

/// Makes a curl go through no proxy, print only errors, and fail at the first error or at a hang.
pub(crate) fn strict(curl: &mut Command) -> &mut Command {
    curl.args(["--silent", "--show-error", "--fail", "--fail-early", "--noproxy", "*"]);
    curl.args(["--max-time", &PATIENCE.as_secs().to_string()])
}
