//! `serve --record`, and `profile` on its log.

use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;

use pacer_abi::Schedule;
use pacer_user::Config;
use rustix::process::Signal;

use crate::rig::{Home, Rig, SERVE, expect, expect_end, pattern, refuses};

#[test]
fn a_recorded_exchange_becomes_a_class() {
    let mut rig = Rig::with(Home::new(), "--to {} --record site.log", "");

    let mut client = rig.connect.open();
    client.write_all(b"request").unwrap();
    let mut server = rig.accept();
    expect(&server, b"request");
    server.write_all(&pattern(30_000)).unwrap();
    drop(server);
    expect_end(&client, &pattern(30_000));
    rig.serve.signal(Signal::TERM);
    assert!(rig.serve.exit().success());

    let home = &rig.home;
    assert_eq!(fs::metadata(home.path("site.log")).unwrap().permissions().mode() & 0o777, 0o600);
    let again = format!("{SERVE} --to {} --record site.log", rig.backend.local_addr().unwrap());
    refuses(home, &again, "give --record a new file");
    assert!(!home.run("profile site.log --out site.log").status.success());

    let printed = String::from_utf8(home.run("profile site.log --recipe paper").stdout).unwrap();
    let Config { classes, shaper } = Config::parse(&printed, "standard output").unwrap();
    assert_eq!(shaper, Config::load(home.path("classes.toml")).unwrap().shaper);
    let Schedule::Exchange(fitted) = classes[0].schedule else { panic!("{printed}") };
    assert_eq!((fitted.cells, fitted.request_cells), (29, 1));
    let mut recorded = Config::load(home.path("classes.toml")).unwrap().classes;
    if let Schedule::Exchange(unused) = &mut recorded[1].schedule {
        unused.extend = Some(256);
    }
    assert_eq!((fitted.extend, &classes[1..]), (Some(256), &recorded[1..]));
}
