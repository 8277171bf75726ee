//! An unmodified nginx gets its classes from a map and from `add_header`, over HTTP and HTTPS.

use std::fs;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use pacer_rig::curl::{self, CurlExt};
use pacer_rig::http::Page;
use pacer_rig::netns::Namespace;
use pacer_rig::nginx::{Nginx, Scheme};
use pacer_rig::process::CommandExt;
use pacer_rig::rig::Rig;
use pacer_rig::wire::{Direction, Observer, Packet};

const DEFAULT: usize = 8;
const MEDIUM: usize = 20;
const LARGE: usize = 50;

/// Each page, and the cells of the class that it must get.
const SITE: [(Page, usize); 6] = [
    (Page::new("/mapped", 20_000, 0), MEDIUM),
    (Page::new("/unmapped", 5_000, 0), DEFAULT),
    (Page::new("/named", 56_000, 0), LARGE),
    (Page::new("/mapped-empty", 0, 0), MEDIUM),
    (Page::new("/misnamed", 100, 0), DEFAULT),
    (Page::new("/both", 100, 0), MEDIUM),
];
const MAP: &str = "/mapped medium\n/mapped-empty medium\n/both large\n";
const HEADERS: &str = "location = /named { add_header Pacer-Class large always; }
    location = /misnamed { add_header PACER-CLASS absent; }
    location = /both { add_header pacer-class medium; }";

/// A stall draws a probe cell. A wrong class is wrong in every attempt.
const ATTEMPTS: usize = 4;
/// An exchange has ended by the time curl has its response, so this only waits for tcpdump.
const QUIET: Duration = Duration::from_millis(500);

pub(super) fn nginx(rig: &mut Rig) -> Result<()> {
    let nginx = Nginx::start_with(rig.scratch, &rig.link.server, &SITE.map(|(page, _)| page), HEADERS)?;
    let (certificate, key) = nginx.identity();
    let origin = Scheme::Http.address();
    let direct = fetch(rig, &nginx, &rig.link.server, "http", origin)?;
    ensure!(direct.matches("pacer-class:").count() == 3, "nginx itself sent other headers:\n{direct}");

    let class = |name: &str, cells: usize, more: &str| {
        format!("[class.{name}]\ndelay = \"400ms\"\nspacing = \"500us\"\ncells = {cells}\n{more}\n")
    };
    let classes = [
        class(
            "default",
            DEFAULT,
            "indicator_at = \"390ms\"\nrequest_delay = \"80ms\"\ngreeting_delay = \"2s\"",
        ),
        class("medium", MEDIUM, "nameable = true"),
        class("large", LARGE, "nameable = true"),
    ];
    // A response's last cell is cut this long before the first slot, and a busy machine can stall the guest.
    rig.server.shaper = "guest_delay = \"150ms\"".into();
    let capture = rig.capture()?;

    for (scheme, has_fallback) in [("http", false), ("https", false), ("https", true)] {
        let map =
            rig.scratch.write("site.map", [MAP, if has_fallback { "* large\n" } else { "" }].concat())?;
        let mut command = rig.server_command(origin, &classes.concat())?;
        command.arg("--map").arg(&map);
        let mut expected =
            SITE.map(|(_, cells)| if has_fallback && cells == DEFAULT { LARGE } else { cells }).to_vec();
        if scheme == "https" {
            command.arg("--tls-cert").arg(&certificate).arg("--tls-key").arg(&key);
            // The handshake takes one exchange, of the client's class or else of the map's smallest.
            expected.insert(0, if has_fallback { MEDIUM } else { DEFAULT });
        }
        let _server = rig.pacer.start(rig.scratch, "serve", &mut command)?;
        let client = rig.connect("default")?;

        let mut seen = Vec::new();
        while seen.last() != Some(&expected) {
            if seen.len() == ATTEMPTS {
                bail!("{scheme}: the exchanges had {seen:?} cells down, not {expected:?}");
            }
            seen.push(responses(&capture.during(QUIET, || {
                let heads = fetch(rig, &nginx, &rig.link.client, scheme, client.address)?;
                ensure!(!heads.contains("pacer-class"), "{scheme}: curl saw the header:\n{heads}");
                ensure!(
                    heads.lines().count() + 3 == direct.lines().count(),
                    "other lines went too:\n{heads}"
                );
                Ok(())
            })?));
        }
        println!("   {scheme}: {expected:?} cells down, in attempt {}", seen.len());
    }
    capture.finish().map(drop)
}

/// Fetches and checks every page over one connection, and returns the heads in lower case.
fn fetch(rig: &Rig, nginx: &Nginx, host: &Namespace, scheme: &str, address: SocketAddr) -> Result<String> {
    let mut curl = host.enter(&curl::command());
    curl.args(["--dump-header", "-", "--write-out", "connections: %{num_connects}\n"]);
    curl.trust(&nginx.identity().0);
    let mut bodies = Vec::new();
    for (page, _) in SITE {
        let body = rig.scratch.write("body", [])?;
        curl.download(&format!("{scheme}://{address}{}", page.path), &body);
        bodies.push((page, body));
    }
    let heads = curl.read()?.to_lowercase();
    ensure!(heads.matches("connections: 1").count() == 1, "the connection was not kept alive:\n{heads}");
    bodies.iter().try_for_each(|(page, body)| page.check(&fs::read(body)?))?;
    Ok(heads)
}

/// The number of cells in each run down, between one request and the next.
fn responses(packets: &[Packet]) -> Vec<usize> {
    let cells: Vec<_> = packets.iter().filter(|packet| !packet.is_note()).collect();
    cells.split(|cell| cell.direction == Direction::Up).map(<[_]>::len).filter(|&count| count > 0).collect()
}
