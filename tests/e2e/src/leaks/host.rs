//! A provider's hosted shaper with default settings, and guests that use its regions directly.

use std::fs;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Error, Result, ensure};
use pacer_abi::{Event, GuestEnd, Incoming, Key, Name};
use pacer_hosted::{Attachment, Mapping};
use pacer_rig::admin::Admin;
use pacer_rig::pacer::Pacer;
use pacer_rig::process::{Process, wait_until};
use pacer_rig::scratch::Scratch;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

pub(super) struct Host<'a> {
    pub(super) admin: Admin<'a>,
    _supervisor: Process,
}

impl<'a> Host<'a> {
    /// Runs the command that `wrap` makes of the supervisor's, with these `[tenant.NAME]` tables.
    pub(super) fn start(
        pacer: &'a Pacer,
        scratch: &Scratch,
        tenants: &str,
        wrap: impl FnOnce(Command) -> Command,
    ) -> Result<Self> {
        let dir = scratch.path("provider");
        fs::create_dir(&dir)?;
        let admin = Admin { pacer, file: dir.join("shaper.toml") };
        fs::write(&admin.file, format!("run_dir = \"run\"\n{tenants}"))?;
        let mut supervisor = Process::spawn(scratch, "shaper", &mut wrap(admin.command("shaper run")))?;
        supervisor.wait_for_line("ready")?;
        Ok(Self { admin, _supervisor: supervisor })
    }

    pub(super) fn socket(&self, tenant: &str) -> PathBuf {
        self.admin.file.with_file_name(format!("run/{tenant}.sock"))
    }

    pub(super) fn attach(&self, tenant: &str) -> Result<RawGuest> {
        let tenancy = UnixStream::connect(self.socket(tenant))?;
        let attachment = Attachment::receive(&tenancy)?;
        let mut end = GuestEnd::new(Mapping::new(&attachment.region)?);
        end.greet().map_err(Error::msg)?;
        wait_until("the shaper's answer", || {
            Ok(matches!(end.attachment(), Ok(pacer_abi::Attachment::Attached(_))))
        })?;
        Ok(RawGuest { end, attachment, _tenancy: tenancy })
    }
}

pub(super) struct RawGuest {
    pub(super) end: GuestEnd<Mapping>,
    pub(super) attachment: Attachment,
    _tenancy: UnixStream,
}

impl RawGuest {
    pub(super) fn send(&mut self, command: &pacer_abi::Command) -> Result<()> {
        ensure!(self.end.send(command), "the ring of commands is full");
        Ok(())
    }

    /// Has the shaper answer in its next epoch, by asking for a tunnel that this tenant may not have.
    pub(super) fn provoke(&mut self) -> Result<()> {
        let (server, key) = (self.attachment.address, Key::default());
        self.send(&pacer_abi::Command::Dial { dial: 0, server, key, class: Name::DEFAULT })
    }

    /// Empties the ring of events, without reading any payload. Returns how many payloads came in cells.
    pub(super) fn drain(&mut self, mut on_event: impl FnMut(Event)) -> Result<u64> {
        let mut payloads = 0;
        while let Some(incoming) = self.end.receive(&mut [0; 2048]).map_err(Error::msg)? {
            match incoming {
                Incoming::Event(event) => on_event(event),
                Incoming::Payload { lane, .. } => payloads += u64::from(lane.is_some()),
            }
        }
        self.end.release();
        Ok(payloads)
    }
}

/// Pins the calling thread to the first of its processors, or to the last, which is a default shaper's.
pub(crate) fn pin_thread(is_shapers: bool) -> Result<()> {
    let allowed = sched_getaffinity(None)?;
    let cores: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect();
    ensure!(cores.len() > 1, "this needs two cores");
    let mut own = CpuSet::new();
    own.set(cores[if is_shapers { cores.len() - 1 } else { 0 }]);
    Ok(sched_setaffinity(None, &own)?)
}

/// Starts a program on the processors that a server's shaper does not take.
pub(crate) fn off_the_shapers_core<T>(start: impl FnOnce() -> Result<T>) -> Result<T> {
    let all = sched_getaffinity(None)?;
    pin_thread(false)?;
    let started = start();
    sched_setaffinity(None, &all)?;
    started
}

/// Runs `work` on a new thread, pinned as [`pin_thread`] does.
pub(super) fn on_core<T: Send>(is_shapers: bool, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    std::thread::scope(|scope| scope.spawn(|| pin_thread(is_shapers).and_then(|()| work())).join())
        .unwrap_or_else(|cause| std::panic::resume_unwind(cause))
}
