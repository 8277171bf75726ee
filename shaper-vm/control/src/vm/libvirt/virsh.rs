//! Starting the domain. A `virsh` stands in for QEMU as the supervisor's child: it ends when the domain
//! does, and libvirt destroys the domain when it ends.

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::geteuid;
use tokio::net::{UnixListener, UnixStream};
use tokio::process::Command;
use tokio::time::sleep;

use super::{CONSOLE, CONTROL, CacheTune, Domain, LOADER, SHAPER, ivshmem, region_socket};
use crate::Failure;
use crate::config::{Accel, Libvirt, Vm};
use crate::run_dir::Entry;
use crate::vm::monitor::Monitor;
use crate::vm::pool::proc_path;
use crate::vm::process::Qemu;
use crate::vm::qemu;

/// The first time, libvirt probes QEMU before it starts anything.
const TIMEOUT: Duration = Duration::from_secs(120);

/// Starts the domain, and returns the child, the control channel and the monitor.
pub(in crate::vm) async fn spawn(
    (vm, libvirt): (&Vm, &Libvirt),
    cache: Option<u64>,
    accel: Accel,
    megahertz: u64,
    regions: &[PathBuf],
    run_dir: &Path,
) -> Result<(Qemu, UnixStream, Monitor), Failure> {
    let cachetune =
        CacheTune::on_this_host(libvirt, cache).map_err(|error| Failure::Refused(format!("{error:#}")))?;
    let xml = Domain { vm, libvirt, cachetune, accel, megahertz, regions: regions.len(), run_dir }.xml()?;
    let mut file = File::from(memfd_create("domain.xml", MemfdFlags::CLOEXEC).context("cannot make a file")?);
    file.write_all(xml.as_bytes())?;
    let image = vec![
        copy(&vm.image.join(qemu::LOADER), run_dir.join(LOADER))?,
        copy(&vm.image.join(qemu::SHAPER), run_dir.join(SHAPER))?,
    ];
    let (console, control) = (Port::open(run_dir.join(CONSOLE))?, Port::open(run_dir.join(CONTROL))?);
    let servers = (0..regions.len()).map(|number| Port::open(run_dir.join(region_socket(number))));
    let servers = servers.collect::<Result<Vec<_>>>()?;
    let connect = async {
        for (server, path) in servers.iter().zip(regions) {
            let region = File::options().read(true).write(true).open(path).context("cannot open a region")?;
            ivshmem::serve(server.accept().await?, &region).await.context("cannot give QEMU a region")?;
        }
        Ok((console.accept().await?, control.accept().await?))
    };

    // The next event is this domain's end, or that of an earlier one that is still shutting down.
    let (path, name) = (proc_path(&file)?, &libvirt.name);
    let script = format!("create --autodestroy {}; event {name} lifecycle", path.display());
    let arguments = ["--quiet", "--connect", &libvirt.uri, &script].map(Into::into).into();
    let (mut virsh, ..) = Qemu::spawn("virsh".as_ref(), |_, _| arguments)
        .map_err(|error| anyhow!("cannot run virsh, which [vm.libvirt] needs: {}", error.root_cause()))?;
    virsh.files = image;

    let connected = tokio::select! {
        streams = connect => streams,
        _ = virsh.child.wait() => Err(anyhow!("libvirt did not start {name}; the lines above say why")),
        () = sleep(TIMEOUT) => Err(anyhow!("libvirt did not start {name} within {TIMEOUT:?}")),
    };
    match connected {
        Ok((console, control)) => {
            virsh.follow_console(console);
            Ok((virsh, control, Monitor::Libvirt(libvirt.clone())))
        }
        Err(error) => {
            // This waits for the rest of virsh's output.
            let _ = virsh.explain(anyhow!("libvirt failed").into()).await;
            Err(error.into())
        }
    }
}

/// Runs a command of QEMU's human monitor, and returns what it printed.
pub(in crate::vm) async fn monitor_command(libvirt: &Libvirt, line: &str) -> Result<String> {
    let mut virsh = Command::new("virsh");
    virsh.args(["--quiet", "--connect", &libvirt.uri, "qemu-monitor-command", "--hmp", &libvirt.name, line]);
    let output = virsh.kill_on_drop(true).output().await.context("cannot run virsh")?;
    ensure!(output.status.success(), "virsh failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8_lossy(&output.stdout).trim().into())
}

fn copy(from: &Path, to: PathBuf) -> Result<Entry> {
    // libvirt may have given one that was left to root.
    let _ = fs::remove_file(&to);
    let entry = Entry(to);
    fs::copy(from, &entry.0)
        .with_context(|| format!("cannot copy {} to {}", from.display(), entry.0.display()))?;
    Ok(entry)
}

/// A socket that has a name only until QEMU has connected.
struct Port {
    listener: UnixListener,
    entry: Entry,
}

impl Port {
    fn open(path: PathBuf) -> Result<Self> {
        // The run directory is locked, so only a killed supervisor can have left one.
        let _ = fs::remove_file(&path);
        let listener = UnixListener::bind(&path)
            .and_then(|listener| fs::set_permissions(&path, Permissions::from_mode(0o600)).and(Ok(listener)))
            .with_context(|| format!("cannot make the socket {}", path.display()))?;
        Ok(Self { listener, entry: Entry(path) })
    }

    async fn accept(&self) -> Result<UnixStream> {
        let (stream, _) = self.listener.accept().await?;
        let user = stream.peer_cred()?.uid();
        ensure!(user == geteuid().as_raw(), "user {user} connected to {}", self.entry.0.display());
        Ok(stream)
    }
}
