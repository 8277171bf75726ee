//! Asks the kernel for each protection that it provides, and words its answer.

use std::fmt::Display;
use std::io;
use std::path::Path;

use pacer_resctrl::{Resctrl, Share};

use super::sysfs::Sysfs;
use super::{Status, instructions, prctl};
use crate::linux::{CANNOT_RAISE, CurrentThread, RealTime};

/// `cookie` is the answer to asking for core scheduling, which fails without SMT or without `CONFIG_SCHED_CORE`.
pub(super) fn siblings(sysfs: &Sysfs, cookie: io::Result<()>) -> Status {
    if sysfs.shares_l2() {
        return Err(
            "other cores share this one's L2 cache, as Intel's E-cores do: choose another core".into()
        );
    }
    let how = match (cookie, sysfs.has_siblings()) {
        (Ok(()), _) => "core scheduling keeps other processes off the core's siblings",
        (Err(_), Ok(false)) => "the core has no SMT sibling",
        (Err(error), _) => {
            return Err(format!(
                "cannot use core scheduling (use Linux 5.14 or later with CONFIG_SCHED_CORE, or turn SMT off): {error}"
            ));
        }
    };
    let caveat = if instructions::under_hypervisor() {
        ", but this is a VM, and the host's siblings are unknown"
    } else {
        ""
    };
    Ok(format!("{how}{caveat}"))
}

pub(super) fn real_time() -> Status {
    RealTime::enter().map_err(|error| format!("{CANNOT_RAISE}: {error}"))?;
    Ok("each run is under SCHED_FIFO".into())
}

pub(super) fn l1d_flush(sysfs: &Sysfs) -> Status {
    let cannot = |why: &str| format!("cannot have the kernel flush the L1 data cache{why}");
    // The kernel would accept the request, and send SIGBUS when it next switched to the thread.
    if sysfs.has_siblings().map_err(|error| cannot(&format!(": {error}")))? {
        return Err(cannot(" on a core with SMT siblings (take them offline)"));
    }
    prctl::set_l1d_flush(true).map_err(|error| {
        cannot(&format!(" (boot with l1d_flush=on, on a processor with flush_l1d): {error}"))
    })?;
    Ok("the kernel flushes the L1 data cache before another process runs".into())
}

pub(super) fn predictors(sysfs: &Sysfs) -> Status {
    let cannot = |why: &str| format!("cannot have the kernel clear the branch predictors{why}");
    // The request also succeeds where the kernel has STIBP alone, which clears nothing.
    if !sysfs.has_ibpb().map_err(|error| cannot(&format!(": {error}")))? {
        return Err(cannot(" (boot with spectre_v2_user=prctl, on an x86 processor with IBPB)"));
    }
    prctl::restrict_indirect_branches().map_err(|error| cannot(&format!(": {error}")))?;
    Ok("the kernel clears the indirect branch predictors (IBPB) before another process runs".into())
}

pub(super) fn cache_share(resctrl: &Resctrl, core: usize, group: Option<&str>) -> Status {
    let cannot = |why: &dyn Display| format!("cannot have a share of the last-level cache: {why}");
    let Share { group, ways, cache, cpus, threads, .. } = group
        .map_or(Ok(()), |group| resctrl.join(group))
        .and_then(|()| resctrl.exclusive_share_of_thread(CurrentThread.id(), core))
        .map_err(|error| cannot(&error))?;
    if let Some(cpu) = cpus.first() {
        return Err(cannot(&format!(
            "whatever runs on CPU {cpu} uses group {group} too; empty its cpus_list"
        )));
    }
    if let Some(thread) =
        threads.iter().find(|thread| !Path::new(&format!("/proc/self/task/{thread}")).exists())
    {
        return Err(cannot(&format!(
            "thread {thread} of another process is in group {group}; give this one its own"
        )));
    }
    Ok(format!(
        "only this process, in the resctrl group {group}, can fill ways {ways:#x} of L3 cache {cache}"
    ))
}

#[cfg(test)]
mod tests {
    use super::super::sysfs::tests::machine;
    use super::*;

    const SIBLINGS: &str = "cpu0/topology/thread_siblings_list";

    #[test]
    fn siblings_need_core_scheduling_unless_there_are_none() {
        let refused = || Err(io::Error::from_raw_os_error(libc::EINVAL));
        for (list, alone) in [("0", true), ("0-1", false), ("0,64", false)] {
            let (_root, sysfs) = machine(&[(SIBLINGS, list)]);
            assert!(siblings(&sysfs, Ok(())).is_ok());
            assert_eq!(siblings(&sysfs, refused()).is_ok(), alone, "{list}");
        }
        assert!(siblings(&machine(&[("online", "0")]).1, refused()).is_err());
    }

    #[test]
    fn core_scheduling_is_not_enough_where_cores_share_an_l2_cache() {
        for (sharers, is_alone) in [("0-1", true), ("0-3", false)] {
            let (level, list) = ("cpu0/cache/index0/level", "cpu0/cache/index0/shared_cpu_list");
            let (_root, sysfs) = machine(&[(SIBLINGS, "0-1"), (level, "2"), (list, sharers)]);
            assert_eq!(siblings(&sysfs, Ok(())).is_ok(), is_alone);
        }
    }

    #[test]
    fn the_l1d_flush_is_not_asked_for_where_it_would_raise_sigbus() {
        let (_root, sysfs) = machine(&[(SIBLINGS, "0-1")]);
        assert!(l1d_flush(&sysfs).unwrap_err().contains("SMT siblings"));
    }

    #[test]
    fn a_share_counts_only_if_no_other_process_fills_its_ways() {
        let thread = CurrentThread.id().to_string();
        let with_parent = format!("{}\n{thread}", std::os::unix::process::parent_id());
        for (default_group, cpus, threads, exclusive) in [
            ("L3:0=ff0", "", &thread, true),
            ("L3:0=ff8", "", &thread, false),
            ("L3:0=ff0", "0", &thread, false),
            ("L3:0=ff0", "", &with_parent, false),
        ] {
            let (root, _) = machine(&[
                ("cpu0/cache/index0/level", "3"),
                ("cpu0/cache/index0/id", "0"),
                ("resctrl/info/L3/shareable_bits", "0"),
                ("resctrl/schemata", default_group),
                ("resctrl/keys/schemata", "L3:0=00f"),
                ("resctrl/keys/mode", "shareable"),
                ("resctrl/keys/cpus_list", cpus),
                ("resctrl/keys/tasks", threads),
            ]);
            let resctrl = Resctrl::at(root.path().join("resctrl")).with_topology(root.path());
            let status = cache_share(&resctrl, 0, None);
            assert_eq!(status.is_ok(), exclusive, "{status:?}");
            assert!(cache_share(&resctrl, 0, Some("absent")).is_err());
        }
    }

    #[test]
    fn stibp_alone_does_not_count_as_clearing_the_predictors() {
        for text in
            ["Mitigation: Retpolines; STIBP: conditional", "Vulnerable; IBPB: disabled", "Not affected"]
        {
            let (_root, sysfs) = machine(&[("vulnerabilities/spectre_v2", text)]);
            assert!(predictors(&sysfs).unwrap_err().contains("spectre_v2_user"), "{text}");
        }
    }
}
