//! A private `pacer serve` in front of the back end, and its clients, all on loopback and under keys of their own.

use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use pacer_abi::Leak;
use pacer_config::key;
use pacer_schedule::ClassesFile;
use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};
use serde_json::Value;
use tempfile::TempDir;

use crate::http::TIMEOUT;
use crate::tap::Tap;

/// A tunnel takes one load at a time, and mostly waits for its schedule. So several run at once.
const CLIENTS: usize = 8;
/// Nothing here is judged to the microsecond, so the shapers leave the machine to its other work.
const CLIENT_SETTINGS: &str = "[shaper]\nrealtime = false\nepoch = \"1ms\"\n";

/// A temporary folder that only this user can enter. Its files show what Pacer hides, and outlast a run that is killed.
pub(crate) fn private_dir() -> Result<TempDir> {
    Ok(tempfile::Builder::new().prefix("pacer-tune-").permissions(Permissions::from_mode(0o700)).tempdir()?)
}

/// What a private server is started from.
#[derive(Clone, Copy)]
pub(crate) struct Launcher<'a> {
    /// The `pacer` program.
    pub(crate) program: &'a Path,
    pub(crate) back_end: SocketAddr,
}

/// A running server and its clients. They end when this is dropped.
pub(crate) struct Tunnels {
    pub(crate) clients: Vec<Tunnel>,
    server: Process,
    dir: TempDir,
}

/// One client's tunnel.
pub(crate) struct Tunnel {
    /// Where it takes TCP connections.
    pub(crate) address: SocketAddr,
    pub(crate) tap: Tap,
    process: Process,
}

impl Launcher<'_> {
    /// Serves these classes and this map, and waits until each client's tunnel is up. With `log`, the server records.
    pub(crate) fn start(
        &self,
        classes: &ClassesFile,
        map: Option<&str>,
        log: Option<&Path>,
    ) -> Result<Tunnels> {
        let dir = private_dir()?;
        let mut classes = classes.clone();
        classes.set("shaper", "spin", false);
        classes.set("shaper", "realtime", false);
        fs::write(dir.path().join("classes.toml"), classes.to_string())?;
        fs::write(dir.path().join("client.toml"), CLIENT_SETTINGS)?;
        let keys: Vec<_> = (0..CLIENTS).map(|number| format!("{number}.key")).collect();
        for name in &keys {
            key::save(dir.path().join(name), &key::generate()?)?;
        }

        let mut serve = Command::new(self.program);
        serve.args(["serve", "--to", &self.back_end.to_string(), "--classes", "classes.toml", "--key", "."]);
        if let Some(map) = map {
            fs::write(dir.path().join("site.map"), map)?;
            serve.args(["--map", "site.map"]);
        }
        if let Some(log) = log {
            serve.arg("--record").arg(log);
        }
        let (server, address) = Process::start(serve, dir.path(), "serve")?;
        let connect = |key: &String| {
            let (tap, mut connect) = (Tap::start(address)?, Command::new(self.program));
            connect.args(["connect", &tap.address.to_string(), "--config", "client.toml", "--key", key]);
            let (process, address) = Process::start(connect, dir.path(), &key.replace(".key", "-connect"))?;
            Ok(Tunnel { address, tap, process })
        };
        let clients: Vec<_> = keys.iter().map(connect).collect::<Result<_>>()?;
        clients.iter().try_for_each(|client| client.process.wait_for_tunnel())?;
        Ok(Tunnels { clients, server, dir })
    }
}

impl Tunnels {
    /// How often the server's ledger has counted an event.
    pub(crate) fn count(&self, leak: Leak) -> Result<u64> {
        self.server.status()?["ledger"][leak.name()]["count"]
            .as_u64()
            .context("the private server has no ledger")
    }

    /// Stops the server, which then writes the rest of its log.
    pub(crate) fn stop(self) -> Result<()> {
        drop((self.clients, self.server));
        Ok(self.dir.close()?)
    }
}

/// A `pacer serve` or a `pacer connect`.
struct Process {
    child: Child,
    program: OsString,
    /// Its status socket and its log have this path, with an extension.
    files: PathBuf,
}

impl Process {
    /// Returns once it listens, on a free port.
    fn start(mut command: Command, dir: &Path, name: &str) -> Result<(Self, SocketAddr)> {
        let files = dir.join(name);
        command
            .args(["--listen", "127.0.0.1:0", "--status"])
            .arg(files.with_extension("sock"))
            .current_dir(dir);
        command
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(File::create(files.with_extension("log"))?);
        end_with_this_thread(&mut command);
        let child =
            command.spawn().with_context(|| format!("cannot run {}", command.get_program().display()))?;
        let mut process = Self { child, program: command.get_program().into(), files };
        let mut line = String::new();
        BufReader::new(process.child.stdout.as_mut().expect("it is piped")).read_line(&mut line)?;
        let address = line.trim().strip_prefix("listening on ").and_then(|address| address.parse().ok());
        let address =
            address.with_context(|| format!("the private tunnel did not start: {}", process.last_words()))?;
        Ok((process, address))
    }

    fn status(&self) -> Result<Value> {
        let mut command = Command::new(&self.program);
        let output =
            command.args(["status", "--json", "--socket"]).arg(self.files.with_extension("sock")).output()?;
        ensure!(output.status.success(), "the private tunnel has ended: {}", self.last_words());
        Ok(serde_json::from_slice::<Value>(&output.stdout)?["processes"][0].take())
    }

    fn wait_for_tunnel(&self) -> Result<()> {
        let start = Instant::now();
        while self.status()?["tunnel"]["state"] != "up" {
            ensure!(start.elapsed() < TIMEOUT, "the private tunnel did not come up: {}", self.last_words());
            thread::sleep(Duration::from_millis(20));
        }
        Ok(())
    }

    /// The last line of its log.
    fn last_words(&self) -> String {
        let log = fs::read_to_string(self.files.with_extension("log")).unwrap_or_default();
        log.lines().next_back().unwrap_or("it logged nothing").to_owned()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // These fail only if it has ended already.
        let _ = kill_process(Pid::from_child(&self.child), Signal::TERM);
        let _ = self.child.wait();
    }
}

/// A `pacer tune` that is killed must leave no way to the back end open.
#[expect(unsafe_code, reason = "only `pre_exec` can set a child's death signal")]
fn end_with_this_thread(command: &mut Command) {
    // SAFETY: between fork and exec the closure makes one system call. It takes no lock and allocates nothing.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::TERM))?)) };
}
