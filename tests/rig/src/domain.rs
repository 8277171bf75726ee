//! A hosted shaper with one tenant, and guests of Debian's kernel for it: in a mitigation domain, or ordinary.

use std::fs::{self, Permissions};
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use pacer_build::linux::stock::StockKernel;
use pacer_build::tools::{QEMU, STRIP};

use crate::admin::Admin;
use crate::http::Page;
use crate::initramfs::Initramfs;
use crate::pacer::Pacer;
use crate::process::{CommandExt, Process};
use crate::provider::free_udp_port;
use crate::scratch::Scratch;
use crate::system::add_site;

const KERNEL_ARGS: &str = "quiet cryptomgr.notests";
const INIT: &str = "#!/bin/busybox sh\n/bin/busybox --install -s /bin; export PATH=/usr/bin:/bin; mkdir -p /dev /proc /sys /tmp\n\
                    mount -t devtmpfs dev /dev; mount -t proc proc /proc; mount -t sysfs sys /sys; ip link set lo up\n";

/// A root file system whose `init` runs `script` and powers off. It has these programs and files, and nginx if there are pages.
pub fn initrd(
    scratch: &Scratch,
    script: &str,
    programs: &[&Path],
    files: &[&Path],
    pages: &[Page],
) -> Result<PathBuf> {
    let mut root = Initramfs::new()?;
    root.write("/init", 0o755, format!("{INIT}{script}\npoweroff -f\n"));
    for program in programs {
        let stripped = scratch.path("program");
        STRIP.command().arg(program).arg("-o").arg(&stripped).read()?;
        root.program(Path::new("/usr/bin").join(program.file_name().unwrap_or_default()), &stripped)?;
    }
    for file in files {
        root.copy(Path::new("/srv").join(file.file_name().unwrap_or_default()), file)?;
    }
    if !pages.is_empty() {
        add_site(&mut root, pages)?;
    }
    let archive = scratch.path("root.cpio");
    root.save(&archive).and(Ok(archive))
}

/// A program for `--qemu`, which runs `qemu` with these flags last.
pub fn wrapper(scratch: &Scratch, qemu: &Command, flags: &str) -> Result<String> {
    let path = scratch.write("qemu", format!("#!/bin/sh\nexec env {qemu:?} \"$@\" {flags}\n"))?;
    fs::set_permissions(&path, Permissions::from_mode(0o755))?;
    Ok(path.display().to_string())
}

/// The shaper.
pub struct Host<'a> {
    /// Its supervisor.
    pub supervisor: Process,
    /// Where clients reach its tenant.
    pub address: SocketAddr,
    /// That tenant's socket.
    pub socket: PathBuf,
    /// For commands to the supervisor.
    pub admin: Admin<'a>,
    scratch: &'a Scratch,
}

/// A running guest.
pub struct Guest {
    /// `pacer shaper domain`, or QEMU.
    pub process: Process,
    console: PathBuf,
}

impl<'a> Host<'a> {
    /// Returns once it serves. The region has 8 MiB.
    pub fn start(pacer: &'a Pacer, scratch: &'a Scratch, interval: Option<Duration>) -> Result<Self> {
        let (directory, address) = (scratch.path("host"), free_udp_port()?);
        fs::create_dir(&directory)?;
        let admin = Admin { pacer, file: directory.join("shaper.toml") };
        let interval =
            interval.map(|interval| format!("interval = '{}ms'", interval.as_millis())).unwrap_or_default();
        let tenant = format!("address = '127.0.0.1'\nport = {}\nmemory = '12M'\n{interval}", address.port());
        fs::write(
            &admin.file,
            format!("[shaper]\nspin = false\nguest_delay = '100ms'\n[tenant.site]\n{tenant}\n"),
        )?;
        let mut supervisor = Process::spawn(scratch, "shaper", &mut admin.command("shaper run"))?;
        supervisor.wait_for_line("ready")?;
        Ok(Self { supervisor, address, socket: directory.join("run/site.sock"), admin, scratch })
    }

    /// Starts a guest in a domain, with these further flags.
    pub fn domain(&self, initrd: &Path, flags: &[&str]) -> Result<Guest> {
        let (mut command, console) = (self.admin.pacer.command(), self.scratch.path("console.log"));
        command
            .args(["shaper", "domain", "--append", KERNEL_ARGS, "--memory", "256M", "--shaper"])
            .arg(&self.socket);
        command.arg("--kernel").arg(StockKernel::unpack()?.image()).arg("--initrd").arg(initrd);
        self.spawn(command.arg("--console").arg(&console).args(flags), console)
    }

    /// Starts an emulated guest that has real time, and this region itself.
    pub fn ordinary(&self, initrd: &Path, region: &OwnedFd, bytes: usize) -> Result<Guest> {
        let (mut command, console) = (QEMU.command(), self.scratch.path("console.log"));
        command
            .args("-machine q35 -accel tcg -cpu max -m 256 -nodefaults -no-reboot -display none".split(' '));
        command.arg("-kernel").arg(StockKernel::unpack()?.image()).arg("-initrd").arg(initrd);
        command.args(["-append", &format!("console=ttyS0 panic=-1 no_timer_check {KERNEL_ARGS}")]);
        let path = format!("/proc/{}/fd/{}", std::process::id(), region.as_raw_fd());
        command.args([
            "-object",
            &format!("memory-backend-file,id=region,share=on,size={bytes},mem-path={path}"),
        ]);
        command.args(
            "-device pcie-root-port,id=pacer,chassis=9 -device ivshmem-plain,memdev=region,bus=pacer"
                .split(' '),
        );
        self.spawn(command.args(["-serial", &format!("file:{}", console.display())]), console)
    }

    fn spawn(&self, command: &mut Command, console: PathBuf) -> Result<Guest> {
        Ok(Guest { process: Process::spawn(self.scratch, "guest", command)?, console })
    }
}

impl Guest {
    /// Waits for it to end, which must be a failure with these words.
    pub fn fails_with(&mut self, words: &str) -> Result<()> {
        let (status, log) = (self.process.wait()?, self.process.log()?);
        ensure!(!status.success() && log.contains(words), "it ended ({status}) without saying {words:?}");
        Ok(())
    }

    /// Waits for a whole line on its console that contains `marker`, and returns what follows the marker.
    pub fn wait_for_line(&mut self, marker: &str) -> Result<String> {
        self.process.wait_for(&format!("the guest to print {marker:?}"), |_| {
            let text = String::from_utf8_lossy(&fs::read(&self.console).unwrap_or_default()).into_owned();
            let mut lines = text.split_inclusive('\n').filter(|line| line.ends_with('\n'));
            Ok(lines.find_map(|line| line.split_once(marker)).map(|(_, rest)| rest.trim().to_owned()))
        })
    }
}
