//! Limits are checked before they are met, and say so when they are.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use rustix::process::{Pid, Resource, Rlimit, Signal, prlimit};

use crate::rig::{Home, Rig, SERVE, SHAPER, accept, backend, expect, expect_reset, pattern, refuses};

const STEADY: &str = "[class.default]\nsteady = true\nspacing = '1ms'\n";

fn home(classes: &str) -> Home {
    let home = Home::new();
    fs::write(home.path("classes.toml"), classes).unwrap();
    home
}

#[test]
fn a_client_at_its_share_is_named_with_the_setting_and_counted() {
    let classes = |flows| format!("{SHAPER}{STEADY}[client]\nflows = {flows}\n");
    let rig = Rig::with(home(&classes(1)), "--to {}", "");
    let _first = (rig.connect.open(), rig.accept());
    expect_reset(&rig.connect.open());
    let line = rig.serve.logs("refused");
    assert!(line.contains("client alice at 127.0.0.1:") && line.contains("`flows` in [client]"), "{line}");
    assert_eq!(rig.home.status("serve")["refusals"]["client_flows"], 1);
    rig.connect.logs("no room");

    fs::write(rig.home.path("classes.toml"), classes(2)).unwrap();
    rig.serve.signal(Signal::HUP);
    rig.serve.logs("reloaded");
    let _second = (rig.connect.open(), rig.accept());
}

#[test]
fn a_log_that_nobody_reads_holds_up_no_request() {
    let (home, backend) = (home(&[SHAPER, STEADY].concat()), backend());
    let mut command = home.command(&format!("{SERVE} -v --to {}", backend.local_addr().unwrap()));
    let (_unread, mut full) = std::io::pipe().unwrap();
    // With the pipe full from the start, the first line would block.
    rustix::io::ioctl_fionbio(&full, true).unwrap();
    while full.write(b"\n").is_ok() {}
    rustix::io::ioctl_fionbio(&full, false).unwrap();
    let mut serve = command.stdout(Stdio::piped()).stderr(full).spawn().unwrap();
    let ready = BufReader::new(serve.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let address = ready.strip_prefix("listening on ").unwrap();

    let connect =
        home.start(&format!("connect {address} --listen 127.0.0.1:0 --key alice.key --config client.toml"));
    let mut client = connect.open();
    client.write_all(b"request").unwrap();
    expect(&accept(&backend), b"request");
    serve.kill().unwrap();
    serve.wait().unwrap();
}

#[test]
fn an_overrun_names_its_path_as_text_and_without_its_query() {
    let class = "[class.default]\ndelay = '500ms'\nspacing = '1ms'\ncells = 1\nrequest_delay = '100ms'\n";
    let rig = Rig::with(home(&[SHAPER, class].concat()), "--to {} --http", "");
    let mut client = rig.connect.open();
    let request = "GET /caf\u{e9}?token=1 HTTP/1.1\r\n\r\n".as_bytes();
    client.write_all(request).unwrap();
    let mut server = rig.accept();
    expect(&server, request);
    server
        .write_all(&[b"HTTP/1.1 200 OK\r\nContent-Length: 2000\r\n\r\n", &pattern(2000)[..]].concat())
        .unwrap();
    expect_reset(&client);
    let line = rig.serve.logs("that overran");
    assert!(line.ends_with(r"was for /caf\xc3\xa9"), "{line}");
}

#[test]
fn running_out_of_descriptors_is_not_blamed_on_the_back_end() {
    let rig = Rig::new("steady");
    let pid = Pid::from_raw(rig.home.status("serve")["pid"].as_i64().unwrap().try_into().unwrap());
    prlimit(pid, Resource::Nofile, Rlimit { current: Some(3), maximum: Some(3) }).unwrap();
    expect_reset(&rig.connect.open());
    let line = rig.serve.logs("cannot connect");
    assert!(line.contains("ulimit -n") && !line.contains("--to"), "{line}");
}

#[test]
fn sizes_are_refused_before_they_are_taken() {
    let huge = home(&format!("{STEADY}[shaper]\nlanes = 1048576\ndepth = 65536\n"));
    refuses(
        &huge,
        &format!("{SERVE} --to 127.0.0.1:1"),
        "classes.toml:4: [shaper]: the shared memory would take",
    );
    let sparse = home(STEADY);
    std::fs::File::create(sparse.path("list")).unwrap().set_len(1 << 40).unwrap();
    refuses(&sparse, &format!("{SERVE} --to 127.0.0.1:1 --revoked list"), "list: longer than the limit");
    for flag in ["--map", "--key", "--tls-key alice.key --tls-cert"] {
        refuses(&home(STEADY), &format!("{SERVE} --to 127.0.0.1:1 {flag} /dev/zero"), "/dev/zero");
    }
}

#[test]
fn a_default_client_finds_room_for_a_server_s_jumbo_cells() {
    let (home, backend) =
        (home(&[&SHAPER.replace(" }", ", cell_size = 8972 }"), STEADY].concat()), backend());
    let serve = home.start(&format!("{SERVE} --to {}", backend.local_addr().unwrap()));
    let connect = home.start(&format!("connect {} --listen 127.0.0.1:0 --key alice.key", serve.address));
    // It is opened before the tunnel is up, so it must outlast the first attempt.
    let mut client = connect.open();
    client.write_all(&pattern(100_000)).unwrap();
    expect(&accept(&backend), &pattern(100_000));
}
