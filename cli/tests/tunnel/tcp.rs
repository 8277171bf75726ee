//! The TCP carrier. A socket that answers nothing stands for a network that drops UDP.

use std::fs;
use std::io::Write;
use std::net::{SocketAddr, UdpSocket};

use rustix::process::{Pid, Signal, kill_process};

use crate::rig::{Home, Process, SERVE, SHAPER, accept, backend, eventually, expect, pattern, refuses};

struct Blocked {
    serve: Process,
    backend: std::net::TcpListener,
    /// The arguments that lead a client to the server, by TCP alone.
    server: String,
    _udp: UdpSocket,
    home: Home,
}

impl Blocked {
    fn new(home: Home) -> Self {
        let (backend, udp) = (backend(), UdpSocket::bind("127.0.0.1:0").unwrap());
        let serve =
            home.start(&format!("{SERVE} --tcp 127.0.0.1:0 --to {} -v", backend.local_addr().unwrap()));
        let tcp: SocketAddr = eventually("the status has the carrier", || {
            home.status("serve")["tcp"]["listen"][0].as_str()?.parse().ok()
        });
        let server = format!("{} --tcp {} --key alice.key", udp.local_addr().unwrap(), tcp.port());
        Self { serve, backend, server, _udp: udp, home }
    }

    fn connect(&self, options: &str) -> Process {
        self.home
            .start(&format!("connect {} --listen 127.0.0.1:0 --config client.toml {options}", self.server))
    }

    fn echoes(&self, connect: &Process) {
        let (mut near, bytes) = (connect.open(), pattern(50_000));
        near.write_all(&bytes).unwrap();
        let mut far = accept(&self.backend);
        expect(&far, &bytes);
        far.write_all(&bytes).unwrap();
        expect(&near, &bytes);
    }
}

#[test]
fn a_clients_tunnels_share_one_connection_and_find_a_new_shaper() {
    let rig = Blocked::new(Home::new());
    let forward = "[[forward]]\nlisten = '127.0.0.1:0'\nclass = 'large'\n";
    fs::write(rig.home.path("client.toml"), [SHAPER, forward].concat()).unwrap();
    let connect = rig.connect("--class steady");
    connect.logs("the carrier is TCP");
    rig.home.traffic("serve", "tunnels", 2);
    eventually("one connection is left", || {
        (rig.home.status("serve")["tcp"]["connections"] == 1).then_some(())
    });
    assert_eq!(rig.home.status("connect")["tcp"]["in_use"], true);
    let text = String::from_utf8(rig.home.run("status").stdout).unwrap();
    assert!(text.contains("Carrier: TCP, to port") && text.contains("Carrier: UDP, and TCP on"), "{text}");

    let shaper = rig.home.status("serve")["shaper_pid"].as_i64().unwrap();
    kill_process(Pid::from_raw(shaper.try_into().unwrap()).unwrap(), Signal::KILL).unwrap();
    rig.serve.logs("joined a new shaper");
    rig.home.traffic("connect", "tunnels", 4);
}

#[test]
fn the_largest_cells_pass_over_tcp_with_either_shaper() {
    let home = Home::new();
    let classes =
        SHAPER.replace(" }", ", cell_size = 8972 }") + "[class.default]\nsteady = true\nspacing = '4ms'\n";
    fs::write(home.path("classes.toml"), classes).unwrap();
    let rig = Blocked::new(home);
    for is_portable in [false, true] {
        let file = SHAPER.replace(" }", &format!(", portable = {is_portable} }}"));
        fs::write(rig.home.path("client.toml"), file).unwrap();
        let connect = rig.connect("");
        connect.logs("top speed");
        rig.echoes(&connect);
    }
}

#[test]
fn the_doctor_names_the_carrier() {
    let rig = Blocked::new(Home::new());
    let says = |server: &str, words| {
        let text = String::from_utf8(rig.home.run(&format!("doctor connect {server}")).stdout).unwrap();
        assert!(text.split_whitespace().collect::<Vec<_>>().join(" ").contains(words), "{text}");
    };
    says(&rig.server, "so the carrier is TCP");
    let (_, options) = rig.server.split_once(' ').unwrap();
    says(&format!("{} {options}", rig.serve.address), "the carrier is ");
}

#[test]
fn a_client_that_may_not_fall_back_is_told_how() {
    let (home, udp) = (Home::new(), UdpSocket::bind("127.0.0.1:0").unwrap());
    let server = udp.local_addr().unwrap();
    home.start(&format!("connect {server} --listen 127.0.0.1:0 --key alice.key --config client.toml"))
        .logs("--tcp PORT");
}

#[test]
fn what_tcp_cannot_do_is_refused_with_the_reason() {
    let (home, taken) = (Home::new(), backend());
    let taken = taken.local_addr().unwrap();
    let connect = format!("connect {taken} --listen 127.0.0.1:0 --key alice.key");
    let serve = format!("serve --key alice.key --classes classes.toml --to {taken}");
    for provider in ["--shaper tenant.sock", "--device pacer0"] {
        refuses(&home, &format!("{connect} --tcp 443 {provider}"), "would not be shaped");
        refuses(&home, &format!("{serve} --tcp 127.0.0.1:0 {provider}"), "would not be shaped");
    }
    refuses(&home, &format!("{connect} --tcp {taken}"), "give only the server's TCP port");
    refuses(&home, &format!("{serve} --listen 127.0.0.1:0 --tcp {taken}"), "give it another address");
}
