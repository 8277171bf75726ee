//! Driving the `pacer` command.

use std::net::SocketAddr;
use std::path::{self, Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use pacer_build::workspace;
use serde_json::Value;

use crate::process::{CommandExt, Process, wait_until};
use crate::scratch::Scratch;
use crate::tcp::ANY_PORT;

/// Lines of a `[shaper]` table that turn off real-time priority and spinning, for a test that judges no timing.
pub const NO_REALTIME: &str = "realtime = false\nspin = false\n";

/// The option that chooses the binary under test.
#[derive(clap::Args)]
pub struct BinaryOption {
    /// Use this `pacer` binary instead of building one
    #[arg(long, value_name = "FILE")]
    pacer: Option<PathBuf>,
}

impl BinaryOption {
    /// The chosen binary, or else a fresh release build.
    pub fn resolve(&self) -> Result<Pacer> {
        self.or_build(&["build", "--release", "--bin", "pacer"], "release/pacer")
    }

    /// The same, with `pacer-controller` beside it.
    pub fn resolve_with_controller(&self) -> Result<Pacer> {
        self.or_build(&["build", "--release", "--bin", "pacer", "--bin", "pacer-controller"], "release/pacer")
    }

    /// The chosen binary, or else the one that `cargo test` builds, which checks for overflow.
    pub fn resolve_for_tests(&self) -> Result<Pacer> {
        self.or_build(&["test", "--quiet", "--workspace", "--no-run"], "debug/pacer")
    }

    fn or_build(&self, arguments: &[&str], product: &str) -> Result<Pacer> {
        if let Some(path) = &self.pacer {
            ensure!(path.is_file(), "--pacer: there is no file {}", path.display());
            return Ok(Pacer(path::absolute(path)?));
        }
        workspace::cargo().args(arguments).run()?;
        Ok(Pacer(workspace::target_dir()?.join(product)))
    }
}

/// The binary.
pub struct Pacer(PathBuf);

impl Pacer {
    /// The binary at this path.
    pub fn at(path: PathBuf) -> Self {
        Self(path)
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Where the same build has `pacer-controller`.
    pub fn controller(&self) -> PathBuf {
        self.0.with_file_name("pacer-controller")
    }

    /// A command with no arguments yet.
    pub fn command(&self) -> Command {
        Command::new(&self.0)
    }

    /// Makes a key file, and returns its path.
    pub fn keygen(&self, scratch: &Scratch) -> Result<PathBuf> {
        let key = scratch.path("client.key");
        self.command().args(["keygen", "--out"]).arg(&key).read()?;
        Ok(key)
    }

    /// `pacer serve`, for [`Self::start`].
    pub fn serve(&self, listen: SocketAddr, to: SocketAddr, key: &Path, classes: &Path) -> Command {
        let mut command = self.command();
        command.args(["serve", "--listen", &listen.to_string(), "--to", &to.to_string()]);
        command.arg("--key").arg(key).arg("--classes").arg(classes);
        command
    }

    /// `pacer connect` on a free loopback port, for [`Self::start`].
    pub fn connect(&self, server: SocketAddr, key: &Path) -> Command {
        let mut command = self.command();
        command.args(["connect", &server.to_string(), "--listen", "127.0.0.1:0", "--key"]).arg(key);
        command
    }

    /// Starts one end of a tunnel, and waits until it listens.
    pub fn start(&self, scratch: &Scratch, name: &str, command: &mut Command) -> Result<Endpoint> {
        let mut endpoint = self.spawn(scratch, name, command)?;
        let line = endpoint.process.wait_for_line("listening on ")?;
        let address = line.split([' ', ',']).next().unwrap_or_default();
        endpoint.address = address.parse().with_context(|| format!("{name} listens on {line:?}"))?;
        Ok(endpoint)
    }

    /// Like [`Self::start`], but does not wait, and leaves the port of its `address` at 0.
    pub fn spawn(&self, scratch: &Scratch, name: &str, command: &mut Command) -> Result<Endpoint> {
        let socket = scratch.path("status.sock");
        let process = Process::spawn(scratch, name, command.arg("--status").arg(&socket))?;
        Ok(Endpoint { address: ANY_PORT, process, binary: self.0.clone(), socket })
    }

    /// Starts a server on a free loopback port. `classes` is the text of its file.
    pub fn serve_locally(
        &self,
        scratch: &Scratch,
        to: SocketAddr,
        key: &Path,
        classes: &str,
    ) -> Result<Endpoint> {
        let classes = scratch.write("classes.toml", classes)?;
        self.start(scratch, "serve", &mut self.serve(ANY_PORT, to, key, &classes))
    }

    /// Starts a client, and waits for its tunnel.
    pub fn dial(&self, scratch: &Scratch, command: &mut Command) -> Result<Endpoint> {
        let client = self.start(scratch, "connect", command)?;
        client.wait_for_tunnel(1).and(Ok(client))
    }
}

/// A running `pacer serve` or `pacer connect`.
pub struct Endpoint {
    /// Where it listens.
    pub address: SocketAddr,
    /// Its process.
    pub process: Process,
    binary: PathBuf,
    socket: PathBuf,
}

impl Endpoint {
    /// The value at a JSON pointer, such as `/traffic/tunnels`, in this end's `pacer status`.
    pub fn status(&self, pointer: &str) -> Result<Value> {
        let json =
            Command::new(&self.binary).args(["status", "--json", "--socket"]).arg(&self.socket).read()?;
        let status: Value = serde_json::from_str(&json).context("pacer status printed no JSON")?;
        status["processes"][0].pointer(pointer).cloned().with_context(|| format!("no {pointer} in {status}"))
    }

    /// Like [`Self::status`], for a counter.
    pub fn count(&self, pointer: &str) -> Result<u64> {
        self.status(pointer)?.as_u64().with_context(|| format!("{pointer} is not a number"))
    }

    /// Waits until a counter is at least `least`, and returns it. A shaper publishes its counters only every 50 ms.
    pub fn wait_for_count(&self, pointer: &str, least: u64) -> Result<u64> {
        wait_until(&format!("{pointer} to reach {least}"), || Ok(self.count(pointer)? >= least))?;
        self.count(pointer)
    }

    /// Waits until a client's tunnel is up for the `nth` time.
    pub fn wait_for_tunnel(&self, nth: u64) -> Result<()> {
        wait_until("the tunnel", || {
            Ok(self.count("/traffic/tunnels")? >= nth && self.status("/tunnel/state")? == "up")
        })
    }

    /// The process that its shaper runs in, which may be its own.
    pub fn shaper_pid(&self) -> Result<u32> {
        Ok(match self.status("/shaper_pid") {
            Ok(Value::Null) => self.process.id(),
            other => serde_json::from_value(other?)?,
        })
    }
}

/// The hexadecimal digits of the key in a file from [`Pacer::keygen`].
pub fn key_digits(file: &Path) -> Result<String> {
    let text = std::fs::read_to_string(file)?;
    let line = text.lines().find_map(|line| line.strip_prefix("pacer-key-v1"));
    Ok(line.context("the key file has no key")?.trim().into())
}
