//! curl, as every check runs it.

use std::process::Command;

use pacer_build::tools::CURL;

use crate::process::TIMEOUT;

/// It reads no settings of the user's, and is [`strict`].
pub fn command() -> Command {
    let mut curl = CURL.command();
    strict(curl.arg("--disable"));
    curl
}

/// Makes a curl go through no proxy, print only errors, and fail at the first error or at a hang.
pub fn strict(curl: &mut Command) -> &mut Command {
    curl.args(["--silent", "--show-error", "--fail", "--fail-early", "--noproxy", "*"]);
    curl.args(["--max-time", &TIMEOUT.as_secs().to_string()])
}
