//! `connect --config` with forwards and SOCKS destinations, each in its own class.

use std::fs;
use std::io::Write;
use std::net::{SocketAddr, TcpListener, TcpStream};

use serde_json::{Value, json};

use crate::doctor::expect as expect_findings;
use crate::provider::{RUN, configure, kill_shaper};
use crate::rig::{
    Home, Process, SERVE, SHAPER, accept, backend, eventually, expect, expect_reset, patient, pattern,
    refuses,
};
use crate::socks::open_at;

/// `default` holds 46 kB, and the other two classes hold more.
const ROUTES: &str = r#"
[[forward]]
listen = "127.0.0.1:0"

[[forward]]
listen = "127.0.0.1:0"
to = "db.test:5432"
class = "steady"

[socks]
listen = "127.0.0.1:0"

[socks.destinations]
"*.large.test:443" = "large"
"#;
const TOO_LARGE_FOR_DEFAULT: usize = 100_000;

/// A server whose `--to` is the first back end, and whose destinations are all at the second.
fn serve(home: &Home) -> (Process, [TcpListener; 2]) {
    let backends = [backend(), backend()];
    let [to, named] = backends.each_ref().map(|backend| backend.local_addr().unwrap());
    let allow = format!("--allow db.test:5432={named} --allow *.test:443={named}");
    (home.start(&format!("{SERVE} --to {to} {allow}")), backends)
}

/// Waits until all four tunnels are up, and returns their reports.
fn tunnels(home: &Home) -> Vec<Value> {
    eventually("every tunnel is up", || {
        let tunnels = home.status("connect")["tunnels"].as_array()?.clone();
        tunnels.iter().all(|report| report["tunnel"]["state"] == "up").then_some(tunnels)
    })
}

fn address(report: &Value) -> SocketAddr {
    report["routes"][0].as_str().unwrap().parse().unwrap()
}

fn open(report: &Value) -> TcpStream {
    patient(TcpStream::connect(address(report)).unwrap())
}

/// Has `backend` answer with `length` bytes, and returns both ends.
fn ask(mut client: TcpStream, backend: &TcpListener, length: usize) -> (TcpStream, TcpStream) {
    client.write_all(b"?").unwrap();
    let mut server = accept(backend);
    expect(&server, b"?");
    // An overrun can reset the connection before all is written.
    let _ = server.write_all(&pattern(length));
    (client, server)
}

#[test]
fn each_route_has_its_tunnel_before_its_first_use() {
    let home = Home::new();
    fs::write(home.path("client.toml"), [SHAPER, ROUTES].concat()).unwrap();
    let (serve, [to, named]) = serve(&home);
    let connect = home.start(&format!("connect {} --key alice.key --config client.toml", serve.address));
    let tunnels = tunnels(&home);
    assert!(tunnels.iter().map(|report| &report["class"]).eq(["default", "steady", "default", "large"]));
    assert_eq!(
        (address(&tunnels[0]), &tunnels[3]["routes"]),
        (connect.address, &json!(["*.large.test:443"]))
    );
    home.traffic("serve", "tunnels", 4);
    let status = String::from_utf8(home.run("status").stdout).unwrap();
    assert!(status.contains(&format!("Tunnel for *.large.test:443: up, to {}, class large", serve.address)));

    let socks = |host| open_at(address(&tunnels[2]), host, 443);
    let plain = ask(open(&tunnels[0]), &to, 1_000);
    let database = ask(open(&tunnels[1]), &named, TOO_LARGE_FOR_DEFAULT);
    let listed = ask(socks("www.large.test"), &named, TOO_LARGE_FOR_DEFAULT);
    let unlisted = ask(socks("www.small.test"), &named, TOO_LARGE_FOR_DEFAULT);
    expect(&plain.0, &pattern(1_000));
    expect(&database.0, &pattern(TOO_LARGE_FOR_DEFAULT));
    expect(&listed.0, &pattern(TOO_LARGE_FOR_DEFAULT));
    expect_reset(&unlisted.0);
}

#[test]
fn all_tunnels_share_one_tenant_and_outlast_its_shaper() {
    let home = Home::new();
    configure(&home, &["front"]);
    let provider = fs::read_to_string(home.path("shaper.toml")).unwrap() + "outward = true\n";
    fs::write(home.path("shaper.toml"), provider).unwrap();
    fs::write(home.path("client.toml"), [SHAPER, ROUTES, "[path]\ncongestion = 'cubic'"].concat()).unwrap();
    let (_supervisor, (serve, [_, named])) = (home.supervise(RUN), serve(&home));
    let line =
        format!("connect {} --key alice.key --config client.toml --shaper run/front.sock", serve.address);
    let connect = home.start(&line);
    connect.logs("[shaper] in client.toml has no effect");
    let before = ask(open(&tunnels(&home)[1]), &named, 1);
    expect(&before.0, &pattern(1));

    kill_shaper(&home);
    expect_reset(&before.0);
    connect.logs("joined a new shaper");
    let after = ask(open(&tunnels(&home)[1]), &named, 1);
    expect(&after.0, &pattern(1));
}

#[test]
fn what_is_wrong_or_useless_in_the_file_is_named() {
    let home = Home::new();
    let (serve, _backends) = serve(&home);
    let line = format!("connect {} --key alice.key --config client.toml", serve.address);
    refuses(&home, &line, "client.toml has no [[forward]] or [socks]");

    let text = [SHAPER, "[queue]\n[client]\n", &ROUTES.replace("\"large\"", "\"absent\"")].concat();
    fs::write(home.path("client.toml"), text).unwrap();
    refuses(&home, &format!("{line} --socks"), "--socks needs --listen");
    let useless = ["client.toml:2: [queue] has no effect", "client.toml:3: [client] has no effect"];
    let findings =
        [("warn", useless[0]), ("warn", useless[1]), ("ok", "class steady"), ("FAIL", "class `absent`")];
    expect_findings(&home, &line, &findings);
    let mut connect = home.start(&line);
    for words in useless.into_iter().chain(["has no class `absent`"]) {
        connect.logs(words);
    }
    assert!(!connect.exit().success());
}
