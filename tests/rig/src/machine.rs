//! An emulated Linux machine that runs shell commands for a test.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use pacer_build::linux::kernel::Kernel;
use pacer_build::linux::qemu::Qemu;

use crate::initramfs::Initramfs;
use crate::process::{Process, TIMEOUT};
use crate::scratch::Scratch;

/// A machine's hardware and software.
pub struct MachineSpec {
    /// How many processors it has.
    pub cpus: u32,
    /// Its memory, in mebibytes.
    pub memory_mib: u32,
    /// More of the kernel's command line.
    pub kernel_args: &'static str,
    /// More of QEMU's command line. Without any, the machine has no NIC.
    pub qemu_args: Vec<String>,
    /// Its root file system.
    pub root: Initramfs,
}

/// Splits options such as `-device e1000` into arguments, for [`MachineSpec::qemu_args`].
pub fn qemu_args(options: &[&str]) -> Vec<String> {
    options.iter().flat_map(|option| option.splitn(2, ' ')).map(str::to_owned).collect()
}

/// A running machine. Dropping it ends QEMU, with no shutdown of the guest.
pub struct Machine {
    /// QEMU, whose log is the machine's console.
    pub process: Process,
    shell: BufReader<UnixStream>,
}

impl Machine {
    /// Returns once the machine takes commands.
    pub fn boot(scratch: &Scratch, qemu: &Qemu, kernel: &Kernel, spec: &MachineSpec) -> Result<Self> {
        Self::boot_image(scratch, qemu, &kernel.image(), spec)
    }

    /// Like [`Self::boot`], with any kernel.
    pub fn boot_image(scratch: &Scratch, qemu: &Qemu, kernel: &Path, spec: &MachineSpec) -> Result<Self> {
        let archive = scratch.path("root.cpio");
        spec.root.save(&archive)?;
        let mut command = qemu.command();
        command.args("-machine q35 -accel tcg -cpu max -nodefaults -no-reboot -display none".split(' '));
        command.args(["-smp", &spec.cpus.to_string(), "-m", &spec.memory_mib.to_string()]);
        command.arg("-kernel").arg(kernel).arg("-initrd").arg(&archive);
        // On a busy host the timer check fails at random, and panics the kernel.
        let line = format!("console=ttyS0 loglevel=5 panic=-1 no_timer_check {}", spec.kernel_args);
        command.args(["-serial", "stdio", "-append", &line]).args(&spec.qemu_args);
        let machine = Self::start(scratch, command, 2 * TIMEOUT)?;
        std::fs::remove_file(archive)?;
        Ok(machine)
    }

    /// Runs QEMU on a system that starts `init.sh`. The boot and each command may take `patience`.
    pub(crate) fn start(scratch: &Scratch, mut command: Command, patience: Duration) -> Result<Self> {
        let socket = scratch.path("shell.sock");
        let listener = UnixListener::bind(&socket)?;
        listener.set_nonblocking(true)?;
        command.arg("-chardev").arg(format!("socket,id=shell,path={}", socket.display()));
        command.args(["-device", "virtio-serial-pci", "-device", "virtconsole,chardev=shell"]);

        let mut process = Process::spawn(scratch, "linux", &mut command)?;
        let (shell, _) = process.wait_for("QEMU to start", |_| Ok(listener.accept().ok()))?;
        shell.set_read_timeout(Some(patience))?;
        let mut machine = Self { process, shell: BufReader::new(shell) };
        machine.answer().context("Linux did not boot")?;
        Ok(machine)
    }

    /// Runs one line of shell and returns what it printed. Any command in it that fails is an error.
    pub fn run(&mut self, line: &str) -> Result<String> {
        ensure!(!line.contains('\n'), "{line:?} is more than one line");
        writeln!(self.shell.get_ref(), "{line}")?;
        self.answer().with_context(|| format!("`{line}` failed in the Linux machine"))
    }

    /// Starts a command that prints to the console, and returns its process id in the machine.
    pub fn spawn(&mut self, command: &str) -> Result<u32> {
        Ok(self.run(&format!("{command} >/dev/console 2>&1 & echo $!"))?.parse()?)
    }

    fn answer(&mut self) -> Result<String> {
        let mut output = String::new();
        for line in self.shell.by_ref().split(b'\n') {
            let line = String::from_utf8_lossy(&line.context("no answer")?).into_owned();
            match line.strip_prefix("@status ") {
                Some("0") => return Ok(output.trim().into()),
                Some(status) => bail!("status {status}: {}", output.trim()),
                None => output += &(line + "\n"),
            }
        }
        bail!("the machine stopped")
    }
}
