//! The packaged image under a libvirt daemon of the check's own, with an unprivileged supervisor.

use std::fs;
use std::net::TcpStream;
use std::process::Command;

use anyhow::{Result, ensure};
use pacer_build::tools::{DPKG_DEB, LIBVIRTD, VIRSH};
use pacer_build::{image, package};
use pacer_rig::http::{self, Page};
use pacer_rig::netns::Namespace;
use pacer_rig::pacer::Pacer;
use pacer_rig::process::{CommandExt, Process, wait_until};
use pacer_rig::provider::{Config, Provider};
use pacer_rig::scratch::Scratch;

const PAGE: Page = Page::new("/page", 20_000, 0);
const CLASS: &str = "[class.default]\nsteady = true\nspacing = '20ms'\n";
const NOBODY: &str = "65534";

/// Hides the machine's own libvirt and control groups, and makes the user that Debian's daemon looks up.
const START: &str = r#"
set -e
mkdir -p "$1/upper" "$1/work"
mount -t overlay -o "lowerdir=/etc,upperdir=$1/upper,workdir=$1/work" overlay /etc
for dir in /run /var/cache /var/lib /var/log /sys/fs/cgroup; do mount -t tmpfs -o mode=755 tmpfs $dir; done
systemd-sysusers --inline 'u libvirt-qemu -' 'g kvm -'
mkdir -p /etc/libvirt
mount -t tmpfs tmpfs /etc/libvirt
printf '%s\n' 'security_driver = "none"' 'stdio_handler = "file"' 'cgroup_controllers = []' \
    'namespaces = []' > /etc/libvirt/qemu.conf
printf '%s\n' "unix_sock_dir = \"$1\"" 'unix_sock_group = "nogroup"' 'unix_sock_rw_perms = "0770"' \
    'auth_unix_rw = "none"' 'auth_unix_ro = "none"' > /etc/libvirt/libvirtd.conf
# With a KVM that its user may not open, the daemon would probe QEMU again at every call.
install -m 0 /dev/null "$1/kvm"
if [ -e /dev/kvm ]; then mount --bind "$1/kvm" /dev/kvm; fi
mkdir "$1/drivers"
ln -s /usr/lib/*/libvirt/connection-driver/libvirt_driver_qemu.so "$1/drivers"
LIBVIRT_DRIVER_DIR="$1/drivers" exec "$2"
"#;

pub(super) fn runs(pacer: &Pacer, scratch: &Scratch) -> Result<()> {
    let (host, dir) = (Namespace::new()?, scratch.path("libvirt"));
    fs::create_dir(&dir)?;
    let mut start = Command::new("unshare");
    start.args(["--mount", "sh", "-c", START, "sh"]).arg(&dir).arg(LIBVIRTD.path()?);
    let _daemon = Process::spawn(scratch, "libvirtd", &mut host.enter(&start))?;
    let uri = format!("qemu+unix:///system?socket={}/libvirt-sock", dir.display());
    let virsh = |script: &str| VIRSH.command().args(["--quiet", "--connect", &uri, script]).read();
    wait_until("libvirtd", || Ok(dir.join("libvirt-sock").exists()))?;

    let deb = package::image_package(&image::build()?, &dir)?;
    DPKG_DEB.command().arg("--extract").arg(deb).arg(dir.join("root")).run()?;
    fs::copy(pacer.path(), dir.join("pacer"))?;
    let pacer = Pacer::at(dir.join("pacer"));
    let mut config = Config::new(&dir.join("root/usr/lib/pacer/image"));
    config.set("libvirt.uri", uri.as_str());
    let address = config.forwarded_tenant("alice")?;
    let mut provider = Provider::spawn(&pacer, scratch, &config, |supervisor| {
        // Its last argument is the file, beside which it makes its directories.
        let script = r#"for file; do :; done; chown "$0" "${file%/*}"
            exec setpriv --reuid "$0" --regid "$0" --clear-groups "$@""#;
        let mut command = Command::new("sh");
        command.args(["-c", script, NOBODY]).arg(supervisor.get_program()).args(supervisor.get_args());
        command
    })?;
    provider.wait_until_ready(1)?;

    let (origin, key) = (http::serve_locally(&[PAGE])?, pacer.keygen(scratch)?);
    let _server = provider.serve("alice", origin.address, &key, CLASS)?;
    let client = pacer.dial(scratch, &mut host.enter(&provider.client(address, &key)))?;
    PAGE.fetch(host.open(|| TcpStream::connect(client.address))?)?;

    virsh("destroy pacer-shaper")?;
    provider.wait_until_ready(2)?;
    client.wait_for_tunnel(2)?;
    PAGE.fetch(host.open(|| TcpStream::connect(client.address))?)?;

    ensure!(virsh("list --name")?.trim() == "pacer-shaper", "libvirt does not list the domain");
    provider.process.kill()?;
    wait_until("the domain to end with its supervisor", || Ok(virsh("list --name")?.trim().is_empty()))
}
