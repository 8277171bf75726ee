//! Booting an installed Debian under emulation.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use pacer_build::linux::debian_host::DebianHost;
use pacer_build::linux::qemu::Qemu;
use pacer_build::tools::TAR;

use crate::machine::Machine;
use crate::process::CommandExt;
use crate::scratch::Scratch;

/// Enough for systemd or apt on an emulated processor that has to share a real one.
const PATIENCE: Duration = Duration::from_secs(600);

/// Returns once systemd has started everything. `files` is a directory, whose contents become those of `/root`. The
/// installation is left as it was.
pub fn boot(scratch: &Scratch, files: &Path, kernel_args: &str, qemu_args: &[String]) -> Result<Machine> {
    let (debian, archive) = (DebianHost::install()?, scratch.path("files.tar"));
    fs::write(files.join("shell.sh"), include_str!("init.sh"))?;
    TAR.command()
        .args(["--create", "--dereference", "--file"])
        .arg(&archive)
        .arg(".")
        .current_dir(files)
        .run()?;

    let mut command = Qemu::unpack()?.command();
    command.args(
        "-machine q35 -accel tcg -cpu max -nodefaults -no-reboot -display none -serial stdio".split(' '),
    );
    command.arg("-kernel").arg(debian.kernel()).arg("-initrd").arg(debian.initrd());
    // On a busy host the timer check fails at random, and so does the cycle counter's watchdog.
    command.arg("-append").arg(format!(
        "root=/dev/vda rw console=ttyS0 quiet panic=-1 no_timer_check tsc=reliable systemd.wants=test-shell.service \
         systemd.mask=serial-getty@hvc0.service {kernel_args}"
    ));
    command.args(qemu_args);
    for disk in [debian.disk(), archive] {
        command.arg("-drive").arg(format!("if=virtio,format=raw,snapshot=on,file={}", disk.display()));
    }
    Machine::start(scratch, command, PATIENCE)
}
