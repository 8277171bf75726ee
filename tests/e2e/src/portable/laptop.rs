//! A rig's client, with the portable shaper.

use std::process::Command;

use anyhow::Result;
use pacer_build::cross;
use pacer_rig::pacer::{Endpoint, Pacer};
use pacer_rig::rig::Rig;
use pacer_rig::wine::Wine;

#[derive(Clone, Copy)]
pub(super) enum System {
    Linux,
    Wine,
}

pub(super) struct Laptop<'a> {
    pub(super) rig: &'a Rig<'a>,
    pub(super) pacer: Pacer,
    /// The client's `[shaper]` table.
    shaper: &'static str,
    _wine: Option<Wine<'a>>,
}

impl<'a> Laptop<'a> {
    pub(super) fn new(rig: &'a Rig<'a>, system: System) -> Result<Self> {
        match system {
            System::Linux => Ok(Self::linux(rig, "portable = true")),
            System::Wine => {
                let (program, wine) = (cross::windows_command()?, Wine::boot(rig.scratch, &rig.link.client)?);
                Ok(Self { rig, pacer: Pacer::at(wine.wrap(&program)?), shaper: "", _wine: Some(wine) })
            }
        }
    }

    pub(super) fn linux(rig: &'a Rig<'a>, shaper: &'static str) -> Self {
        Self { rig, pacer: Pacer::at(rig.pacer.path().into()), shaper, _wine: None }
    }

    /// `pacer` on the client's host, with arguments that spaces separate.
    pub(super) fn command(&self, arguments: &str) -> Command {
        self.rig.link.client.enter(self.pacer.command().args(arguments.split(' ')))
    }

    /// Starts `pacer connect`, whether or not a server will answer.
    pub(super) fn start(&self, class: &str) -> Result<Endpoint> {
        let Rig { scratch, address, key, link, .. } = self.rig;
        let mut command = link.client.enter(&self.pacer.connect(*address, key));
        command.args(["--class", class, "--config"]);
        command.arg(scratch.write("client.toml", format!("[shaper]\n{}\n", self.shaper))?);
        self.pacer.start(scratch, "connect", &mut command)
    }

    /// Starts `pacer connect`, and waits for its tunnel.
    pub(super) fn connect(&self, class: &str) -> Result<Endpoint> {
        let mut client = self.start(class)?;
        client.process.wait_for_line("is up, in class").and(Ok(client))
    }
}
