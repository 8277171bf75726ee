//! `keygen --server`, `issue`, and servers that have no list of clients.

use std::fs;
use std::io::Write;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use pacer_user::key::{self, KeyFile};
use pacer_user::{Client, ClientName, Config, Holder, Keyring, Listener, Name, ShaperConfig};
use tokio::io::AsyncWriteExt;

use crate::rig::{Home, Process, accept, backend, expect, expect_reset, refuses};
use crate::socks::open_at;

const CLIENT: &str = "--config client.toml --class steady --key";

fn home() -> Home {
    let home = Home::new();
    fs::write(home.path("revoked"), "").unwrap();
    for line in [
        "keygen --server --out server.key",
        "issue --key server.key --name Bob@example.com --expires 30d --out bob.key",
    ] {
        assert!(home.run(line).status.success());
    }
    home
}

fn serve(home: &Home, backend: &TcpListener) -> Process {
    let to = backend.local_addr().unwrap();
    home.start(&format!(
        "serve --listen 127.0.0.1:0 --to {to} --allow site.test:80={to} --key server.key --key alice.key \
         --revoked revoked --classes classes.toml"
    ))
}

#[test]
fn a_client_is_named_until_it_is_revoked_and_then_told_why() {
    let (home, backend) = (home(), backend());
    let serve = serve(&home, &backend);
    let bob = home.connect(&serve, &format!("{CLIENT} bob.key"));
    serve.logs("is up, in class `steady` (client Bob@example.com)");
    let alice = home.connect(&serve, &format!("{CLIENT} alice.key"));
    serve.logs("is up, in class `steady` (client alice)");
    let clients = home.status("serve")["clients"].clone();
    assert_eq!([&clients[0]["name"], &clients[1]["name"]], ["Bob@example.com", "alice"]);
    let (client, server) = (bob.open(), accept(&backend));

    fs::write(home.path("revoked"), "bob@example.com, alice").unwrap();
    assert!(
        String::from_utf8_lossy(&home.run("reload").stderr).contains("revoked:1: cannot read what follows")
    );
    (&client).write_all(b"still here").unwrap();
    expect(&server, b"still here");

    fs::write(home.path("revoked"), "bob@example.com\r\nalice\r\n").unwrap();
    assert!(String::from_utf8_lossy(&home.run("reload").stdout).contains("1 key, 2 revoked names and"));
    [&client, &server].into_iter().for_each(expect_reset);
    bob.logs("the credential has been revoked");
    assert!(
        String::from_utf8_lossy(&home.run("status").stdout).contains("down, the credential has been revoked")
    );
    serve.logs("client Bob@example.com at 127.0.0.1:");
    alice.logs("ended");
    refuses(
        &home,
        &format!("connect {} --stdio {CLIENT} bob.key", serve.address),
        "has been revoked; ask the server's",
    );
}

#[test]
fn one_credential_serves_for_socks_and_at_each_replica() {
    let (home, backend) = (home(), backend());
    for serve in [serve(&home, &backend), serve(&home, &backend)] {
        let connect = home.connect(&serve, &format!("--socks {CLIENT} bob.key"));
        let mut client = open_at(connect.address, "site.test", 80);
        client.write_all(b"hello").unwrap();
        expect(&accept(&backend), b"hello");
    }
}

#[test]
fn the_doctor_tries_a_server_key_and_finds_an_expired_credential() {
    let (home, backend) = (home(), backend());
    let serve = serve(&home, &backend);
    let line = format!(
        "doctor serve --listen {} --to {} --key server.key --classes classes.toml",
        serve.address,
        backend.local_addr().unwrap()
    );
    assert!(String::from_utf8_lossy(&home.run(&line).stdout).contains("completed a handshake"));
    let expired = key::issue(
        &key::load_server(home.path("server.key")).unwrap(),
        ClientName::new("c").unwrap(),
        Some(Duration::ZERO),
    );
    key::save_any(home.path("expired.key"), &KeyFile::Credential(expired)).unwrap();
    let output = home.run(&format!("doctor connect {} {CLIENT} expired.key", serve.address));
    assert!(
        !output.status.success()
            && String::from_utf8_lossy(&output.stdout).contains("the credential has expired")
    );
}

#[test]
fn a_key_of_the_wrong_kind_is_named_for_what_it_is() {
    let home = home();
    for file in ["server.key", "bob.key"] {
        assert_eq!(fs::metadata(home.path(file)).unwrap().permissions().mode() & 0o777, 0o600);
    }
    for (line, words) in [
        (
            "issue --key alice.key --name a --out a.key",
            "alice.key: is a shared key; this needs a server's key",
        ),
        ("issue --key server.key --name a --out bob.key", "bob.key: already exists"),
        ("issue --key server.key --name a --expires 3M --out a.key", "minutes or months"),
        ("issue --key server.key --name a/b --out a.key", "a name is 1 to 64"),
        ("issue --key server.key --name a --expires 30 --out a.key", "give a time with its unit"),
        (
            "connect 127.0.0.1:1 --stdio --key server.key",
            "server.key: is a server's key; keep it on the server",
        ),
        (
            "serve --listen 127.0.0.1:0 --to 127.0.0.1:1 --classes classes.toml --key bob.key",
            "bob.key: is a client's credential",
        ),
    ] {
        refuses(&home, line, words);
    }
}

#[tokio::test]
async fn an_application_issues_a_credential_and_learns_who_uses_it() {
    let (server_key, name) = (key::generate_server().unwrap(), ClientName::new("carol").unwrap());
    let classes =
        "shaper = { spin = false, realtime = false }\nclass.default = { steady = true, spacing = '5ms' }";
    let config = Config::parse(classes, "classes").unwrap();
    let listener =
        Listener::bind_with(([127, 0, 0, 1], 0).into(), &config, &Keyring::server(server_key)).await.unwrap();
    let credential = key::issue(&server_key, name, None);
    let client =
        Client::dial(listener.local_addr(), credential, Name::DEFAULT, &ShaperConfig::client()).unwrap();
    let mut stream = client.connect().unwrap();
    stream.write_all(b"?").await.unwrap();
    let caller = listener.caller(&listener.accept().await.unwrap().0).unwrap();
    assert_eq!((&*caller.name, caller.holder), ("carol", Holder::Credential { name, service: 0 }));
}
