//! The guest's QEMU, which has no device that follows real time.

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use pacer_abi::Nanos;
use rustix::fs::{MemfdFlags, memfd_create};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::process::{Child, Command};
use tracing::warn;

const PLUGIN: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/plugin.so"));
/// An instruction lasts two to the power of the *shift* nanoseconds. QEMU allows up to this.
const MAX_SHIFT: u32 = 10;
const DEFAULT_SHIFT: u32 = 4;
/// The plugin's exit status if the guest resets its machine.
const RESET: i32 = 3;
/// The console's file is emptied when it has more bytes than this.
const CONSOLE_LIMIT: u64 = 16 << 20;

/// What a domain runs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Guest {
    /// Its kernel.
    pub kernel: PathBuf,
    /// Its root file system, since it has no disk.
    pub initrd: PathBuf,
    /// More of its kernel's command line.
    pub append: String,
    /// Its memory, in mebibytes.
    pub memory: u64,
    /// The instructions that it gets for each interval, if not one for every 16 ns.
    pub instructions: Option<u64>,
    /// A file for its serial console, which it otherwise lacks.
    pub console: Option<PathBuf>,
    /// QEMU.
    pub qemu: PathBuf,
}

impl Guest {
    /// A guest with the defaults.
    pub fn new(kernel: PathBuf, initrd: PathBuf) -> Self {
        let (append, instructions, console) = Default::default();
        Self { kernel, initrd, append, memory: 512, instructions, console, qemu: "qemu-system-x86_64".into() }
    }

    /// How to find out why it has ended.
    fn advice(&self) -> String {
        match &self.console {
            Some(file) => format!("{} may say why, or it needs more --memory", file.display()),
            None => "give --console to see why, or more --memory".into(),
        }
    }

    fn shift(&self, interval: Nanos) -> Result<u32> {
        let Some(wanted) = self.instructions else { return Ok(DEFAULT_SHIFT) };
        (0..=MAX_SHIFT).find(|shift| interval >> shift == wanted).with_context(|| {
            let choices: Vec<_> = (0..=MAX_SHIFT).map(|shift| (interval >> shift).to_string()).collect();
            let rule = "an instruction must last a power of two of nanoseconds";
            format!(
                "{rule}, so with this tenant's interval, give --instructions one of {}",
                choices.join(", ")
            )
        })
    }
}

/// A running guest. It ends when this is dropped, or at its next boundary if this process dies.
pub(crate) struct Machine {
    qemu: Child,
    plugin: UnixStream,
    /// The instructions that it gets for each interval.
    pub(crate) budget: u64,
    pub(crate) advice: String,
    executed: u64,
    console: Option<File>,
    /// QEMU opens its plugin by way of this.
    _library: File,
}

impl Machine {
    pub(crate) fn start(guest: &Guest, interval: Nanos, shadow: &OwnedFd) -> Result<Self> {
        let shift = guest.shift(interval)?;
        let mut library = File::from(memfd_create("pacer-plugin", MemfdFlags::CLOEXEC)?);
        library.write_all(PLUGIN)?;
        let path = |fd: &dyn AsRawFd| format!("/proc/{}/fd/{}", std::process::id(), fd.as_raw_fd());
        let (size, plugin) = (rustix::fs::fstat(shadow)?.st_size, path(&library));

        let mut command = Command::new(&guest.qemu);
        command.args(["-nodefaults", "-no-user-config"]);
        let options = [
            ("-name", "pacer-domain"),
            ("-display", "none"),
            ("-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny"),
            // VMware's port would tell the host's time.
            ("-machine", "q35,vmport=off,i8042=off,sata=off,usb=off"),
            ("-accel", "tcg,thread=single"),
            ("-cpu", "max"),
            ("-smp", "1"),
            ("-m", &format!("{}M", guest.memory)),
            // Only while it records does QEMU keep its main loop from skipping idle time before the last instructions are counted.
            ("-icount", &format!("shift={shift},sleep=off,rr=record,rrfile=/dev/null")),
            ("-rtc", "clock=vm"),
            ("-plugin", &format!("{plugin},interval={interval}")),
            (
                "-object",
                &format!("memory-backend-file,id=region,share=on,size={size},mem-path={}", path(shadow)),
            ),
            ("-device", "pcie-root-port,id=pacer,chassis=9,pref64-reserve=2G"),
            ("-device", "ivshmem-plain,memdev=region,bus=pacer"),
            ("-append", &format!("console=ttyS0 panic=-1 {}", guest.append)),
        ];
        command.args(options.into_iter().flat_map(<[_; 2]>::from));
        for (option, file) in [("-kernel", &guest.kernel), ("-initrd", &guest.initrd)] {
            File::open(file).with_context(|| format!("cannot read {}", file.display()))?;
            command.arg(option).arg(file);
        }
        let console = guest.console.as_deref().map(create_console).transpose()?;
        if let Some(console) = &console {
            let device = format!("file,id=console,append=on,path={}", path(console));
            command.args(["-chardev", &device, "-serial", "chardev:console"]);
        }

        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        // Ctrl-C should reach only this process.
        let qemu = (command.stdin(OwnedFd::from(theirs)).process_group(0).kill_on_drop(true).spawn())
            .with_context(|| format!("cannot run {}; install QEMU, or give --qemu", guest.qemu.display()))?;
        Ok(Self {
            qemu,
            plugin: UnixStream::from_std(ours)?,
            budget: interval >> shift,
            advice: guest.advice(),
            executed: 0,
            console,
            _library: library,
        })
    }

    /// Waits until the guest has stopped at its next boundary, and returns the share of its budget that it has used. `None` means that it
    /// has shut down.
    pub(crate) async fn stopped(&mut self) -> Result<Option<f64>> {
        let mut count = [0; 8];
        if self.plugin.read_exact(&mut count).await.is_err() {
            let status = self.qemu.wait().await?;
            ensure!(status.code() != Some(RESET), "the guest has crashed or rebooted; {}", self.advice);
            ensure!(status.success(), "QEMU has failed ({status}), and may have said why above");
            return Ok(None);
        }
        if let Some(console) = &self.console
            && console.metadata()?.len() > CONSOLE_LIMIT
        {
            warn!(
                "the guest has written {} MiB to its console, whose file starts again",
                CONSOLE_LIMIT >> 20
            );
            console.set_len(0)?;
        }
        let before = std::mem::replace(&mut self.executed, u64::from_ne_bytes(count));
        Ok(Some(self.executed.saturating_sub(before) as f64 / self.budget as f64))
    }

    /// Lets it run for another interval. If QEMU has ended, [`stopped`](Self::stopped) says how.
    pub(crate) async fn resume(&mut self) {
        let _ = self.plugin.write_u8(0).await;
    }
}

fn create_console(path: &Path) -> Result<File> {
    // The guest could time a reader that takes the text at its own pace.
    ensure!(!path.exists() || path.is_file(), "{} is no regular file; give --console one", path.display());
    File::create(path).with_context(|| format!("cannot write {}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_of_instructions_that_qemu_cannot_give_is_refused_with_those_that_it_can() {
        let shift =
            |instructions| Guest { instructions, ..Guest::new("".into(), "".into()) }.shift(10_000_000);
        assert_eq!([None, Some(10_000_000), Some(156_250)].map(|count| shift(count).unwrap()), [4, 0, 6]);
        assert!(shift(Some(1_000_000)).unwrap_err().to_string().contains("1250000, 625000"));
    }
}
