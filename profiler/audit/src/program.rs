//! The program that makes the traffic: curl for one fetch, or the user's own command for a whole session.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{Read, Seek};
use std::process::{Command, ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

/// The longest that a fetch may take, and that data may flow after it.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(60);
/// curl's statuses for a connection that broke: in the TLS handshake, while sending, and while receiving.
const RESET: [i32; 3] = [35, 55, 56];
const URL: &str = "{}";
/// The most of a program's errors that is read.
const MAX_ERRORS: u64 = 4096;

/// Runs the program, and counts its failures.
///
/// A fitted class lets some responses overrun. That must not show on the wire, so such fetches are judged with the rest.
/// But an audit of a URL that mostly fails would pass, and mean nothing.
pub(crate) struct Fetcher<'a> {
    /// Empty for curl.
    command: &'a [String],
    curl_arguments: &'a [OsString],
    failures: BTreeMap<&'a str, u16>,
    most_failures: u16,
    /// Why the last fetch failed, if it did.
    pub(crate) last_failure: Option<String>,
}

impl<'a> Fetcher<'a> {
    pub(crate) fn new(command: &'a [String], curl_arguments: &'a [OsString], rounds: u16) -> Result<Self> {
        ensure!(
            command.is_empty() || command[1..].iter().any(|argument| argument.contains(URL)),
            "the command would do the same for every URL; put {URL} in its arguments, where the URL goes"
        );
        Ok(Self {
            command,
            curl_arguments,
            failures: BTreeMap::new(),
            most_failures: rounds / 5,
            last_failure: None,
        })
    }

    pub(crate) fn fetch(&mut self, url: &'a str) -> Result<()> {
        // A file, because a browser's children would keep a pipe open.
        let (mut command, mut errors, mut said) = (self.command(url), tempfile::tempfile()?, Vec::new());
        let child = command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(errors.try_clone()?).spawn();
        let program = command.get_program().display();
        let mut child =
            child.with_context(|| format!("cannot run {program}; install it, and put it on the PATH"))?;
        let exit = pidfd_open(Pid::from_child(&child), PidfdFlags::empty())?;
        if poll(&mut [PollFd::new(&exit, PollFlags::IN)], Some(&Timespec::try_from(TIMEOUT)?))? == 0 {
            child.kill().and_then(|()| child.wait())?;
            bail!("{program} took over {TIMEOUT:?} to fetch {url}");
        }
        let status = child.wait()?;
        errors.rewind()?;
        errors.take(MAX_ERRORS).read_to_end(&mut said)?;
        self.judge(url, status, String::from_utf8_lossy(&said).trim())
    }

    fn command(&self, url: &str) -> Command {
        if let [program, arguments @ ..] = self.command {
            let mut command = Command::new(program);
            command.args(arguments.iter().map(|argument| argument.replace(URL, url)));
            return command;
        }
        let mut curl = Command::new("curl");
        curl.args(["--disable", "--silent", "--show-error", "--fail", "--globoff", "--noproxy", "*"]);
        curl.args(["--proto", "=http,https"]).args(self.curl_arguments).args(["--url", url]);
        curl
    }

    fn judge(&mut self, url: &'a str, status: ExitStatus, said: &str) -> Result<()> {
        self.last_failure = (!status.success()).then(|| format!("cannot fetch {url} ({status}): {said}"));
        let Some(failure) = &self.last_failure else { return Ok(()) };
        let may_be_reset = |code| !self.command.is_empty() || RESET.contains(&code);
        ensure!(status.code().is_some_and(may_be_reset), "{failure}");
        let count = self.failures.entry(url).or_default();
        *count += 1;
        ensure!(
            *count <= self.most_failures,
            "{failure}\n{count} of its fetches have failed; see the server's log too"
        );
        Ok(())
    }

    pub(crate) fn warning(&self) -> Option<String> {
        let count: u16 = self.failures.values().sum();
        let how = if self.command.is_empty() { "were reset" } else { "failed" };
        (count > 0).then(|| format!("Fetches that {how}, and judged with the rest: {count}."))
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;

    use super::*;

    #[test]
    fn a_few_resets_draw_a_warning_and_other_failures_an_error() {
        let (mut curl, exit) =
            (Fetcher::new(&[], &[], 10).unwrap(), |code: i32| ExitStatus::from_raw(code << 8));
        assert!(curl.judge("a", exit(0), "").is_ok() && curl.warning().is_none());
        assert!(curl.judge("a", exit(22), "").is_err());
        assert_eq!(
            ["a", "b", "a", "a"].map(|url| curl.judge(url, exit(56), "").is_ok()),
            [true, true, true, false]
        );
        assert!(curl.warning().unwrap().ends_with(": 4."));
    }

    #[test]
    fn a_command_gets_the_url_as_text_and_must_name_it() {
        let words = |words: &[&str]| words.iter().map(ToString::to_string).collect::<Vec<_>>();
        let (test, missing) =
            (words(&["test", "at={}", "=", "at=$(x); *"]), words(&["no-such-browser", "{}"]));
        let mut fetcher = Fetcher::new(&test, &[], 0).unwrap();
        assert!(fetcher.fetch("$(x); *").is_ok() && fetcher.fetch("other").is_err());
        let error = Fetcher::new(&missing, &[], 50).unwrap().fetch("a").unwrap_err();
        assert!(error.to_string().contains("no-such-browser"), "{error}");
        assert!(Fetcher::new(&words(&["true"]), &[], 5).is_err());
    }
}
