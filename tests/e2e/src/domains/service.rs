//! nginx and a signalling program behind `pacer serve`, in a domain.

use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use pacer_rig::domain::{Host, initrd};
use pacer_rig::http::Page;
use pacer_rig::pacer::{Endpoint, Pacer};
use pacer_rig::process::Process;
use pacer_rig::scratch::Scratch;
use pacer_rig::stats::median;
use pacer_rig::system::{PCI_ADDRESS, curl};
use pacer_rig::tcp::{self, ANY_PORT};

use super::signalling::{BURSTS, COUNT, FINE, STRAIN, WHOLE, charged};
use crate::parts::Length;

const PAGES: [Page; 2] = [Page::new("/small", 1000, 0), Page::new("/large", 300_000, 0)];
/// A steady class, in which a client sees each byte as soon as it may.
const CLASSES: &str =
    "[class.default]\nsteady = true\nspacing = '4ms'\n[class.fine]\nsteady = true\nspacing = '250us'\n";

struct Files {
    key: PathBuf,
    classes: PathBuf,
    program: PathBuf,
}

pub(super) fn run(pacer: &Pacer, length: Length) -> Result<()> {
    Scratch::with(|scratch| {
        let files = Files {
            key: pacer.keygen(scratch)?,
            classes: scratch.write("classes.toml", CLASSES)?,
            program: super::guest_program()?,
        };
        let runs: &[_] = if length == Length::Short { &[(10, 150)] } else { &[(10, 1500), (100, 300)] };
        for &(millis, intervals) in runs {
            let interval = Duration::from_millis(millis);
            println!("   at {interval:?}, in bits a second:");
            in_domain(pacer, scratch, &files, (interval, intervals))?;
            without_domain(pacer, scratch, &files, (interval, intervals))?;
        }
        Ok(())
    })
}

fn in_domain(
    pacer: &Pacer,
    scratch: &Scratch,
    files: &Files,
    (interval, intervals): (Duration, u32),
) -> Result<()> {
    let in_guest = |file: &Path| format!("/srv/{}", file.file_name().unwrap_or_default().display());
    let script = format!(
        "nginx -e /dev/console -c /srv/nginx.conf; domain-guest signal 81 &\n\
         pacer serve --device {PCI_ADDRESS} --to 127.0.0.1:80 --allow signal:1=127.0.0.1:81 --key {} --classes {}",
        in_guest(&files.key),
        in_guest(&files.classes)
    );
    let root =
        initrd(scratch, &script, &[pacer.path(), &files.program], &[&files.key, &files.classes], &PAGES)?;
    let (host, start) = (Host::start(pacer, scratch, Some(interval))?, Instant::now());
    let mut guest = host.domain(&root, &[])?;
    guest.wait_for_line("listening on")?;
    let boot = start.elapsed();

    let client = pacer.dial(scratch, &mut pacer.connect(host.address, &files.key))?;
    let fetch = |page| {
        let start = Instant::now();
        curl(client.address, page).map(|()| start.elapsed())
    };
    let (large, small) =
        (fetch(&PAGES[1])?, median((0..5).map(|_| fetch(&PAGES[0])).collect::<Result<Vec<_>>>()?));
    println!("     it booted in {boot:.1?}; 1 kB took {small:.0?}, and 300 kB {large:.2?}");

    let signalled = signal_client(pacer, scratch, host.address, &files.key)?;
    for code in [FINE, WHOLE, STRAIN, COUNT, BURSTS] {
        let stream = open(&signalled)?;
        let ((bits, seconds), charged) = (code.measure(&stream, interval, intervals)?, charged(&stream)?);
        println!(
            "     {:6.1} crossed and {:6.1} were charged, by {}",
            bits / seconds,
            charged / seconds,
            code.name
        );
        ensure!(bits <= charged, "more crossed than was charged");
        let boundaries = seconds / interval.as_secs_f64();
        ensure!(!code.is_spaced() || bits <= boundaries, "more than a bit crossed at each boundary");
    }
    drop(signalled);
    guest.process.stop()?;
    println!("     {}", guest.process.wait_for_line("stopped:")?);
    Ok(())
}

/// The control: the same program on the host, with a real clock, must get more than a bit across in each interval.
fn without_domain(
    pacer: &Pacer,
    scratch: &Scratch,
    files: &Files,
    (interval, intervals): (Duration, u32),
) -> Result<()> {
    let (host, backend) = (Host::start(pacer, scratch, None)?, TcpListener::bind(ANY_PORT)?.local_addr()?);
    let _program = Process::spawn(
        scratch,
        "signal",
        Command::new(&files.program).args(["signal", &backend.port().to_string()]),
    )?;
    let mut serve = pacer.command();
    serve.args(["serve", "--allow", &format!("signal:1={backend}"), "--shaper"]).arg(&host.socket);
    let _serve = pacer.start(
        scratch,
        "serve",
        serve.arg("--key").arg(&files.key).arg("--classes").arg(&files.classes),
    )?;
    let client = signal_client(pacer, scratch, host.address, &files.key)?;
    // The estimate for 16 symbols is too low from few of them, and the more so on a noisy host. Noise makes no signal, so a longer run is as strict.
    for doublings in 0..4 {
        let (bits, seconds) = FINE.measure(&open(&client)?, interval, intervals.max(400) << doublings)?;
        println!("     {:6.1} with no domain and no interval, by {}", bits / seconds, FINE.name);
        if bits > seconds / interval.as_secs_f64() {
            return Ok(());
        }
    }
    bail!("the control signals no more than a bit for each interval")
}

fn signal_client(pacer: &Pacer, scratch: &Scratch, server: SocketAddr, key: &Path) -> Result<Endpoint> {
    pacer.dial(scratch, pacer.connect(server, key).args(["--socks", "--class", "fine"]))
}

/// A connection to the signalling program.
fn open(client: &Endpoint) -> Result<TcpStream> {
    let mut stream = tcp::prepare(TcpStream::connect(client.address)?)?;
    stream.write_all(b"CONNECT signal:1 HTTP/1.1\r\n\r\n")?;
    let head: Vec<_> =
        BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    ensure!(head.first().is_some_and(|status| status.contains(" 200")), "the proxy answered {head:?}");
    Ok(stream)
}
