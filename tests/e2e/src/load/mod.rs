//! Real processes under load: that Pacer queues and does not collapse, and that no client can harm another.
//!
//! `cargo xtask bench load` runs it all with the README's class. `cargo xtask test load` runs a short version, in a class
//! that leaves an unoptimised build more time, and judges no speed.

mod crowd;
mod neighbours;
mod sweep;
pub(crate) mod traffic;

use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use pacer_rig::pacer::{Endpoint, Pacer};
use pacer_rig::runner::{Group, Suite};
use pacer_rig::scratch::Scratch;
use pacer_rig::tcp::ANY_PORT;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use self::traffic::Backend;
use crate::parts::{self, Length, Part};
use crate::services::web;

/// `cargo xtask test load`.
pub const SUITE: Suite = Suite {
    name: "load",
    about: "Many connections, and clients that take all they can",
    require: || Ok(()),
    groups,
};

const PARTS: [Part; 4] = [
    ("sweep: many connections queue, and none fails", sweep::run),
    ("neighbours: a client that takes all it can costs another no request", neighbours::run),
    ("closes: idle connections soon learn that their back end has gone", neighbours::closes),
    ("idle: idle leased tunnels hold no lane", crowd::run),
];

fn groups() -> Vec<Group> {
    vec![Group::serial(PARTS.map(parts::test))]
}

/// Runs in full the parts whose names start with `only`.
pub fn bench(pacer: &Pacer, only: &str) -> Result<()> {
    let web: Part = ("web: the paper's experiment keeps much of its throughput", |pacer, _| web::peak(pacer));
    parts::bench(&[&PARTS[..], &[web]].concat(), pacer, only)
}

/// The README's class, or one for the short version.
fn default_class(length: Length) -> &'static str {
    match length {
        Length::Full => "[class.default]\ndelay = '20ms'\nspacing = '200us'\ncells = 400\n",
        Length::Short => {
            "[queue]\nper_cell = '40us'\n\
             [class.default]\ndelay = '300ms'\nspacing = '200us'\ncells = 400\nrequest_delay = '20ms'\n"
        }
    }
}

/// A server on loopback with its back end, and its clients' keys.
struct Server<'a> {
    pacer: &'a Pacer,
    scratch: &'a Scratch,
    keys: Vec<PathBuf>,
    serve: Endpoint,
    backend: Option<Backend>,
}

impl<'a> Server<'a> {
    fn start(pacer: &'a Pacer, scratch: &'a Scratch, classes: &str, clients: usize) -> Result<Self> {
        let files = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })?;
        let (backend, directory) = (Backend::start()?, scratch.path("keys"));
        fs::create_dir(&directory)?;
        let keys: Vec<_> = (0..clients).map(|number| directory.join(format!("{number}.key"))).collect();
        keys.iter().try_for_each(|path| {
            anyhow::Ok(pacer_config::key::save(path, &pacer_config::key::generate()?)?)
        })?;
        let classes = scratch.write("classes.toml", classes)?;
        let serve = pacer.start(
            scratch,
            "serve",
            &mut pacer.serve(ANY_PORT, backend.address, &directory, &classes),
        )?;
        Ok(Self { pacer, scratch, keys, serve, backend: Some(backend) })
    }

    fn connect(&self, client: usize, class: &str) -> Result<Endpoint> {
        let mut command = self.pacer.connect(self.serve.address, &self.keys[client]);
        self.pacer.dial(self.scratch, command.args(["--class", class]))
    }

    /// A client that gets no priority, since a real one would not take the server's processors.
    fn connect_greedy(&self, client: usize, class: &str) -> Result<Endpoint> {
        let config = self.scratch.write("greedy.toml", "[shaper]\nrealtime = false\nepoch = '2ms'\n")?;
        let mut command = self.pacer.connect(self.serve.address, &self.keys[client]);
        self.pacer.dial(self.scratch, command.args(["--class", class, "--config"]).arg(config))
    }
}

/// The resident memory of a process, in MB.
pub(crate) fn resident_mb(pid: u32) -> Result<f64> {
    let kibibytes = procfs::process::Process::new(pid.try_into()?)?.status()?.vmrss.unwrap_or(0);
    Ok(kibibytes as f64 * 1.024e-3)
}
