//! A drain and a restart, as clients see them.

use std::io::{Read, Write};
use std::net::{TcpListener, UdpSocket};
use std::process::Stdio;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;
use std::{fs, thread};

use rustix::process::Signal;

use crate::provider::{RUN, Tenant, configure, status};
use crate::rig::{Home, Process, accept, eventually, expect_end, expect_reset, pattern, read_all, refuses};

const LENGTH: usize = 20_000;

/// A supervisor with a live tenant, alice, whose port the next supervisor will have too.
fn start(home: &Home) -> Process {
    configure(home, &[]);
    let supervisor = home.supervise(RUN);
    let port = UdpSocket::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let added = home.run(&format!("tenant add alice --run-dir run --address 127.0.0.1 --port {port}"));
    assert!(added.status.success(), "{added:?}");
    supervisor
}

/// Answers each request on a thread of its own, for as long as the tests run.
fn answer_all(backend: TcpListener) {
    thread::spawn(move || {
        for mut stream in backend.incoming().flatten() {
            thread::spawn(move || {
                stream.read_exact(&mut [0]).and_then(|()| stream.write_all(&pattern(LENGTH)))
            });
        }
    });
}

#[test]
fn a_running_response_finishes_and_nothing_new_is_taken() {
    let home = Home::new();
    let classes = fs::read_to_string(home.path("classes.toml")).unwrap();
    fs::write(home.path("classes.toml"), classes.replacen("500ms", "4s", 1)).unwrap();
    let mut supervisor = start(&home);
    let alice = Tenant::join(&home, "alice");
    let mut running = alice.connect.open();
    running.write_all(b"?").unwrap();
    let mut server = accept(&alice.backend);
    server.read_exact(&mut [0]).unwrap();

    let drain = home.command("shaper drain --run-dir run").stdout(Stdio::piped()).spawn().unwrap();
    eventually("it drains", || (status(&home)["draining"] == true).then_some(()));
    let mut late = alice.connect.open();
    late.write_all(b"?").unwrap();
    refuses(&home, "tenant remove alice --run-dir run", "is draining");
    server.write_all(&pattern(LENGTH)).unwrap();
    drop(server);

    expect_end(&running, &pattern(LENGTH));
    expect_reset(&late);
    assert_eq!(drain.wait_with_output().unwrap().stdout, b"drained: every exchange finished\n");
    assert!(supervisor.exit().success());
}

#[test]
fn a_flow_that_outlasts_the_timeout_is_reset_and_never_cut_short() {
    let home = Home::new();
    let _supervisor = start(&home);
    let Tenant { serve, backend, .. } = Tenant::join(&home, "alice");
    let connect = home.connect(&serve, "--key alice.key --class steady");
    let mut client = connect.open();
    client.write_all(b"?").unwrap();
    let mut server = accept(&backend);
    server.write_all(&pattern(LENGTH)).unwrap();
    let said = home.run("shaper drain --run-dir run --timeout 300ms").stdout;
    assert!(String::from_utf8(said).unwrap().contains("the time ran out"));
    expect_reset(&client);
    expect_reset(&server);
}

#[test]
fn restarts_under_load_cost_only_a_reconnect() {
    let home = Home::new();
    let mut supervisor = start(&home);
    let Tenant { connect, serve: _serve, backend } = Tenant::join(&home, "alice");
    answer_all(backend);
    let (address, whole, stop) = (connect.address, AtomicUsize::new(0), AtomicBool::new(false));
    let fetch = || {
        let mut stream = std::net::TcpStream::connect(address)?;
        stream.set_read_timeout(Some(crate::rig::PATIENCE))?;
        stream.write_all(b"?").and_then(|()| read_all(&stream))
    };
    let more_succeed = || {
        let before = whole.load(SeqCst);
        eventually("requests succeed", || (whole.load(SeqCst) >= before + 16).then_some(()));
    };
    thread::scope(|scope| {
        let _stop = SetOnDrop(&stop);
        for _ in 0..8 {
            scope.spawn(|| {
                while !stop.load(SeqCst) {
                    match fetch() {
                        Ok(bytes) => {
                            assert!(bytes == pattern(LENGTH), "a clean end after {} bytes", bytes.len());
                            whole.fetch_add(1, SeqCst);
                        }
                        Err(error) => {
                            assert_ne!(error.kind(), std::io::ErrorKind::WouldBlock, "a request hung");
                            thread::sleep(Duration::from_millis(50));
                        }
                    }
                }
            });
        }
        more_succeed();
        // The next one starts as soon as the command returns.
        assert!(home.run("shaper drain --run-dir run").status.success());
        assert!(std::mem::replace(&mut supervisor, home.supervise(RUN)).exit().success());
        more_succeed();

        supervisor.signal(Signal::TERM);
        supervisor.logs("drained: ");
        assert!(supervisor.exit().success());
        supervisor = home.supervise(RUN);
        more_succeed();
    });
}

/// Ends the clients even if the test fails.
struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}
