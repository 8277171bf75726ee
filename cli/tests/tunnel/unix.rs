//! Back ends on a Unix socket.

use std::io::{ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;

use rustix::net::sockopt::{Timeout, set_socket_linger, set_socket_timeout};

use crate::doctor;
use crate::rig::{Home, PATIENCE, Rig, SERVE, expect_end, expect_reset, pattern};
use crate::socks::open_at;

fn rig(serve: &str, connect: &str) -> (Rig, UnixListener) {
    let home = Home::new();
    let listener = UnixListener::bind(home.path("app.sock")).unwrap();
    set_socket_timeout(&listener, Timeout::Recv, Some(PATIENCE)).unwrap();
    (Rig::with(home, serve, &format!("--class steady {connect}")), listener)
}

fn accept(listener: &UnixListener) -> UnixStream {
    let (stream, _) = listener.accept().unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream
}

#[test]
fn a_whole_stream_ends_cleanly_each_way() {
    for (serve, connect) in [
        ("--to unix:app.sock", ""),
        ("--to unix:app.sock --hold 10ms --hold-limit 10ms", ""),
        ("--allow site.test:80=unix:app.sock", "--socks"),
    ] {
        let ((rig, listener), bytes) = (rig(serve, connect), pattern(30_000));
        let mut client = if connect.is_empty() {
            rig.connect.open()
        } else {
            open_at(rig.connect.address, "site.test", 80)
        };
        client.write_all(&bytes).unwrap();
        client.shutdown(Shutdown::Write).unwrap();
        let (mut server, mut received) = (accept(&listener), Vec::new());
        server.read_to_end(&mut received).unwrap();
        server.write_all(&received).unwrap();
        drop(server);
        expect_end(&client, &bytes);
    }
}

#[test]
fn a_stream_that_was_cut_short_does_not_end_cleanly() {
    let (rig, listener) = rig("--to unix:app.sock -v", "");
    let mut client = rig.connect.open();
    client.write_all(b"part").unwrap();
    let mut server = accept(&listener);
    server.read_exact(&mut [0; 4]).unwrap();
    set_socket_linger(&client, Some(Duration::ZERO)).unwrap();
    drop(client);
    rig.serve.logs("was reset");
    server.write_all(b"answer").unwrap();
    assert_eq!(server.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);

    // Nor is a back end's close a clean one, if it left some of the stream unread.
    let mut client = rig.connect.open();
    client.write_all(b"part").unwrap();
    accept(&listener).read_exact(&mut [0]).unwrap();
    expect_reset(&client);
}

#[test]
fn a_missing_socket_is_named_by_the_server_and_the_doctor() {
    let (rig, _listener) = rig("--to unix:none.sock", "");
    expect_reset(&rig.connect.open());
    rig.serve.logs("cannot connect to unix:none.sock");
    let findings = [
        ("ok", "unix:app.sock accepts connections"),
        ("FAIL", "cannot connect to unix:none.sock"),
        ("warn", "10.0.0.0/8:* is no single server"),
        ("warn", "whoever sets a name under *.site.test:443"),
    ];
    let rules = "--allow a.test:1=unix:none.sock --allow 10.0.0.0/8:* --allow *.site.test:443";
    doctor::expect(&rig.home, &format!("{SERVE} --to unix:app.sock {rules}"), &findings);
}
