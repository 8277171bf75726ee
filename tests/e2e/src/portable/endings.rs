//! What a tunnel outlasts, and how its streams end when it does not.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;
use pacer_rig::netns::Link;
use pacer_rig::pacer::{Endpoint, NO_REALTIME};
use pacer_rig::process::{signal, wait_for, wait_until};
use pacer_rig::rig::Rig;
use pacer_rig::tcp;
use pacer_rig::transfer::Outcome;
use pacer_rig::wire::Observer;
use socket2::SockRef;

use super::laptop::Laptop;

/// About 1 MB/s each way.
const CLASS: &str = "[class.default]\nsteady = true\nspacing = '1ms'\nup_spacing = '1ms'\n";
/// Longer than a guest waits for its shaper.
const SUSPEND: Duration = Duration::from_millis(3500);

fn serve(rig: &Rig, origin: &TcpListener) -> Result<Endpoint> {
    let classes = rig.scratch.write("classes.toml", format!("{CLASS}[shaper]\n{NO_REALTIME}"))?;
    let serve = rig.pacer.serve(rig.address, origin.local_addr()?, &rig.key, &classes);
    rig.pacer.start(rig.scratch, "serve", &mut rig.link.server.enter(&serve))
}

pub(super) fn laptop_life(laptop: &Laptop) -> Result<()> {
    let (rig, origin) = (laptop.rig, laptop.rig.origin()?);
    // Windows reports the ICMP error that answers a hello as a failed read.
    let (capture, mut client) = (rig.capture()?, laptop.start("default")?);
    wait_until("a hello", || Ok(!capture.packets()?.is_empty()))?;
    drop(capture);
    let _server = serve(rig, &origin)?;
    client.process.wait_for_line("is up, in class")?;

    let (near, far) = open(rig, &client, &origin)?;
    rig.link.client.ip(&format!("address delete {}/24 dev {}", Link::CLIENT_V4, Link::DEVICE))?;
    (&near).write_all(b"sent with no address")?;
    client.wait_for_count("/shaper/send_errors", 1)?;
    rig.link.client.ip(&format!("address add 192.0.2.77/24 dev {}", Link::DEVICE))?;
    expect(&far, b"sent with no address")?;

    // Windows' clock runs on through a suspend, as any clock does while a process is stopped. A flow may be reset by that.
    let transfer = rig.transfer(&client, &origin, 200_000)?;
    signal(client.process.id(), Signal::SIGSTOP)?;
    thread::sleep(SUSPEND);
    signal(client.process.id(), Signal::SIGCONT)?;
    let (up, down) = transfer.outcomes();
    let is_honest = |outcome: &Outcome| matches!(outcome, Outcome::Intact | Outcome::Error(_));
    ensure!(is_honest(&up) && is_honest(&down), "across the suspend: up {up:?}, down {down:?}");
    println!("   across the suspend: up {up:?}, down {down:?}");
    client.wait_for_tunnel(1)?;
    rig.transfer(&client, &origin, 200_000)?.finish()?;
    client.wait_for_count("/ledger/missed_deadline/count", 1).map(drop)
}

pub(super) fn resets(laptop: &Laptop) -> Result<()> {
    let (rig, origin) = (laptop.rig, laptop.rig.origin()?);
    let _server = serve(rig, &origin)?;
    let mut client = laptop.connect("default")?;

    let (near, far) = open(rig, &client, &origin)?;
    near.shutdown(Shutdown::Write)?;
    expect_end(&far, Ok(0), "after the application's half-close, the server")?;
    (&far).write_all(b"whole")?;
    drop(far);
    expect(&near, b"whole")?;
    expect_end(&near, Ok(0), "after a whole response, the application")?;

    let (near, far) = open(rig, &client, &origin)?;
    abort(far)?;
    expect_end(&near, Err(ErrorKind::ConnectionReset), "after the server's reset, the application")?;

    let (near, far) = open(rig, &client, &origin)?;
    abort(near)?;
    expect_end(&far, Err(ErrorKind::ConnectionReset), "after the application's reset, the server")?;

    let (near, _far) = open(rig, &client, &origin)?;
    // Wine never closes a socket whose process dies in the middle of a call on it. The client's one thread has left that
    // call once it has served another connection.
    let _later = open(rig, &client, &origin)?;
    client.process.kill()?;
    expect_end(&near, Err(ErrorKind::ConnectionReset), "after the client was killed, the application")
}

/// Both ends of a connection through the tunnel, which has carried a few bytes each way.
fn open(rig: &Rig, client: &Endpoint, origin: &TcpListener) -> Result<(TcpStream, TcpStream)> {
    origin.set_nonblocking(true)?;
    let near = tcp::prepare(rig.open(client)?)?;
    let far = tcp::prepare(wait_for("the connection to cross the tunnel", || Ok(origin.accept().ok()))?.0)?;
    for (mut from, to) in [(&near, &far), (&far, &near)] {
        from.write_all(b"part")?;
        expect(to, b"part")?;
    }
    Ok((near, far))
}

fn abort(stream: TcpStream) -> Result<()> {
    Ok(SockRef::from(&stream).set_linger(Some(Duration::ZERO))?)
}

fn expect(mut stream: &TcpStream, bytes: &[u8]) -> Result<()> {
    let mut read = vec![0; bytes.len()];
    stream.read_exact(&mut read)?;
    ensure!(read == bytes, "{read:?} arrived in place of {bytes:?}");
    Ok(())
}

fn expect_end(mut stream: &TcpStream, expected: Result<usize, ErrorKind>, who: &str) -> Result<()> {
    let end = stream.read(&mut [0]).map_err(|error| error.kind());
    ensure!(end == expected, "{who} read {end:?}");
    Ok(())
}
