//! Whether the shaper has ways of the last-level cache to itself.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use pacer_control::config::{Config, Libvirt};
use pacer_control::libvirt::uuid;
use pacer_resctrl::{Problem, Resctrl, Share};

use super::cores::{CPU, Cores, list};
use super::host::Host;
use crate::doctor::report::Finding;

/// Checks the share of the shaper that has `cores`. Only one that the file asks for, with `cache`, can fail.
pub(super) fn share(host: &Host, config: &Config, cache: Option<u64>, cores: &Cores) -> Finding {
    let resctrl = Resctrl::at(host.0.join("sys/fs/resctrl")).with_topology(host.0.join(CPU));
    let libvirt = config.vm.as_ref().and_then(|vm| vm.libvirt.as_ref());
    match libvirt.zip(cache) {
        Some((libvirt, bytes)) => by_libvirt(host, &resctrl, libvirt, bytes, cores),
        None => by_processor(&resctrl, libvirt, cores),
    }
}

/// The provider gives the transmitters' processors to a group, and the shaper's threads join none.
fn by_processor(resctrl: &Resctrl, libvirt: Option<&Libvirt>, cores: &Cores) -> Finding {
    let transmitters: Cores = match libvirt {
        Some(libvirt) => libvirt.transmitters().map(|(_, core)| core).collect(),
        None => cores.clone(),
    };
    let shares = transmitters.iter().map(|&core| resctrl.exclusive_share_of_cpu(core));
    let error = match shares.collect::<io::Result<Vec<_>>>() {
        Ok(shares) => return members(&shares, cores, &BTreeMap::new()),
        Err(error) => error,
    };
    match Problem::of(&error) {
        Some(problem @ (Problem::Unsupported | Problem::NoCache { .. })) => {
            Finding::skipped(problem.finding(), problem.fix())
        }
        Some(problem @ Problem::DefaultGroup { .. }) => {
            let fix = match libvirt {
                Some(_) => "set `cache` in [vm.libvirt]".to_owned(),
                None => format!("make a resctrl group with {} in its cpus_list", list(cores)),
            };
            Finding::warning(problem.finding(), format!("{fix}, as docs/operate/cache.md shows"))
        }
        _ => explain(&error, Finding::warning),
    }
}

/// libvirt makes a group for the transmitters' threads, which lasts as long as the domain.
fn by_libvirt(host: &Host, resctrl: &Resctrl, libvirt: &Libvirt, bytes: u64, cores: &Cores) -> Finding {
    let threads = qemu_threads(host, libvirt);
    let share = |(vcpu, core)| {
        let thread = threads.iter().find(|(_, name)| name.starts_with(&format!("CPU {vcpu}/")));
        thread.map(|(&thread, _)| resctrl.exclusive_share_of_thread(thread, core))
    };
    let outcome = match libvirt.transmitters().map(share).collect::<Option<io::Result<Vec<_>>>>() {
        Some(shares) => shares.map(|shares| members(&shares, cores, &threads)),
        None => {
            libvirt.transmitters().try_for_each(|(_, core)| resctrl.require_room(core, bytes)).map(|()| {
                Finding::ok(format!(
                    "there is room for the {}K that libvirt takes when it starts the VM",
                    bytes >> 10
                ))
            })
        }
    };
    outcome.unwrap_or_else(|error| match Problem::of(&error) {
        Some(problem @ Problem::Unsupported) => Finding::failure(
            problem.finding(),
            format!("remove `cache` from [vm.libvirt]; {}", problem.fix()),
        ),
        Some(Problem::DefaultGroup { .. }) => {
            Finding::failure("the VM is running without its share", "restart `pacer shaper run`")
        }
        _ => explain(&error, Finding::failure),
    })
}

/// The name of each thread of the domain's QEMU, if it is running. libvirt has it name them as in `CPU 1/KVM`.
fn qemu_threads(host: &Host, libvirt: &Libvirt) -> BTreeMap<u32, String> {
    let argument = format!("\0-uuid\0{}\0", uuid(libvirt));
    let is_qemu =
        |pid: &String| host.read(&format!("proc/{pid}/cmdline")).is_some_and(|line| line.contains(&argument));
    let Some(pid) = host.list("proc").into_iter().find(is_qemu) else { return BTreeMap::new() };
    let named =
        |thread: String| Some((thread.parse().ok()?, host.read(&format!("proc/{pid}/task/{thread}/comm"))?));
    host.list(&format!("proc/{pid}/task")).into_iter().filter_map(named).collect()
}

/// No other group fills these shares. This checks that their own groups hold only the shaper's `cores` and `threads`.
fn members(shares: &[Share], cores: &Cores, threads: &BTreeMap<u32, String>) -> Finding {
    for Share { group, cpus, threads: joined, .. } in shares {
        let others: Cores = cpus.iter().copied().filter(|cpu| !cores.contains(cpu)).collect();
        if !others.is_empty() {
            let text = format!("whatever runs on CPU {} uses the shaper's share", list(&others));
            return Finding::warning(text, format!("take it out of /sys/fs/resctrl/{group}/cpus_list"));
        }
        if let Some(thread) = joined.iter().find(|thread| !threads.contains_key(thread)) {
            let text = format!("thread {thread} has joined the shaper's group, {group:?}");
            return Finding::warning(text, format!("write {thread} to /sys/fs/resctrl/tasks"));
        }
    }
    let ways: BTreeSet<_> =
        shares.iter().map(|share| format!("ways {:x} of L3 cache {}", share.ways, share.cache)).collect();
    Finding::ok(format!("only the shaper fills {}", Vec::from_iter(ways).join(" and ")))
}

fn explain(error: &io::Error, verdict: fn(String, String) -> Finding) -> Finding {
    match Problem::of(error) {
        Some(problem) => verdict(problem.finding(), problem.fix()),
        None => {
            verdict(error.to_string(), "check that this user can read it, and that resctrl is mounted".into())
        }
    }
}
