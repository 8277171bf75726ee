//! SIGHUP and `pacer reload`, while flows are open.

use std::fs;
use std::io::Write;
use std::net::TcpStream;
use std::os::unix::net::UnixStream;

use rustix::process::Signal;

use crate::rig::{Home, Rig, SHAPER, accept, backend, expect, expect_reset, pattern, refuses};

const STEADY: &str = "class.steady = { steady = true, spacing = '1ms' }\n";

/// A server with the keys of Alice and Bob in a directory, and Bob's client.
fn rig(home: Home, serve: &str, classes: &str, class: &str) -> Rig {
    fs::create_dir(home.path("keys")).unwrap();
    fs::copy(home.path("alice.key"), home.path("keys/alice.key")).unwrap();
    fs::write(home.path("keys/README"), "not a key").unwrap();
    assert!(home.run("keygen --out keys/bob.key").status.success());
    fs::write(home.path("classes.toml"), classes).unwrap();
    let backend = backend();
    let to = backend.local_addr().unwrap();
    let serve = home.start(&format!("serve {serve} --to {to} --key keys --classes classes.toml"));
    let connect = home.connect(&serve, &format!("--key keys/bob.key --config client.toml --class {class}"));
    Rig { connect, serve, backend, home }
}

fn steady_rig(options: &str) -> Rig {
    rig(Home::new(), &format!("--listen 127.0.0.1:0 {options}"), &[SHAPER, STEADY].concat(), "steady")
}

#[track_caller]
fn converse((client, server): &mut (TcpStream, TcpStream)) {
    client.write_all(b"ping").unwrap();
    expect(server, b"ping");
    server.write_all(b"pong").unwrap();
    expect(client, b"pong");
}

#[track_caller]
fn reload(home: &Home, summary: &str) {
    let output = home.run("reload");
    assert!(
        output.status.success() && String::from_utf8_lossy(&output.stdout).contains(summary),
        "{output:?}"
    );
}

#[test]
fn a_revoked_client_is_cut_off_and_the_rest_go_on() {
    let rig = steady_rig("");
    let alice = rig.home.connect(&rig.serve, "--key alice.key --class steady");
    let mut alices = (alice.open(), rig.accept());
    let mut bobs = (rig.connect.open(), rig.accept());
    converse(&mut alices);

    fs::remove_file(rig.home.path("keys/alice.key")).unwrap();
    assert!(rig.home.run("keygen --out keys/CAROL.KEY").status.success());
    fs::write(rig.home.path("classes.toml"), [SHAPER, &STEADY.replace(".steady", ".new")].concat()).unwrap();
    reload(&rig.home, "reloaded 2 keys and 1 class\n");
    expect_reset(&alices.0);
    expect_reset(&alices.1);
    converse(&mut bobs);
    converse(&mut (rig.connect.open(), rig.accept()));
    let carol = rig.home.connect(&rig.serve, "--key keys/CAROL.KEY --class new");
    converse(&mut (carol.open(), rig.accept()));
    let line = format!("connect {} --stdio --key keys/bob.key --class steady", rig.serve.address);
    refuses(&rig.home, &line, "has no class `steady`");
    alice.logs("does not answer");

    fs::remove_dir_all(rig.home.path("keys")).unwrap();
    fs::create_dir(rig.home.path("keys")).unwrap();
    rig.serve.signal(Signal::HUP);
    rig.serve.logs("reloaded 0 keys");
    expect_reset(&bobs.0);
}

#[test]
fn a_bad_file_changes_nothing() {
    let rig = steady_rig("--record site.log");
    let (home, mut bobs) = (&rig.home, (rig.connect.open(), rig.accept()));
    fs::rename(home.path("keys/bob.key"), home.path("bob.key")).unwrap();
    for (classes, words) in
        [("[class.a]\nspaceing = 1\n", "classes.toml:2"), (&STEADY.replace("1ms", "2ms"), "--record")]
    {
        fs::write(home.path("classes.toml"), classes).unwrap();
        refuses(home, "reload", words);
        converse(&mut bobs);
    }
    fs::write(home.path("classes.toml"), STEADY).unwrap();
    fs::write(home.path("keys/bob.key"), "half a k").unwrap();
    refuses(home, "reload", "bob.key:1: not a Pacer key");
    rig.serve.signal(Signal::HUP);
    rig.serve.logs("nothing has changed: keys/bob.key");
    fs::rename(home.path("bob.key"), home.path("keys/bob.key")).unwrap();
    reload(home, "the change to [shaper] takes a restart");
    converse(&mut bobs);
}

#[test]
fn a_class_that_the_provider_refuses_changes_nothing() {
    let home = Home::new();
    let tenant = "tenant.a = { address = '127.0.0.1', port = 0, min_spacing = '1ms' }";
    fs::write(home.path("shaper.toml"), ["shaper = { spin = false, realtime = false }\n", tenant].concat())
        .unwrap();
    let _supervisor = home.supervise("shaper run --config shaper.toml");
    let rig = rig(home, "--shaper run/a.sock", STEADY, "steady");
    let (home, mut bobs) = (&rig.home, (rig.connect.open(), rig.accept()));

    fs::remove_file(home.path("keys/bob.key")).unwrap();
    fs::write(home.path("classes.toml"), STEADY.replace("1ms", "100us")).unwrap();
    refuses(home, "reload", "nothing has changed: cannot serve classes.toml");
    converse(&mut bobs);
    let alice = home.connect(&rig.serve, "--key alice.key --class steady");
    let mut alices = (alice.open(), accept(&rig.backend));

    fs::write(home.path("classes.toml"), STEADY).unwrap();
    reload(home, "reloaded 1 key and 1 class");
    expect_reset(&bobs.0);
    converse(&mut alices);
}

#[test]
fn an_indicator_outlasts_a_reload_and_open_flows_follow_the_new_map() {
    let own = "class.default = { delay = '2s', indicator_at = '2s', spacing = '200us', cells = 4, request_delay = '100ms' }\n";
    let named = |name: &str, cells: u32| {
        format!("class.{name} = {{ delay = '2s', spacing = '200us', cells = {cells}, nameable = true }}\n")
    };
    let home = Home::new();
    fs::write(home.path("site.map"), "/a large\n").unwrap();
    let classes = [SHAPER, own, &named("large", 40)].concat();
    let rig = rig(home, "--listen 127.0.0.1:0 --map site.map", &classes, "default");
    let response = |length| {
        [format!("HTTP/1.1 200 OK\r\nContent-Length: {length}\r\n\r\n").into_bytes(), pattern(length)]
            .concat()
    };

    let mut client = rig.connect.open();
    client.write_all(b"GET /a HTTP/1.1\r\n\r\n").unwrap();
    let mut server = rig.accept();
    expect(&server, b"GET /a HTTP/1.1\r\n\r\n");
    server.write_all(&response(40_000)).unwrap();
    // `large` moves down the file while the shaper has yet to read its number.
    let classes = [SHAPER, own, &named("tiny", 1), &named("huge", 80), &named("large", 40)].concat();
    fs::write(rig.home.path("classes.toml"), classes).unwrap();
    fs::write(rig.home.path("site.map"), "/a huge\n").unwrap();
    reload(&rig.home, "4 classes");
    expect(&client, &response(40_000));

    client.write_all(b"GET /a HTTP/1.1\r\n\r\n").unwrap();
    expect(&server, b"GET /a HTTP/1.1\r\n\r\n");
    server.write_all(&response(80_000)).unwrap();
    expect(&client, &response(80_000));

    fs::write(rig.home.path("site.map"), "/a none\n").unwrap();
    refuses(&rig.home, "reload", "site.map names the class `none`");
}

#[test]
fn mistakes_are_named_and_a_silent_caller_holds_nothing_up() {
    let home = Home::new();
    refuses(&home, "reload", "found no `pacer serve`");
    refuses(&home, "reload --socket none.sock", "none.sock");
    fs::create_dir(home.path("empty")).unwrap();
    let line = "serve --listen 127.0.0.1:0 --allow a.test:1 --key empty --classes classes.toml";
    refuses(&home, line, "no *.key file");

    let rig = steady_rig("--status own.sock");
    let _silent = UnixStream::connect(rig.home.path("own.sock")).unwrap();
    UnixStream::connect(rig.home.path("own.sock")).unwrap().write_all(&[0xff; 100]).unwrap();
    refuses(&rig.home, "reload", "found no `pacer serve`");
    assert!(rig.home.run("reload --socket own.sock").status.success());
}
