//! `pacer doctor`: each check passes, and fails with a fix.

use std::fs;
use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::os::unix::fs::PermissionsExt;
use std::thread;
use std::time::Duration;

use crate::rig::{Home, Process};

/// Runs the doctor, and checks that a line starts with each label and holds its words. Only those may fail.
#[track_caller]
pub(crate) fn expect(home: &Home, line: &str, findings: &[(&str, &str)]) {
    let output = home.run(&format!("doctor {line}"));
    let report = String::from_utf8(output.stdout).unwrap();
    let lines: Vec<_> = report.lines().collect();
    for (label, words) in findings {
        let found = lines.iter().position(|line| line.starts_with(label) && line.contains(words));
        let found = found.unwrap_or_else(|| panic!("no {label} with {words:?} in:\n{report}"));
        assert_eq!(lines[found + 1].contains("fix: "), *label != "ok", "{report}");
    }
    let failures = findings.iter().filter(|(label, _)| *label == "FAIL").count();
    assert!(report.contains(&format!(" {failures} failed")), "{report}");
    assert_eq!(output.status.code(), Some((failures > 0).into()), "{report}");
}

fn backend(host: &str) -> (TcpListener, u16) {
    let listener = TcpListener::bind((host, 0)).unwrap();
    let port = listener.local_addr().unwrap().port();
    (listener, port)
}

fn serve_line(listen: &str, port: u16) -> String {
    format!("serve --listen {listen} --to 127.0.0.1:{port} --key alice.key --classes classes.toml")
}

fn start(home: &Home, port: u16) -> Process {
    home.start(&serve_line("127.0.0.1:0", port))
}

fn connect_line(server: SocketAddr) -> String {
    format!("connect {server} --listen 127.0.0.1:0 --key alice.key")
}

#[test]
fn a_sound_server_passes_whether_or_not_it_runs() {
    let (home, (_backend, port)) = (Home::new(), backend("127.0.0.1"));
    let sound = |server| {
        [
            ("ok", "class steady: steady"),
            ("ok", "accepts connections"),
            ("ok", server),
            ("warn", "loopback"),
            ("ok", "lo has an MTU of 65536"),
            ("ok", "nothing listens"),
        ]
    };
    expect(&home, &serve_line("127.0.0.1:0", port), &sound("a trial server"));
    let serve = start(&home, port);
    expect(&home, &serve_line(&serve.address.to_string(), port), &sound("the running server"));
}

#[test]
fn a_server_hears_of_all_its_faults_at_once() {
    let (home, (_backend, port)) = (Home::new(), backend("0.0.0.0"));
    fs::write(home.path("classes.toml"), "[class.default]\nspaceing = '1ms'").unwrap();
    fs::write(home.path("alice.key"), "").unwrap();
    let exposed = format!("listens on 0.0.0.0:{port}");
    let findings = [("FAIL", "classes.toml:2"), ("FAIL", "holds no key"), ("FAIL", &*exposed)];
    expect(&home, &serve_line("127.0.0.1:0", port), &findings);
}

#[test]
fn doubtful_settings_only_warn() {
    let (home, (_backend, port)) = (Home::new(), backend("127.0.0.1"));
    fs::write(home.path("classes.toml"), "[class.fast]\nsteady = true\nspacing = '1us'\nlease = '1s'")
        .unwrap();
    fs::set_permissions(home.path("alice.key"), fs::Permissions::from_mode(0o644)).unwrap();
    let findings = [("warn", "other users"), ("warn", "`default`"), ("warn", "faster than the shaper")];
    expect(&home, &serve_line("127.0.0.1:0", port), &findings);
}

#[test]
fn it_takes_every_flag_of_the_command_that_it_checks() {
    let (home, (_backend, port)) = (Home::new(), backend("127.0.0.1"));
    let serve =
        format!("serve --shaper none.sock --to 127.0.0.1:{port} --key alice.key --classes classes.toml");
    let findings = [("warn", "--hold for"), ("warn", "client.toml exists"), ("skip", "the provider's")];
    expect(&home, &format!("{serve} --status own.sock --record client.toml --hold 50ms"), &findings);
    expect(&home, &format!("{serve} --hold /a=50ms"), &[("FAIL", "no --hold covers")]);
    let connect = format!("connect 127.0.0.1:{port} --key alice.key --shaper none.sock");
    expect(&home, &connect, &[("ok", "the key loads"), ("skip", "no handshake")]);
    for line in [serve, connect] {
        expect(&home, &line.replace("--shaper none.sock", "--device none"), &[("FAIL", "cannot use none")]);
    }
}

#[test]
fn a_taken_port_and_a_dead_back_end_fail() {
    let (home, taken) = (Home::new(), UdpSocket::bind("127.0.0.1:0").unwrap());
    // Bound, so that no other test takes the port, but not listening.
    let dead = tokio::net::TcpSocket::new_v4().unwrap();
    dead.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let line = serve_line(&taken.local_addr().unwrap().to_string(), dead.local_addr().unwrap().port());
    expect(&home, &line, &[("FAIL", "cannot connect to"), ("FAIL", "is taken")]);
}

#[test]
fn a_client_checks_the_tunnel_and_the_ports_it_is_given() {
    let (home, (_open, port)) = (Home::new(), backend("127.0.0.1"));
    let closed = tokio::net::TcpSocket::new_v4().unwrap();
    closed.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let serve = start(&home, port);
    let line = connect_line(serve.address);
    let sound = [("ok", "class default: capacity"), ("ok", "passed both ways"), ("skip", "no port")];
    expect(&home, &line, &sound);
    let ports =
        format!("{line} --unshaped-port {port} --unshaped-port {}", closed.local_addr().unwrap().port());
    expect(&home, &ports, &[("FAIL", "not shaped"), ("ok", "is closed")]);
    expect(&home, &format!("{line} --class absent"), &[("FAIL", "no such class")]);
    expect(&home, &line.replace("alice", "absent"), &[("FAIL", "absent.key")]);
    expect(&home, &line.replace("--listen 127.0.0.1", "--listen 0.0.0.0"), &[("warn", "whoever reaches")]);
}

#[test]
fn a_key_that_the_server_lacks_meets_silence() {
    let (home, (_backend, port)) = (Home::new(), backend("127.0.0.1"));
    let serve = start(&home, port);
    home.run("keygen --out bob.key");
    expect(&home, &connect_line(serve.address).replace("alice", "bob"), &[("FAIL", "does not answer")]);
}

/// A path to `server` that drops large datagrams and tells nobody. It ends when it has been idle for a while.
fn narrow_path(server: SocketAddr) -> SocketAddr {
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(10))).unwrap();
    let address = socket.local_addr().unwrap();
    thread::spawn(move || {
        let (mut datagram, mut client) = ([0; 9000], server);
        while let Ok((length, from)) = socket.recv_from(&mut datagram) {
            client = if from == server { client } else { from };
            if length <= 1472 {
                socket.send_to(&datagram[..length], if from == server { client } else { server }).unwrap();
            }
        }
    });
    address
}

#[test]
fn large_cells_are_tried_on_the_path() {
    let (home, (_backend, port)) = (Home::new(), backend("127.0.0.1"));
    let classes = "[shaper]\ncell_size = 4000\nspin = false\n[class.default]\ndelay = '1ms'\nspacing = '1ms'\ncells = 2";
    fs::write(home.path("classes.toml"), classes).unwrap();
    let serve = start(&home, port);
    expect(&home, &connect_line(serve.address), &[("ok", "a cell of 4000 bytes arrived")]);
    expect(&home, &connect_line(narrow_path(serve.address)), &[("FAIL", "no cell of 4000")]);
}
