//! What the commands print, and what they refuse.

use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;

use rustix::process::Signal;

use crate::rig::{Home, Rig, backend, expect, refuses};

const SERVE: &str = "serve --listen 127.0.0.1:0 --classes classes.toml";

#[test]
fn keygen_keeps_a_key_private_and_never_replaces_one() {
    let home = Home::new();
    let before = fs::read(home.path("alice.key")).unwrap();
    assert_eq!(fs::metadata(home.path("alice.key")).unwrap().permissions().mode() & 0o777, 0o600);
    refuses(&home, "keygen --out alice.key", "alice.key: already exists");
    assert_eq!(fs::read(home.path("alice.key")).unwrap(), before);
}

#[test]
fn a_domain_s_console_never_replaces_its_kernel_or_its_root() {
    let home = Home::new();
    for input in ["vmlinuz", "root.cpio"] {
        fs::write(home.path(input), "kept").unwrap();
        let line =
            format!("shaper domain --shaper a.sock --kernel vmlinuz --initrd root.cpio --console ./{input}");
        refuses(&home, &line, &format!("{input} is an input"));
        assert_eq!(fs::read(home.path(input)).unwrap(), b"kept");
    }
}

#[test]
fn mistakes_are_named() {
    let rig = Rig::new("default");
    let (home, to) = (&rig.home, rig.backend.local_addr().unwrap());
    refuses(home, &format!("{SERVE} --to 8080 --key alice.key"), "expected HOST:PORT");
    refuses(home, &format!("{SERVE} --to {to} --key bob.key"), "bob.key: cannot read");
    refuses(home, &format!("{SERVE} --to {to} --key alice.key --key alice.key"), "the same key");
    let taken = rig.serve.address;
    let line = format!("serve --listen {taken} --to {to} --key alice.key --classes classes.toml");
    refuses(home, &line, &format!("cannot listen on UDP {taken}"));
    refuses(home, &format!("connect {taken} --listen {to} --key alice.key"), "cannot listen on TCP");
    refuses(home, "status --socket none.sock", "none.sock");
    fs::write(home.path("classes.toml"), "[class.default]\nspaceing = \"1ms\"\n").unwrap();
    refuses(
        home,
        &format!("{SERVE} --to {to} --key alice.key"),
        "classes.toml:2: unknown setting `spaceing`",
    );
}

#[test]
fn serve_describes_each_class_and_takes_each_key() {
    let (home, backend) = (Home::new(), backend());
    assert!(home.run("keygen --out bob.key").status.success());
    let serve =
        home.start(&format!("{SERVE} --to {} --key alice.key --key bob.key", backend.local_addr().unwrap()));
    serve.logs("class default: capacity 46.4 kB");
    serve.logs("class large: capacity 348 kB");
    serve.logs("class steady: steady");
    for key in ["alice.key", "bob.key"] {
        home.start(&format!("connect {} --listen 127.0.0.1:0 --key {key}", serve.address))
            .logs("class default:");
    }
}

#[test]
fn status_reports_both_ends() {
    let mut rig = Rig::new("default");
    let mut client = rig.connect.open();
    client.write_all(b"ping").unwrap();
    let mut server = rig.accept();
    server.write_all(b"pong").unwrap();
    expect(&client, b"pong");

    let (serve, connect) = (rig.home.status("serve"), rig.home.status("connect"));
    assert_eq!(serve["listen"], rig.serve.address.to_string());
    assert_ne!(serve["shaper_pid"], serve["pid"]);
    assert_eq!(rig.home.traffic("serve", "exchanges", 1), 1);
    assert_eq!(serve["counters"]["flows"], 1);
    assert_eq!(serve["ledger"]["reset"]["count"], 0);
    assert_eq!(connect["tunnel"]["class"], "default");

    rig.connect.signal(Signal::KILL);
    rig.connect.exit();
    let text = String::from_utf8(rig.home.run("status").stdout).unwrap();
    assert!(text.contains("pacer serve") && text.contains("Leak ledger"), "{text}");
    assert!(!text.contains("pacer connect"), "{text}");
}

#[test]
fn a_named_status_socket_is_removed_at_exit() {
    let rig = Rig::new("default");
    let line =
        format!("connect {} --listen 127.0.0.1:0 --key alice.key --status own.sock", rig.serve.address);
    let mut connect = rig.home.start(&line);
    assert!(rig.home.run("status --socket own.sock").stdout.starts_with(b"pacer connect"));
    refuses(&rig.home, &line, "own.sock");
    connect.signal(Signal::TERM);
    assert!(connect.exit().success());
    assert!(!rig.home.path("own.sock").exists());
}
