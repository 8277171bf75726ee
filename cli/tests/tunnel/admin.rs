//! `pacer tenant`, `pacer shaper reload`, and the socket that they use.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::UdpSocket;
use std::os::unix::net::UnixStream;

use pacer_control::admin::live;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::provider::{RUN, Tenant, configure, status};
use crate::rig::{Home, eventually, refuses};

const FILE: &str = "--config shaper.toml";
const ADD: &str = "tenant add --config shaper.toml --address 127.0.0.1";

#[track_caller]
fn succeeds(home: &Home, line: &str) -> String {
    let output = home.run(line);
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn list(home: &Home) -> Vec<Value> {
    let list: Value = serde_json::from_str(&succeeds(home, &format!("tenant list --json {FILE}"))).unwrap();
    list["tenants"].as_array().unwrap().clone()
}

fn names(home: &Home) -> String {
    list(home).iter().map(|tenant| tenant["name"].as_str().unwrap()).collect::<Vec<_>>().join(" ")
}

#[test]
fn a_live_tenant_is_served_within_its_quotas_and_outlasts_a_killed_supervisor() {
    let home = Home::new();
    configure(&home, &["alice"]);
    let mut supervisor = home.supervise(RUN);
    let quotas = "--max-rate 9000 --tunnels 1 --exchanges 8 --classes 3 --memory 8M --min-spacing 100us";
    assert!(succeeds(&home, &format!("{ADD} zoe --port 0 {quotas}")).contains("zoe.sock"));
    succeeds(&home, &format!("{ADD} calls --port 0 --parent zoe --memory 16M"));
    succeeds(&home, &format!("{ADD} gone --port 0"));
    succeeds(&home, &format!("tenant remove gone {FILE}"));
    assert!(!home.path("run/gone.sock").exists());

    let zoe = Tenant::join(&home, "zoe");
    zoe.transfer();
    home.start(&format!("connect {} --listen 127.0.0.1:0 --key alice.key", zoe.serve.address))
        .logs("no room");
    let table = succeeds(&home, &format!("tenant list {FILE}"));
    let row: Vec<_> = table.lines().nth(2).unwrap().split_whitespace().collect();
    assert_eq!(row[..9], ["zoe", "live", &zoe.serve.address.to_string(), "-", "-", "9000", "1", "8", "3"]);
    let terms = list(&home)[1]["terms"].take();
    assert!(terms["memory"].as_u64().unwrap() <= 8 << 20);

    supervisor.signal(Signal::KILL);
    supervisor.exit();
    fs::write(home.path("state/tenants.toml.new"), "[tenant.ha").unwrap();
    let _next = home.supervise(RUN);
    assert_eq!((names(&home).as_str(), &list(&home)[1]["terms"]), ("alice zoe calls", &terms));
    zoe.serve.logs("joined a new shaper");
    refuses(&home, &format!("tenant remove zoe {FILE}"), "the parent of `calls`");
    succeeds(&home, &format!("tenant remove calls {FILE}"));
}

#[test]
fn a_refused_change_says_why_and_leaves_nothing_behind() {
    let home = Home::new();
    configure(&home, &["alice"]);
    let _supervisor = home.supervise(RUN);
    succeeds(&home, &format!("{ADD} bob --port 0"));
    let saved = fs::read(home.path("state/tenants.toml")).unwrap();

    let taken = UdpSocket::bind("127.0.0.1:0").unwrap();
    for (rest, words) in [
        ("alice --port 0", "is in the shaper's file"),
        ("bob --port 0", "exists already"),
        (&format!("x --port {}", taken.local_addr().unwrap().port()), "cannot listen on UDP"),
        ("x --port 0 --memory 1M", "`memory` of at least"),
        ("x --port 0 --memory lots", "a size from"),
        ("x --port 0 --tunnels 0", "from 1 to"),
        ("x --port 0 --parent nobody", "an earlier tenant"),
        ("x --port 0 --user no-such-user", "there is no user"),
    ] {
        refuses(&home, &format!("{ADD} {rest}"), words);
    }
    for name in ["", "../x", "a.b", "-x", "a]\n[tenant.b", "a\"b", "\u{1b}[2J", "é", &"x".repeat(33)] {
        for (line, words) in
            [(ADD, "a tenant's name is"), ("tenant remove --run-dir run", "there is no tenant")]
        {
            let output = home.command(line).args(["--", name]).output().unwrap();
            let message = String::from_utf8(output.stderr).unwrap();
            assert!(message.contains(words) && !message.trim_end().contains(char::is_control), "{message}");
        }
    }
    refuses(&home, &format!("tenant remove alice {FILE}"), "delete it there");
    fs::create_dir(home.path("state/tenants.toml.new")).unwrap();
    refuses(&home, &format!("{ADD} x --port 0"), "cannot write");
    refuses(&home, &format!("tenant remove bob {FILE}"), "cannot write");

    assert_eq!(names(&home), "alice bob");
    assert_eq!(fs::read(home.path("state/tenants.toml")).unwrap(), saved);
    assert!(!home.path("run/x.sock").exists());
    assert_eq!(status(&home)["restarts"], 0);
}

#[tokio::test]
async fn a_tenant_that_is_put_is_disturbed_only_by_a_change_and_survives_a_refusal() {
    let home = Home::new();
    configure(&home, &[]);
    let _supervisor = home.supervise(RUN);
    let (run_dir, taken) = (home.path("run"), UdpSocket::bind("127.0.0.2:0").unwrap());
    let port = taken.local_addr().unwrap().port();
    let table =
        |address: &str, rest: &str| format!("address = '{address}'\nport = {port}\n{rest}").parse().unwrap();
    let put =
        async |settings| live::put(&run_dir, "zoe", &settings).await.unwrap().map_err(|it| it.interrupted);
    let state = || ["address", "admission"].map(|field| list(&home)[0][field].take());

    assert_eq!(put(table("127.0.0.3", "memory = '8M'")).await, Ok(()));
    let first = state();
    assert_eq!(put(table("127.0.0.3", "memory = '8M'")).await, Ok(()));
    assert_eq!(put(table("127.0.0.3", "memory = '1M'")).await, Err(false));
    assert_eq!(state(), first);
    // Its own socket is on this port too, so only an attempt can tell.
    assert_eq!(put(table("127.0.0.2", "memory = '8M'")).await, Err(true));
    assert!(state()[0] == first[0] && state()[1].is_u64());
    assert_eq!(
        live::list(&run_dir).await.unwrap(),
        [("zoe".into(), table("127.0.0.3", "memory = '8M'"))].into()
    );
}

#[test]
fn a_bad_file_stops_a_reload_and_no_other_command() {
    let home = Home::new();
    configure(&home, &["alice"]);
    let mut supervisor = home.supervise(RUN);
    let reload = format!("shaper reload {FILE}");
    fs::write(home.path("shaper.toml"), "\n[tenant.").unwrap();
    refuses(&home, &reload, "shaper.toml:2: not valid TOML");
    succeeds(&home, &format!("{ADD} bob --port 0"));
    configure(&home, &["bob"]);
    refuses(&home, &reload, "also added live");
    assert_eq!(names(&home), "alice bob");

    configure(&home, &["carol"]);
    succeeds(&home, &reload);
    assert_eq!(names(&home), "bob carol");
    fs::remove_file(home.path("shaper.toml")).unwrap();
    succeeds(&home, "shaper drain --run-dir run");
    assert!(supervisor.exit().success());

    configure(&home, &[]);
    fs::write(home.path("state/tenants.toml"), "version = 2").unwrap();
    refuses(&home, RUN, "tenants.toml:1: this Pacer reads version 1");
    // One live tenant that cannot be served keeps no other down, and can be removed.
    fs::write(home.path("state/tenants.toml"), "[tenant.x]\naddress6 = '::1'\nuser = 'no-such-user'")
        .unwrap();
    let _next = home.supervise(RUN);
    assert!(succeeds(&home, &format!("tenant list {FILE}")).contains("Fault of x: there is no user"));
    succeeds(&home, &format!("tenant remove x {FILE}"));
}

#[test]
fn the_socket_bounds_what_its_callers_cost() {
    let home = Home::new();
    configure(&home, &[]);
    let _supervisor = home.supervise(RUN);
    let call = || UnixStream::connect(home.path("run/admin.socket")).unwrap();
    let refusal = |stream: &UnixStream| {
        let line = BufReader::new(stream).lines().next().unwrap().unwrap();
        serde_json::from_str::<Value>(&line).unwrap()["body"]["Err"].as_str().unwrap().to_owned()
    };
    let request = |body: Value| json!({ "version": 1, "body": body }).to_string();
    for (line, words) in [
        ("hello".to_owned(), "not Pacer's"),
        ("[".repeat(10_000), "not Pacer's"),
        (" ".repeat(20_000), "longer than the limit"),
        (json!({ "version": 2, "body": 7 }).to_string(), "has version 2"),
        (request(json!("explode")), "not one that this release knows"),
        (request(json!({ "drain": { "timeout_ms": u64::MAX } })), "at most 24 hours"),
        (request(json!({ "add": { "name": "x", "settings": { "colour": [{}] } } })), "unknown setting"),
    ] {
        let mut stream = call();
        stream.write_all((line + "\n").as_bytes()).unwrap();
        let refusal = refusal(&stream);
        assert!(refusal.contains(words), "{refusal}");
    }

    let silent: Vec<_> = (0..65).map(|_| call()).collect();
    let refusals: Vec<_> = silent.iter().map(refusal).collect();
    assert!(refusals[0].contains("no request came") && refusals[64].contains("too many"), "{refusals:?}");
    eventually("it answers again", || home.run("shaper status --run-dir run").status.success().then_some(()));
}
