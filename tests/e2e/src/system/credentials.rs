//! Credentials through the kernel driver and the shaping VM, in both directions.

use std::net::TcpListener;

use anyhow::{Result, ensure};
use pacer_abi::{Claims, ClientName, ServerKey};
use pacer_config::key::{self, KeyFile};
use pacer_rig::process::wait_until;
use pacer_rig::system::{SERVE, System, curl};
use pacer_rig::tcp::ANY_PORT;

use super::traffic::{BULK_CLASS, PAGES};

pub(super) fn check(system: &mut System<'_>) -> Result<()> {
    let server_key = key::generate_server()?;
    system.kill_server()?;
    inward(system, &server_key)?;
    outward(system, &server_key)
}

fn put(system: &mut System<'_>, path: &str, key: &KeyFile) -> Result<()> {
    let text = key.to_text();
    system
        .guest
        .run(&format!("(umask 77; echo {} >{path})", text.lines().last().unwrap_or_default()))
        .map(drop)
}

fn alice() -> ClientName {
    ClientName::new("alice").expect("a valid name")
}

fn inward(system: &mut System<'_>, server_key: &ServerKey) -> Result<()> {
    put(system, "/srv/server.key", &KeyFile::Server(*server_key))?;
    let serve =
        system.command(&format!("{SERVE} --key /srv/server.key --revoked /srv/revoked --status /tmp/issuer"));
    let pid = system.guest.spawn(&format!("(: >/srv/revoked; exec {serve} >/issuer.log 2>&1)"))?;
    system.guest.run(&format!("until grep -q listening /issuer.log; do kill -0 {pid}; sleep 0.1; done"))?;

    let file = system.scratch.path("alice.key");
    key::save_any(&file, &KeyFile::Credential(key::issue(server_key, alice(), None)))?;
    let client = system
        .pacer
        .dial(system.scratch, system.provider.client(system.address, &file).args(["--class", "bulk"]))?;
    curl(client.address, &PAGES[0])?;
    let status = system.guest.run("pacer status --socket /tmp/issuer")?;
    ensure!(status.contains("Client alice at "), "{status}");

    system.guest.run(&format!("echo alice >/srv/revoked; kill -HUP {pid}"))?;
    wait_until("the client to be told", || Ok(client.process.log()?.contains("has been revoked")))?;
    system.guest.run("until grep 'client alice at.*revoked' /issuer.log; do sleep 0.1; done")?;
    system.guest.run("grep 'ended: .*client alice' /issuer.log")?;
    system.kill(pid)
}

/// Only an authentic hello is told that its credential has expired.
fn outward(system: &mut System<'_>, server_key: &ServerKey) -> Result<()> {
    let (file, origin) = (system.scratch.path("server.key"), TcpListener::bind(ANY_PORT)?);
    key::save_any(&file, &KeyFile::Server(*server_key))?;
    let server = system.pacer.serve_locally(system.scratch, origin.local_addr()?, &file, BULK_CLASS)?;
    let expired = pacer_credential::issue(server_key, Claims { name: alice(), issued: 1, expires: 2 });
    put(system, "/srv/alice.key", &KeyFile::Credential(expired))?;
    let connect = system
        .command(&format!("connect 10.0.2.2:{} --listen 127.0.0.1:9001 --class bulk", server.address.port()));
    let output = system.guest.run(&format!("! {} 2>&1", connect.replace("client.key", "alice.key")))?;
    ensure!(output.contains("the credential has expired"), "{output}");
    Ok(())
}
