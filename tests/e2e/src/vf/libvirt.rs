//! A vDPA device under libvirt. Debian's own kernel has no vDPA, so this machine's libvirt runs on the test kernel.

use std::path::Path;

use anyhow::Result;
use pacer_build::tools::{LIBVIRTD, VIRSH};
use pacer_build::workspace::files_under;
use pacer_rig::initramfs::Initramfs;

use super::host::Host;
use super::vhost;

const DRIVER: &str = "/usr/lib/x86_64-linux-gnu/libvirt/connection-driver/libvirt_driver_qemu.so";
const CPU_MAP: &str = "/usr/share/libvirt/cpu_map";

/// Adds the daemon and `virsh`, set up for a kernel without control groups, namespaces or AppArmor.
pub(super) fn install(root: &mut Initramfs) -> Result<()> {
    root.program("/usr/bin/libvirtd", &LIBVIRTD.path()?)?;
    root.program("/usr/bin/virsh", &VIRSH.path()?)?;
    root.program(DRIVER, Path::new(DRIVER))?;
    for file in files_under(Path::new(CPU_MAP))? {
        let path = Path::new(CPU_MAP).join(file);
        root.copy(&path, &path)?;
    }
    root.write("/etc/libvirt/libvirtd.conf", 0o644, "auth_unix_rw = 'none'\nauth_unix_ro = 'none'\n");
    let qemu = "user = 'root'\ngroup = 'root'\nstdio_handler = 'file'\ncgroup_controllers = []\nnamespaces = []\n\
                remember_owner = 0\n";
    root.write("/etc/libvirt/qemu.conf", 0o644, qemu);
    Ok(())
}

pub(super) fn vdpa(host: &mut Host<'_>) -> Result<()> {
    let node = vhost::card_as_vdpa(host)?;
    host.linux.run(
        "echo libvirt-qemu:x:1:1::/: >> /etc/passwd; printf 'libvirt-qemu:x:1:\\nkvm:x:2:\\n' >> /etc/group",
    )?;
    host.linux.run("mkdir -p /run /var; ln -s /run /var/run")?;
    host.linux.spawn("libvirtd")?;
    host.linux.run("until virsh --connect qemu:///system version; do pidof libvirtd; sleep 1; done")?;
    let mut config = Host::config(&format!("vdpa:{node}"));
    config.set("libvirt.uri", "qemu:///system");
    host.serve(&config)?;
    host.linux.run("virsh --connect qemu:///system domiflist pacer-shaper | grep vdpa")?;
    host.carry_pages()
}
