use std::path::Path;

use pacer_config::table::{Result, Source};

use super::*;

fn read(text: &str) -> Result<Routes> {
    let (mut routes, class) = (Routes::default(), Name::new("flag").unwrap());
    Source { path: Path::new("client.toml"), text }.read("", |mut top| {
        routes.take_from(&mut top, TunnelSpec { class, lease_grid: None, names_destinations: false })
    })?;
    Ok(routes)
}

#[test]
fn routes_that_agree_share_a_tunnel_and_the_most_specific_pattern_wins() {
    let routes = read(
        r#"
        forward = [
            { listen = "127.0.0.1:1" },
            { listen = "127.0.0.1:2", class = "flag" },
            { listen = "127.0.0.1:3", Lease-Grid = "5s" },
            { listen = "127.0.0.1:4", class = "web", to = "db.test:5432" },
        ]
        [SOCKS]
        listen = "127.0.0.1:5"
        class = "web"
        [SOCKS.destinations]
        "www.up.site.test:443" = "web"
        "*.Site.Test:443" = "chat"
        "*.up.site.test:443" = "upload"
        "[::1]:22" = "chat"
        "#,
    )
    .unwrap();
    let describe = |tunnel: &TunnelSpec| {
        (tunnel.class.to_string(), tunnel.lease_grid.is_some(), tunnel.names_destinations)
    };
    let expected = [
        ("flag", false, false),
        ("flag", true, false),
        ("web", false, true),
        ("chat", false, true),
        ("upload", false, true),
    ];
    assert!(routes.tunnels().iter().map(describe).eq(expected.map(|(class, grid, names)| (
        class.into(),
        grid,
        names
    ))));
    assert!(routes.routes.iter().map(|route| route.tunnel).eq([0, 0, 1, 2, 2]));
    for (destination, tunnel) in [
        ("up.site.test:443", 3),
        ("a.UP.site.test.:443", 4),
        ("www.up.site.test:443", 2),
        ("a.site.test:80", 2),
        ("site.test:443", 2),
        ("[0::1]:22", 3),
    ] {
        assert_eq!(
            routes.routes[4].tunnel_for(&Destination::parse(destination).unwrap()),
            tunnel,
            "{destination}"
        );
    }
}

#[test]
fn a_mistake_is_named_with_its_line() {
    const FORWARD: &str = "[[forward]]\nlisten = 'localhost:1'\n";
    let socks = |lines: &str| format!("[socks]\nlisten = 'localhost:1'\n[socks.destinations]\n{lines}");
    let many = |count, line: fn(usize) -> String| (0..count).map(line).collect::<String>();
    for (text, complaint) in [
        ("[forward]\nlisten = 'localhost:1'".into(), ":1: `forward` must be a list of tables"),
        ("[[socks]]\nlisten = 'localhost:1'".into(), ":1: `socks` must be a table"),
        ("[[forward]]\nlisten = 9000".into(), ":2: `listen` must be a host and a port"),
        (
            "[[forward]]\nlisen = 'localhost:1'".into(),
            ":2: unknown setting `lisen` in [[forward]]; did you mean",
        ),
        (format!("{FORWARD}[[forward]]\nclass = 'web'"), ":4: this table has no address"),
        (FORWARD.repeat(2), ":4: localhost:1 is given twice"),
        (format!("{FORWARD}to = '*.site.test:1'"), ":3: `to` must be"),
        (format!("{FORWARD}class = 'a b'"), ":3: `class` must be"),
        (format!("{FORWARD}lease_grid = '2h'"), ":3: `lease_grid` must be"),
        (socks("'site.test' = 'web'"), ":4: `site.test` is no destination"),
        (socks("'a.test:1' = 'web'\n'A.test.:1' = 'chat'"), ":5: a.test:1 is listed twice"),
        (socks(&many(16, |n| format!("'a{n}:1' = 'c{n}'\n"))), ":19: more than the limit of 16 tunnels"),
        (socks(&many(4097, |n| format!("'a{n}:1' = 'c'\n"))), "limit of 4096 destinations"),
        (many(257, |_| "[[forward]]\nlisten = 'localhost:0'\n".into()), "limit of 256 local addresses"),
    ] {
        let error = read(&text).unwrap_err().to_string();
        assert!(error.starts_with("client.toml:") && error.contains(complaint), "{error}");
    }
}
