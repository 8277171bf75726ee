//! Each command of `pacer.exe`, as a user runs it.

use std::fs::{self, File};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use pacer_rig::curl::{self, CurlExt};
use pacer_rig::http::Page;
use pacer_rig::nginx::{Nginx, Scheme};
use pacer_rig::pacer::NO_REALTIME;
use pacer_rig::process::{CommandExt, Process};
use pacer_rig::rig::Rig;
use serde_json::Value;

use super::laptop::Laptop;

const PAGE: Page = Page::new("/page", 50_000, 0);
const CLASSES: &str = "[class.default]\nsteady = true\nspacing = '1ms'\nlease = '200ms'\n";
/// As Notepad saves it.
const CLIENT_FILE: &str =
    "\u{feff}[[forward]]\r\nlisten = '127.0.0.1:9000'\r\n[socks]\r\nlisten = '127.0.0.1:1080'\r\n";

pub(super) fn all(laptop: &Laptop) -> Result<()> {
    let Rig { scratch, link, pacer, key, address, .. } = laptop.rig;
    let (nginx, site) = (Nginx::start(scratch, &link.server, &[PAGE])?, Scheme::Http.address());
    let classes = scratch.write("classes.toml", format!("{CLASSES}[shaper]\n{NO_REALTIME}"))?;
    let mut serve = link.server.enter(&pacer.serve(*address, site, key, &classes));
    let _server = pacer.start(scratch, "serve", serve.args(["--allow", &site.to_string()]))?;
    let file = scratch.write("client.toml", CLIENT_FILE)?;
    let command = |words: &str| {
        let mut command = laptop.command(&format!("{words} {address}"));
        command.arg("--key").arg(key).arg("--config").arg(&file);
        command
    };

    let findings = command("doctor connect").read()?;
    ensure!(findings.matches("completed a handshake").count() == 2, "doctor found:\n{findings}");

    let mut client = Process::spawn(scratch, "connect", &mut command("connect"))?;
    client.wait_for_line("listening on 127.0.0.1:1080")?;
    nginx.curl(&link.client, Scheme::Http, ([127, 0, 0, 1], 9000).into(), &PAGE)?;
    let (mut by_socks, body) = (link.client.enter(&curl::command()), scratch.path("body"));
    by_socks.args(["--noproxy", "", "--proxy", "socks5h://127.0.0.1:1080"]);
    by_socks.download(&format!("http://{site}{}", PAGE.path), &body).read()?;
    PAGE.check(&fs::read(body)?)?;

    let processes = status(laptop)?;
    ensure!(processes.len() == 1 && processes[0]["counters"]["flows"] == 2, "status gave {processes:?}");
    let on_linux = laptop.rig.connect("default")?.status("")?;
    let (ours, theirs) = (fields(&processes[0]), fields(&on_linux));
    ensure!(ours == theirs, "the status has the fields {ours:?}, and on Linux {theirs:?}");
    client.kill()?;
    ensure!(status(laptop)?.is_empty(), "status still lists a client that was killed");

    let request = scratch.write("request", format!("GET {} HTTP/1.0\r\n\r\n", PAGE.path))?;
    let output = command("connect --stdio").stdin(File::open(request)?).output()?;
    ensure!(output.status.success(), "--stdio failed: {}", String::from_utf8_lossy(&output.stderr));
    let head = memchr::memmem::find(&output.stdout, b"\r\n\r\n").context("--stdio gave no response")?;
    PAGE.check(&output.stdout[head + 4..])?;

    fails(command("connect --device /dev/pacer0"), "this flag needs Linux")?;
    fails(laptop.command("serve"), "unrecognized subcommand")?;
    // A file that is not a status socket is neither read as one nor replaced.
    fails(laptop.command(&format!("status --socket {}", key.display())), "it is no status socket")?;
    fails(command(&format!("connect --status {}", key.display())), "name another with --status")
}

pub(super) fn credential_over_tcp(laptop: &Laptop) -> Result<()> {
    let Rig { scratch, link, pacer, address, .. } = laptop.rig;
    let (server_key, credential) = (scratch.path("server.key"), scratch.path("alice.key"));
    pacer.command().args(["keygen", "--server", "--out"]).arg(&server_key).read()?;
    pacer
        .command()
        .args(["issue", "--name", "alice", "--key"])
        .arg(&server_key)
        .arg("--out")
        .arg(&credential)
        .read()?;
    let origin = laptop.rig.origin()?;
    let classes = scratch.write("classes.toml", format!("{CLASSES}[shaper]\n{NO_REALTIME}"))?;
    let mut serve = link.server.enter(&pacer.serve(*address, origin.local_addr()?, &server_key, &classes));
    let server = pacer.start(scratch, "serve", serve.args(["--tcp", &format!("{}:443", address.ip())]))?;

    // Nothing answers on this UDP port.
    let mut connect =
        laptop.command(&format!("connect {}:7444 --tcp 443 --listen 127.0.0.1:0", address.ip()));
    let mut client = laptop.pacer.start(scratch, "connect", connect.arg("--key").arg(&credential))?;
    client.process.wait_for_line("is up, in class")?;
    laptop.rig.transfer(&client, &origin, 100_000)?.finish()?;
    ensure!(client.status("/tcp/in_use")? == true, "the client is not using TCP");
    ensure!(server.status("/clients/0/name")? == "alice", "the server does not name its client");
    Ok(())
}

fn status(laptop: &Laptop) -> Result<Vec<Value>> {
    let mut document: Value = serde_json::from_str(&laptop.command("status --json").read()?)?;
    Ok(serde_json::from_value(document["processes"].take())?)
}

/// The path of every value, except those in lists.
fn fields(value: &Value) -> Vec<String> {
    let Value::Object(object) = value else { return vec![String::new()] };
    object
        .iter()
        .flat_map(|(name, value)| fields(value).into_iter().map(move |rest| format!("/{name}{rest}")))
        .collect()
}

fn fails(mut command: Command, reason: &str) -> Result<()> {
    let result = command.read();
    ensure!(
        result.as_ref().is_err_and(|error| error.to_string().contains(reason)),
        "expected {reason:?}, got {result:?}"
    );
    Ok(())
}
