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
use tokio::time::sleep;

use super::{CONSOLE, CONTROL, Domain, MONITOR};
use crate::Failure;
use crate::config::{Accel, Libvirt, Vm};
use crate::run_dir::Entry;
use crate::vm::pool::proc_path;
use crate::vm::process::Qemu;

/// The first time, libvirt probes QEMU before it starts anything.
const TIMEOUT: Duration = Duration::from_secs(120);

/// Starts the domain, and returns what [`Qemu::spawn`] does: the child, the control channel and the monitor.
pub(in crate::vm) async fn spawn(
    (vm, libvirt): (&Vm, &Libvirt),
    accel: Accel,
    megahertz: u64,
    regions: &[PathBuf],
    run_dir: &Path,
) -> Result<(Qemu, UnixStream, UnixStream), Failure> {
    let xml = Domain { vm, libvirt, accel, megahertz, regions, run_dir }.xml()?;
    let mut file = File::from(memfd_create("domain.xml", MemfdFlags::CLOEXEC).context("cannot make a file")?);
    file.write_all(xml.as_bytes())?;
    let [console, control, monitor] = [CONSOLE, CONTROL, MONITOR].map(|name| Port::open(run_dir.join(name)));
    let (console, control, monitor) = (console?, control?, monitor?);

    // The next event is this domain's end, or that of an earlier one that is still shutting down.
    let (path, name) = (proc_path(&file)?, &libvirt.name);
    let script = format!("create --autodestroy {}; event {name} lifecycle", path.display());
    let arguments = ["--quiet", "--connect", &libvirt.uri, &script].map(Into::into).into();
    let (mut virsh, ..) = Qemu::spawn("virsh".as_ref(), |_, _| arguments)
        .map_err(|error| anyhow!("cannot run virsh, which [vm.libvirt] needs: {}", error.root_cause()))?;

    let connected = tokio::select! {
        streams = async { tokio::try_join!(console.accept(), control.accept(), monitor.accept()) } => streams,
        _ = virsh.child.wait() => Err(anyhow!("libvirt did not start {name}; the lines above say why")),
        () = sleep(TIMEOUT) => Err(anyhow!("libvirt did not start {name} within {TIMEOUT:?}")),
    };
    match connected {
        Ok((console, control, monitor)) => {
            virsh.follow_console(console);
            Ok((virsh, control, monitor))
        }
        Err(error) => {
            // This waits for the rest of virsh's output.
            let _ = virsh.explain(anyhow!("libvirt failed").into()).await;
            Err(error.into())
        }
    }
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
