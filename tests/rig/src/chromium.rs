//! One tab of a headless Chromium, driven over the DevTools protocol.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::process::{TIMEOUT, wait_until};
use crate::scratch::Scratch;

/// A running browser, which ends when this is dropped.
pub struct Chromium {
    child: Child,
    pipe: BufReader<UnixStream>,
    session: Option<Value>,
    calls: u64,
    has_loaded: bool,
}

impl Chromium {
    /// Starts `browser`, a command for Chromium that takes more arguments, with a new profile.
    pub fn start(scratch: &Scratch, browser: &Command) -> Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_read_timeout(Some(TIMEOUT))?;
        let (log, home) = (File::create(scratch.path("chromium.log"))?, scratch.path("chromium"));
        // It reads descriptor 3 and writes descriptor 4.
        let mut command = Command::new("sh");
        command.args(["-c", "exec \"$@\" 3<&0 4>&0 </dev/null", "sh"]);
        command.arg(browser.get_program()).args(browser.get_args());
        // Its sandbox refuses to run as root.
        command.args(["--headless", "--no-sandbox", "--disable-gpu", "--disable-component-update"]);
        command.args(["--no-first-run", "--remote-debugging-pipe"]);
        command.arg(format!("--user-data-dir={}", home.display())).env("HOME", home);
        // A network namespace does not keep it from the machine's message buses.
        command.envs(["DBUS_SYSTEM_BUS_ADDRESS", "DBUS_SESSION_BUS_ADDRESS"].map(|bus| (bus, "disabled:")));
        let child = command.stdin(OwnedFd::from(theirs)).stdout(log.try_clone()?).stderr(log).spawn()?;
        drop(command);

        let mut this = Self { child, pipe: BufReader::new(ours), session: None, calls: 0, has_loaded: false };
        let tab = this.call("Target.createTarget", json!({ "url": "about:blank" }))?;
        let attached =
            this.call("Target.attachToTarget", json!({ "targetId": tab["targetId"], "flatten": true }))?;
        this.session = Some(attached["sessionId"].clone());
        this.call("Page.enable", json!({}))?;
        Ok(this)
    }

    /// Goes to `url`, and waits for its load event.
    pub fn load(&mut self, url: &str) -> Result<()> {
        let result = self.call("Page.navigate", json!({ "url": url }))?;
        ensure!(result["errorText"].is_null(), "Chromium cannot load {url}: {}", result["errorText"]);
        // Events from before this answer are about the last page.
        self.has_loaded = false;
        while !self.has_loaded {
            self.receive().with_context(|| format!("while loading {url}"))?;
        }
        Ok(())
    }

    /// Empties its HTTP cache.
    pub fn clear_cache(&mut self) -> Result<()> {
        self.call("Network.clearBrowserCache", json!({})).map(drop)
    }

    /// The value of a JavaScript expression in the page.
    pub fn evaluate(&mut self, expression: &str) -> Result<Value> {
        let result =
            self.call("Runtime.evaluate", json!({ "expression": expression, "returnByValue": true }))?;
        ensure!(result["exceptionDetails"].is_null(), "{expression} threw {}", result["exceptionDetails"]);
        Ok(result["result"]["value"].clone())
    }

    fn call(&mut self, method: &str, parameters: Value) -> Result<Value> {
        self.calls += 1;
        let mut request = json!({ "id": self.calls, "method": method });
        request["params"] = parameters;
        if let Some(session) = &self.session {
            request["sessionId"] = session.clone();
        }
        self.pipe.get_mut().write_all(format!("{request}\0").as_bytes())?;
        loop {
            let mut message = self.receive().with_context(|| format!("while waiting for {method}"))?;
            if message["id"] == self.calls {
                ensure!(message["error"].is_null(), "{method} failed: {}", message["error"]);
                return Ok(message["result"].take());
            }
        }
    }

    fn receive(&mut self) -> Result<Value> {
        let mut bytes = Vec::new();
        self.pipe.read_until(0, &mut bytes).context("Chromium is silent")?;
        let message: Value = serde_json::from_slice(bytes.strip_suffix(&[0]).context("Chromium ended")?)?;
        self.has_loaded |= message["method"] == "Page.loadEventFired";
        Ok(message)
    }
}

impl Drop for Chromium {
    /// It ends, with its children, when its pipe does.
    fn drop(&mut self) {
        let _ = self.pipe.get_ref().shutdown(Shutdown::Both);
        if wait_until("Chromium to end", || Ok(self.child.try_wait()?.is_some())).is_err() {
            let _ = self.child.kill().and_then(|()| self.child.wait());
        }
    }
}
