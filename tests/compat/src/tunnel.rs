//! The wire protocol: a client of one version with a server of another.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use pacer_rig::http::Page;
use pacer_rig::pacer::{Endpoint, Pacer};
use pacer_rig::process::{wait_for, wait_until};
use pacer_rig::scratch::Scratch;
use pacer_rig::tcp::{self, ANY_PORT};
use pacer_rig::transfer::Transfer;

use crate::Versions;

/// The timing of every exchange class here.
pub(crate) const DELAYS: &str =
    "delay = '1500ms'\nspacing = '1ms'\nrequest_delay = '250ms'\ngreeting_delay = '1min'\n";

/// For either end. It takes little processor time, and renews its keys many times in a transfer.
pub(crate) const SHAPER: &str = "[shaper]\nepoch = '2ms'\nheartbeat = '5s'\nack_delay = '10ms'\nguest_delay = '100ms'\n\
    renew_packets = 128\nspin = false\nrealtime = false\ntunnels = 8\nlanes = 16\ndepth = 512\ncells = 1024\n";

/// A request of several cells, and a response that fills most of the class `default`.
pub(crate) const ROUND_TRIP: [Page; 2] = [Page::new("/request", 3_000, 0), Page::new("/response", 40_000, 0)];
/// A response that is too large for the class `default`.
const OVERRUN: [Page; 2] = [ROUND_TRIP[0], Page::new("/large", 150_000, 0)];
const TRANSFER_BYTES: u64 = 500_000;

pub(crate) fn classes() -> String {
    format!(
        "[class.default]\n{DELAYS}cells = 40\n\
         [class.extended]\n{DELAYS}cells = 40\noverrun = 'extend'\nleak_budget = 100\nrelease = 'immediate'\n\
         [class.steady]\nsteady = true\nspacing = '2ms'\nup_spacing = '3ms'\n\
         [class.leased]\nsteady = true\nspacing = '2ms'\nlease = '500ms'\nlinger = '100ms'\n{SHAPER}"
    )
}

/// Classes with options, which no release knows. The slow spacings would not finish a transfer in time.
pub(crate) fn classes_with_options() -> String {
    let quick = "[{ cells = 10000, spacing = '2ms' }]";
    format!(
        "[class.default]\n{DELAYS}cells = 130\ncell_size = 400\nphases = [{{ cells = 9, spacing = '2ms' }}]\n\
         request_cells = 10\nrequest_phases = [{{ cells = 2, spacing = '3ms' }}]\n\
         [class.steady]\nsteady = true\nspacing = '5s'\nlease = '30s'\ncell_size = 1000\npoll = '1s'\n\
         phases = {quick}\nup_phases = {quick}\n{SHAPER}"
    )
}

/// A key, and a back end for the test to play.
pub(crate) struct Site<'a> {
    scratch: &'a Scratch,
    pub(crate) key: PathBuf,
    pub(crate) backend: TcpListener,
}

impl<'a> Site<'a> {
    pub(crate) fn new(scratch: &'a Scratch, key_maker: &Pacer) -> Result<Self> {
        let backend = TcpListener::bind(ANY_PORT)?;
        backend.set_nonblocking(true)?;
        Ok(Self { scratch, key: key_maker.keygen(scratch)?, backend })
    }

    /// Starts a server with [`classes`] and more `flags`.
    pub(crate) fn serve(&self, pacer: &Pacer, flags: &[&str]) -> Result<Endpoint> {
        self.serve_classes(pacer, &classes(), flags)
    }

    fn serve_classes(&self, pacer: &Pacer, classes: &str, flags: &[&str]) -> Result<Endpoint> {
        let classes = self.scratch.write("classes.toml", classes)?;
        let mut serve = pacer.serve(ANY_PORT, self.backend.local_addr()?, &self.key, &classes);
        pacer.start(self.scratch, "serve", serve.args(flags))
    }

    /// Starts a client with more `flags`, and waits for its tunnel.
    pub(crate) fn connect(&self, pacer: &Pacer, server: &Endpoint, flags: &[&str]) -> Result<Endpoint> {
        pacer.dial(self.scratch, client(self.scratch, pacer, server, &self.key)?.args(flags))
    }

    /// Sends a request and its response twice on one connection, and then closes each direction.
    pub(crate) fn converse(&self, client: &Endpoint, [request, response]: [Page; 2]) -> Result<()> {
        let (mut near, mut far) = self.request(client, request)?;
        far.write_all(&response.body())?;
        receive(&near, response)?;
        near.write_all(&request.body())?;
        receive(&far, request)?;
        far.write_all(&response.body())?;
        far.shutdown(Shutdown::Write)?;
        receive(&near, response)?;
        ensure!(
            near.read(&mut [0]).context("the response had no clean end")? == 0,
            "the response has surplus bytes"
        );
        near.shutdown(Shutdown::Write)?;
        ensure!(
            far.read(&mut [0]).context("the request had no clean end")? == 0,
            "the request has surplus bytes"
        );
        Ok(())
    }

    /// Sends many windows of bytes each way at once.
    pub(crate) fn transfer(&self, client: &Endpoint) -> Result<()> {
        Transfer::start(TcpStream::connect(client.address)?, &self.backend, TRANSFER_BYTES)?.finish()
    }

    /// Opens a connection and delivers a request. Returns the application's end and the back end's.
    fn request(&self, client: &Endpoint, request: Page) -> Result<(TcpStream, TcpStream)> {
        let (body, mut near) = (request.body(), tcp::prepare(TcpStream::connect(client.address)?)?);
        near.write_all(&body)?;
        let (far, _) = wait_for("the connection to cross the tunnel", || Ok(self.backend.accept().ok()))?;
        let far = tcp::prepare(far)?;
        receive(&far, request).and(Ok((near, far)))
    }
}

/// `pacer connect` with the settings of [`SHAPER`].
pub(crate) fn client(scratch: &Scratch, pacer: &Pacer, server: &Endpoint, key: &Path) -> Result<Command> {
    let mut connect = pacer.connect(server.address, key);
    connect.arg("--config").arg(scratch.write("client.toml", SHAPER)?);
    Ok(connect)
}

fn receive(mut stream: &TcpStream, page: Page) -> Result<()> {
    let mut bytes = vec![0; page.size];
    stream.read_exact(&mut bytes).with_context(|| format!("{} did not arrive", page.path))?;
    page.check(&bytes)
}

pub(crate) fn exchange(scratch: &Scratch, client: &Pacer, server: &Pacer) -> Result<()> {
    let site = Site::new(scratch, server)?;
    let server = site.serve(server, &[])?;
    site.converse(&site.connect(client, &server, &[])?, ROUND_TRIP)
}

pub(crate) fn overruns(scratch: &Scratch, client: &Pacer, server: &Pacer) -> Result<()> {
    let site = Site::new(scratch, server)?;
    let server = site.serve(server, &[])?;
    site.converse(&site.connect(client, &server, &["--class", "extended"])?, OVERRUN)?;

    let ([request, response], client) = (OVERRUN, site.connect(client, &server, &[])?);
    let (mut near, mut far) = site.request(&client, request)?;
    // The reset may reach the back end before it has written everything.
    let _ = far.write_all(&response.body());
    let ending = near.read_to_end(&mut Vec::new()).map_err(|error| error.kind());
    ensure!(ending == Err(ErrorKind::ConnectionReset), "an overrun ended with {ending:?}, and not a reset");
    Ok(())
}

pub(crate) fn steady(scratch: &Scratch, client: &Pacer, server: &Pacer) -> Result<()> {
    let site = Site::new(scratch, server)?;
    let server = site.serve(server, &[])?;
    let client = site.connect(client, &server, &["--class", "steady"])?;
    for end in [&client, &server] {
        wait_until("a key renewal", || Ok(end.count("/traffic/key_renewals")? > 0))?;
    }
    site.transfer(&client)
}

/// The release's client gets each class at one rate, and in cells of the usual size.
pub(crate) fn options(&Versions { released, today, scratch }: &Versions<'_>) -> Result<()> {
    let site = Site::new(scratch, today)?;
    let server = site.serve_classes(today, &classes_with_options(), &[])?;
    site.converse(&site.connect(released, &server, &[])?, ROUND_TRIP)?;
    site.transfer(&site.connect(released, &server, &["--class", "steady"])?)
}

/// The release's server misreads the field that has today's client's largest cell, so the client has to refuse.
pub(crate) fn large_cells(&Versions { released, today, scratch }: &Versions<'_>) -> Result<()> {
    let site = Site::new(scratch, today)?;
    let server = site.serve_classes(released, &format!("{}cell_size = 4000\n", classes()), &[])?;
    site.transfer(&site.connect(today, &server, &["--class", "steady"])?)?;
    let mut small = today.connect(server.address, &site.key);
    small.arg("--config").arg(scratch.write("small.toml", format!("{SHAPER}cell_size = 1232\n"))?);
    today.start(scratch, "connect", &mut small)?.process.wait_for_line("raise `cell_size`").map(drop)
}

/// A SOCKS client derives another key, and names its destination inside the flow.
pub(crate) fn socks(scratch: &Scratch, client: &Pacer, server: &Pacer) -> Result<()> {
    let (site, destination) = (Site::new(scratch, server)?, TcpListener::bind(ANY_PORT)?);
    let server =
        site.serve(server, &["--allow", &format!("site.internal:80={}", destination.local_addr()?)])?;
    let client = site.connect(client, &server, &["--class", "leased", "--socks"])?;

    // RFC 1928: a greeting with no authentication, and then CONNECT to a name and a port.
    let mut stream = tcp::prepare(TcpStream::connect(client.address)?)?;
    for (message, reply_length) in
        [(&b"\x05\x01\x00"[..], 2), (b"\x05\x01\x00\x03\x0dsite.internal\x00\x50", 10)]
    {
        let mut reply = vec![0; reply_length];
        stream.write_all(message)?;
        stream.read_exact(&mut reply)?;
        ensure!(reply.starts_with(&[5, 0]), "the SOCKS proxy answered {reply:?}");
    }
    Transfer::start(stream, &destination, TRANSFER_BYTES)?.finish()
}
