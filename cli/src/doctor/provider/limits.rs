//! What the kernel, its security module and libvirt let the shaper do.

use std::path::Path;

use pacer_control::config::{Backend, Libvirt, Regions, Vm};
use pacer_control::libvirt::uuid;
use pacer_hosted::{RealtimeLimit, SOCKET_BUFFER};

use super::host::Host;
use crate::doctor::report::Finding;

const PROFILES: &str = "etc/apparmor.d/libvirt";

pub(super) fn real_time(host: &Host) -> Finding {
    let limit = RealtimeLimit::from_sysctls(|path| host.read(&format!("proc/sys/{path}")));
    let (allowed, used) = (limit.percent(), limit.shaper_percent());
    if allowed >= RealtimeLimit::STOCK.percent() {
        return Finding::ok(format!(
            "the kernel allows {allowed}% of a core, and a busy shaper takes {used}%"
        ));
    }
    Finding::warning(
        format!(
            "the kernel allows {allowed}% of a core, so a busy shaper has its priority {used}% of the time"
        ),
        "restore the sysctls kernel.sched_rt_period_us=1000000 and kernel.sched_rt_runtime_us=950000",
    )
}

pub(super) fn socket_buffers(host: &Host) -> Finding {
    let fix = format!("set the sysctls net.core.rmem_max and net.core.wmem_max to {SOCKET_BUFFER}");
    let read = |name| host.read(&format!("proc/sys/net/core/{name}"))?.parse::<usize>().ok();
    match read("rmem_max").min(read("wmem_max")) {
        Some(cap) if cap >= SOCKET_BUFFER => {
            Finding::ok(format!("each gets its {} MiB", SOCKET_BUFFER >> 20))
        }
        Some(cap) => {
            Finding::warning(format!("they are capped at {} KiB, so bursts may be dropped", cap >> 10), fix)
        }
        None => Finding::skipped("this network namespace does not show their limits", fix + " on the host"),
    }
}

/// The unit's user needs Debian's group for libvirt's socket, and the one for the directory of QEMU's own files.
pub(super) fn libvirt_groups(host: &Host) -> Finding {
    let groups = host.read("etc/group").unwrap_or_default();
    let members = |group: &str| groups.lines().find_map(|line| line.strip_prefix(group)?.strip_prefix(':'));
    if members("pacer").is_none() {
        return Finding::skipped("there is no user pacer", "give the shaper's own user access to libvirt");
    }
    let lacks_pacer =
        |group: &&str| members(group).is_some_and(|list| !list.split([':', ',']).any(|it| it == "pacer"));
    match ["libvirt", "libvirt-qemu"].into_iter().find(lacks_pacer) {
        Some(group) => {
            Finding::failure(format!("pacer is not in the group {group}"), format!("adduser pacer {group}"))
        }
        None if members("libvirt").is_none() => {
            Finding::failure("it is not installed", "install libvirt-daemon-system")
        }
        None => Finding::ok("the user pacer is in its groups"),
    }
}

/// libvirt's own profile covers all but regions that are files, and a vDPA device.
pub(super) fn apparmor(host: &Host, run_dir: &Path, vm: &Vm, libvirt: &Libvirt) -> Finding {
    let uses_profiles = host.list(PROFILES).iter().any(|name| name == "TEMPLATE.qemu");
    if !uses_profiles || !host.has_value("sys/module/apparmor/parameters/enabled", "Y") {
        return Finding::ok("libvirt does not use it here");
    }
    if ["/etc", "/usr"].iter().any(|system| run_dir.starts_with(system)) {
        let text = format!("libvirt lets QEMU use no file in {}", run_dir.display());
        return Finding::failure(text, r#"set run_dir = "/run/pacer""#);
    }
    let profile = format!("{PROFILES}/libvirt-{}", uuid(libvirt));
    let text = host.read(&profile).unwrap_or_default();
    let needed = [
        (vm.regions == Regions::Files).then(|| run_dir.join("*.{region,spare-region}").display().to_string()),
        matches!(vm.network.backend(), Backend::Vdpa(_)).then(|| "/dev/vhost-vdpa-*".into()),
    ];
    let rules = || text.lines().filter(|line| !line.trim_start().starts_with('#'));
    match needed.into_iter().flatten().find(|pattern| !rules().any(|rule| rule.contains(pattern))) {
        Some(pattern) => Finding::failure(
            format!("/{profile} has no rule for {pattern}, so QEMU cannot use it"),
            format!(
                "add the line `\"{pattern}\" rw,` to it; libvirt makes it at the first attempt to start the VM"
            ),
        ),
        None => Finding::ok("the domain's profile has the rules that it needs"),
    }
}
