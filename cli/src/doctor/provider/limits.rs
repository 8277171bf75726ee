//! What the kernel, its security module and libvirt let the shaper do.

use pacer_control::config::{Config, Libvirt};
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

/// libvirt's own profile covers all but regions that are files.
pub(super) fn apparmor(host: &Host, config: &Config, libvirt: &Libvirt) -> Finding {
    let uses_profiles = host.list(PROFILES).iter().any(|name| name == "TEMPLATE.qemu");
    if !uses_profiles || !host.has_value("sys/module/apparmor/parameters/enabled", "Y") {
        return Finding::ok("libvirt does not use it here");
    }
    let profile = format!("{PROFILES}/libvirt-{}", uuid(libvirt));
    let pattern = config.run_dir.join("*.{region,spare-region}").display().to_string();
    let has_rule = |line: &str| !line.trim_start().starts_with('#') && line.contains(&pattern);
    if host.read(&profile).is_some_and(|text| text.lines().any(has_rule)) {
        return Finding::ok("the domain's profile lets QEMU use the regions");
    }
    Finding::failure(
        format!("/{profile} has no rule for the regions, so QEMU cannot use them"),
        format!(
            "add the line `\"{pattern}\" rw,` to it; libvirt makes it at the first attempt to start the VM"
        ),
    )
}
