//! Each check both ways, on a made-up `/sys` and `/proc`.

use std::fs;
use std::os::unix::fs::symlink;

use super::*;
use crate::doctor::report::Verdict::{self, Failure, Skipped, Warning};

const VM: &str = "[vm]\nimage = '.'\nnetwork = 'vfio:01:10.0'\n[vm.libvirt]\ncores = '2,3'";

/// `PATH TEXT` makes a file, with `|` between lines, `PATH ->NAME` a link, and a bare `PATH` removes what is there.
const HEALTHY: &str = "
    CPU/online 0-7
    CPU/isolated 2-3,6
    CPU/nohz_full 2,3
    CPU/cpu2/topology/thread_siblings_list 2
    CPU/cpu3/topology/thread_siblings_list 3
    CPU/cpu2/cpufreq/scaling_governor performance
    CPU/cpu3/cpufreq/scaling_governor powersave
    CPU/cpu3/cpufreq/scaling_min_freq 2000000
    CPU/cpu3/cpufreq/scaling_max_freq 2000000
    CPU/intel_pstate/no_turbo 1
    CPU/cpu3/cache/index0/level 3
    CPU/cpu3/cache/index0/id 0
    CPU/cpu3/cache/index0/size 32768K
    CPU/cpu6/cache/index0/level 3
    CPU/cpu6/cache/index0/id 1
    RESCTRL/info/L3/cbm_mask ffff
    RESCTRL/info/L3/min_cbm_bits 1
    RESCTRL/info/L3/shareable_bits c000
    RESCTRL/info/L3/bit_usage 0=XXSSSSSSSSSS00SS;1=XXSSSSSSSSSS00SS
    RESCTRL/schemata L3:0=fff0;1=fff0
    RESCTRL/pacer/mode shareable
    RESCTRL/pacer/schemata L3:0=0003;1=0003
    RESCTRL/pacer/cpus_list 3,6
    RESCTRL/pacer/tasks |
    CLOCK tsc
    proc/cpuinfo flags : fpu constant_tsc nonstop_tsc
    proc/sys/kernel/sched_rt_period_us 1000000
    proc/sys/kernel/sched_rt_runtime_us 950000
    proc/sys/net/core/rmem_max 8388608
    proc/sys/net/core/wmem_max 8388608
    etc/group pacer:x:9:|libvirt-qemu:x:8:libvirt-qemu,pacer|libvirt:x:7:pacer
    VF/vendor 0x8086
    VF/device 0x10ca
    VF/physfn ->0000:01:00.0
    VF/driver ->vfio-pci
    VF/iommu_group ->7
    sys/bus/pci/devices/0000:00:1c.0/driver ->pcieport
    sys/kernel/iommu_groups/7/devices/0000:01:10.0 ->device
    sys/kernel/iommu_groups/7/devices/0000:00:1c.0 ->bridge";

fn findings(config: &str, changes: &str) -> Vec<(&'static str, Finding)> {
    let root = tempfile::tempdir().unwrap();
    for line in HEALTHY.lines().chain(changes.lines()).map(str::trim).filter(|line| !line.is_empty()) {
        let (path, text) = line.split_once(' ').unwrap_or((line, ""));
        let path = root.path().join(
            path.replace("CPU", "sys/devices/system/cpu")
                .replace("RESCTRL", "sys/fs/resctrl")
                .replace("VF", "sys/bus/pci/devices/0000:01:10.0")
                .replace("CLOCK", "sys/devices/system/clocksource/clocksource0/current_clocksource"),
        );
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        let removed = fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path));
        match text.strip_prefix("->") {
            Some(name) => symlink(format!("../{name}"), path).unwrap(),
            None if text.is_empty() => removed.unwrap(),
            None => fs::write(path, text.replace('|', "\n") + "\n").unwrap(),
        }
    }
    let (config, additions) = Config::parse_with_additions(config, Path::new("shaper.toml")).unwrap();
    examine(&Host(root.path().into()), &config, &additions)
}

/// Just one finding is not good, and it has these words in its text or its fix.
#[track_caller]
fn expect(config: &str, changes: &str, check: &str, verdict: Verdict, words: &str) {
    let mut bad = findings(config, changes);
    bad.retain(|(_, finding)| finding.verdict != Verdict::Ok);
    let is_expected =
        |finding: &Finding| finding.verdict == verdict && format!("{finding:?}").contains(words);
    assert!(
        matches!(&bad[..], [(name, finding)] if *name == check && is_expected(finding)),
        "{changes}: {bad:?}"
    );
}

#[test]
fn a_healthy_host_passes_every_check() {
    let findings = findings(VM, "");
    assert!(findings.len() == 11 && findings.iter().all(|(_, it)| it.verdict == Verdict::Ok), "{findings:?}");
}

#[test]
fn each_fault_is_found_by_its_own_check_with_a_fix() {
    let one_core = "CPU/cpu2/topology/thread_siblings_list 2-3\nCPU/cpu3/topology/thread_siblings_list 2-3";
    for (changes, check, verdict, words) in [
        ("sys/kernel/iommu_groups", "IOMMU", Failure, "intel_iommu=on"),
        ("sys/module/vfio/parameters/enable_unsafe_noiommu_mode Y", "IOMMU", Failure, "noiommu"),
        ("sys/module/vfio_iommu_type1/parameters/allow_unsafe_interrupts Y", "IOMMU", Warning, "remapping"),
        ("VF", "VF", Failure, "sriov_numvfs"),
        ("VF/device 0x154c", "VF", Failure, "8086:154c"),
        ("VF/physfn", "VF", Warning, "whole device"),
        ("VF/iommu_group", "VF", Failure, "no IOMMU group"),
        ("sys/kernel/iommu_groups/7/devices/0000:01:00.0 ->device", "VF", Failure, "with 0000:01:00.0"),
        ("CPU/online 0-2", "isolation", Failure, "CPU 3 is not online"),
        ("CPU/isolated 2", "isolation", Failure, "isolcpus=domain,managed_irq,2,3"),
        ("CPU/nohz_full (null)", "isolation", Warning, "nohz_full=2,3"),
        ("CPU/cpu3/topology/thread_siblings_list 3,7", "SMT", Failure, "CPU 7"),
        ("CPU/cpu2/topology/thread_siblings_list 2,6", "SMT", Warning, "CPU 6"),
        (one_core, "SMT", Warning, "one core"),
        ("CPU/cpu2/topology", "SMT", Skipped, "firmware"),
        ("CPU/cpu2/cpufreq/scaling_governor schedutil", "frequency", Failure, "cpupower -c 2,3"),
        ("CPU/cpu3/cpufreq/scaling_min_freq 800000", "frequency", Failure, "powersave"),
        ("CPU/intel_pstate/no_turbo 0", "frequency", Warning, "write 1"),
        ("CPU/cpufreq/boost 1", "frequency", Warning, "write 0"),
        ("CPU/cpu2/cpufreq", "frequency", Skipped, "firmware"),
        ("proc/cpuinfo flags : constant_tsc nonstop_tsc_s3", "cycle counter", Failure, "lacks nonstop_tsc"),
        ("proc/cpuinfo flags : nonstop_tsc", "cycle counter", Failure, "lacks constant_tsc"),
        (
            "etc/group pacer:x:9:|libvirt-qemu:x:8:|libvirt:x:7:pacer",
            "libvirt",
            Failure,
            "pacer libvirt-qemu",
        ),
        ("etc/group pacer:x:9:|libvirt:x:7:pacer-alice", "libvirt", Failure, "adduser pacer libvirt"),
        ("etc/group pacer:x:9:", "libvirt", Failure, "libvirt-daemon-system"),
        ("etc/group pacer-alice:x:9:", "libvirt", Skipped, "no user pacer"),
        ("CLOCK hpet", "cycle counter", Failure, "hpet"),
        ("CLOCK", "cycle counter", Skipped, "/sys"),
    ] {
        expect(VM, changes, check, verdict, words);
    }
}

#[test]
fn a_function_must_be_bound_beforehand_only_without_libvirt() {
    let (without_libvirt, _) = VM.split_once("[vm.libvirt]").unwrap();
    for (changes, words) in
        [("VF/driver ->igbvf", "bound to igbvf"), ("VF/driver", "set-override 0000:01:10.0")]
    {
        assert!(findings(VM, changes).iter().all(|(_, it)| it.verdict == Verdict::Ok), "{changes}");
        let is_expected = |it: &Finding| it.verdict == Failure && format!("{it:?}").contains(words);
        assert!(findings(without_libvirt, changes).iter().any(|(_, it)| is_expected(it)), "{changes}");
    }
}

#[test]
fn each_kind_of_nic_is_checked() {
    let vdpa = "sys/bus/vdpa/devices/vdpa0/vhost-vdpa-3/dev 240:3";
    let tap = "sys/class/net/tap0/tun_flags 0x1002";
    let with = |network| VM.replace("vfio:01:10.0", network);
    for (network, changes) in [
        ("vfio:01:10.0", "VF/device 0x1520"),
        ("vdpa:vdpa0", vdpa),
        ("vdpa:/dev/vhost-vdpa-3", vdpa),
        ("tap:tap0", &format!("{tap}\nsys/class/misc/vhost-net/dev 10:238")),
    ] {
        assert!(
            findings(&with(network), changes).iter().all(|(_, it)| it.verdict == Verdict::Ok),
            "{network}"
        );
    }
    expect(&with("vdpa:vdpa1"), vdpa, "vDPA", Failure, "vdpa dev add");
    expect(&with("vdpa:/dev/vhost-vdpa-0"), vdpa, "vDPA", Failure, "no vDPA device vhost-vdpa-0");
    expect(
        &with("vdpa:vdpa0"),
        "sys/bus/vdpa/devices/vdpa0/virtio1/device 1",
        "vDPA",
        Failure,
        "set-override",
    );
    expect(&with("tap:tap1"), tap, "tap", Failure, "ip tuntap add dev tap1");
    expect(&with("tap:tap0"), tap, "tap", Warning, "modprobe vhost_net");
    for unusable in ["0x1001", "0x1102"] {
        expect(&with("tap:tap0"), &tap.replace("0x1002", unusable), "tap", Failure, "single queue");
    }
    expect(&with("tap:tap0"), &format!("{tap}\nsys/class/net/tap0/flags 0x1002"), "tap", Warning, "is down");
}

#[test]
fn each_transmitter_needs_a_queue() {
    let config = VM.replace("[vm]", "[vm]\ncpus = 3").replace("2,3", "2,3,6");
    let third = "CPU/nohz_full 2,3,6
        CPU/cpu6/topology/thread_siblings_list 6
        CPU/cpu6/cpufreq/scaling_governor performance
        sys/class/misc/vhost-net/dev 10:238";
    expect(&config, &format!("{third}\nVF/device 0x1520"), "VF", Failure, "cpus = 2");
    let on_tap = config.replace("vfio:01:10.0", "tap:tap0");
    let tap = |flags| format!("{third}\nsys/class/net/tap0/tun_flags {flags}");
    expect(&on_tap, &tap("0x1002"), "tap", Failure, "mode tap multi_queue user");
    for (config, changes) in [(config, third.into()), (on_tap, tap("0x1102"))] {
        let findings = findings(&config, &changes);
        assert!(findings.iter().all(|(_, it)| it.verdict == Verdict::Ok), "{findings:?}");
    }
}

#[test]
fn the_configuration_says_what_is_checked() {
    expect(
        "[vm]\nimage = '.'\nnetwork = 'vfio:01:10.0'",
        "",
        "isolation",
        Failure,
        "`cores` in [vm.libvirt]",
    );
    expect("[shaper]\ncore = 3", "sys/kernel/iommu_groups\nCPU/cpu2", "IOMMU, VF", Skipped, "vfio:ADDRESS");
}

#[test]
fn a_hosted_shaper_is_checked_against_the_kernels_limits() {
    let finding = |changes, check| {
        let found = findings("[shaper]\ncore = 3", changes).into_iter().find(|(name, _)| *name == check);
        format!("{:?}", found.unwrap().1)
    };
    for (changes, check, verdict, words) in [
        ("", "real time", "Ok", "takes 90%"),
        ("proc/sys/kernel/sched_rt_runtime_us -1", "real time", "Ok", "takes 90%"),
        ("proc/sys/kernel/sched_rt_runtime_us 500000", "real time", "Warning", "45% of the time"),
        ("", "socket buffers", "Ok", "8 MiB"),
        ("proc/sys/net/core/wmem_max 212992", "socket buffers", "Warning", "208 KiB"),
        ("proc/sys/net/core/rmem_max", "socket buffers", "Skipped", "8388608"),
    ] {
        let finding = finding(changes, check);
        assert!(finding.contains(verdict) && finding.contains(words), "{changes}: {finding}");
    }
}

#[test]
fn regions_that_are_files_need_the_packaged_profile_or_its_rule() {
    const APPARMOR: &str = "sys/module/apparmor/parameters/enabled Y\netc/apparmor.d/libvirt/TEMPLATE.qemu #";
    let config = format!("run_dir = '/run/pacer'\n{}", VM.replace("[vm]", "[vm]\nregions = 'files'"));
    let profile: Vec<_> =
        include_str!("../../../../packaging/libvirt.apparmor").lines().map(str::trim).collect();
    let name = profile.iter().find_map(|line| line.strip_prefix("profile ")?.split(' ').next()).unwrap();
    let rule = profile.iter().find(|line| line.ends_with("rw,")).unwrap();
    let packaged = format!("{APPARMOR}\netc/apparmor.d/libvirt/{name} {rule}");

    for changes in ["", &packaged] {
        assert!(findings(&config, changes).iter().all(|(_, it)| it.verdict == Verdict::Ok), "{changes}");
    }
    expect(&config, APPARMOR, "AppArmor", Failure, name);
    expect(&config.replace("/run/pacer", "/run/other"), &packaged, "AppArmor", Failure, "/run/other/*");
    expect(&config.replace("/run/pacer", "/etc/pacer/run"), &packaged, "AppArmor", Failure, "set run_dir");
    let vdpa = format!("{packaged}\nsys/bus/vdpa/devices/v/vhost-vdpa-3/dev 240:3");
    expect(&config.replace("vfio:01:10.0", "vdpa:v"), &vdpa, "AppArmor", Failure, "/dev/vhost-vdpa-*");
    expect(&(config + "\nname = 'second'"), &packaged, "AppArmor", Failure, "has no rule");
}

/// The check of the cache has this verdict, and these words in its text or its fix.
#[track_caller]
fn expect_cache(config: &str, changes: &str, verdict: Verdict, words: &str) {
    let (_, finding) = findings(config, changes).into_iter().find(|(name, _)| *name == "cache").unwrap();
    assert!(finding.verdict == verdict && format!("{finding:?}").contains(words), "{changes}: {finding:?}");
}

#[test]
fn a_share_that_the_file_does_not_ask_for_never_fails_the_doctor() {
    for (config, fix) in [("[shaper]\ncore = 3", "with 3 in its cpus_list"), (VM, "set `cache`")] {
        for (changes, verdict, words) in [
            ("", Verdict::Ok, "ways 3 of L3 cache 0"),
            ("RESCTRL", Skipped, "cat_l3"),
            ("RESCTRL/info/L3", Skipped, "cat_l3"),
            ("CPU/cpu3/cache", Skipped, "no L3 cache"),
            ("RESCTRL/info", Warning, "mount -t resctrl"),
            ("RESCTRL/pacer", Warning, fix),
            ("RESCTRL/schemata L3:0=fffe;1=fff0", Warning, "take ways 2 out of"),
            ("RESCTRL/pacer/tasks 77", Warning, "write 77 to"),
            ("RESCTRL/pacer/mode", Warning, "pacer/mode"),
            ("RESCTRL/pacer/cpus_list 3,6\nCPU/cpu6/cache/index0/id 0", Warning, "CPU 6"),
        ] {
            expect_cache(config, changes, verdict, words);
        }
    }
    expect_cache("[shaper]\ncores = '3,6'", "", Verdict::Ok, "cache 0 and ways 3 of L3 cache 1");
    expect_cache("[shaper]\ncores = '3,6'", "RESCTRL/pacer/cpus_list 3", Warning, "processor 6");
}

#[test]
fn libvirts_share_needs_room_before_the_vm_starts_and_no_overlap_after() {
    let config = format!("{VM}\ncache = '4M'");
    let uuid = pacer_control::libvirt::uuid(&Default::default());
    let running = format!(
        "RESCTRL/pacer
        proc/70/cmdline qemu\0-uuid\0{uuid}\0-S\0
        proc/70/task/70/comm qemu-system-x86
        proc/70/task/71/comm CPU 0/KVM
        proc/70/task/72/comm CPU 1/KVM"
    );
    let tuned = format!(
        "{running}
        RESCTRL/info/L3/bit_usage 0=XXSSSSSSSSSS00SS
        RESCTRL/qemu-1-pacer-shaper-vcpus_1/mode shareable
        RESCTRL/qemu-1-pacer-shaper-vcpus_1/schemata L3:0=0003;1=fff0
        RESCTRL/qemu-1-pacer-shaper-vcpus_1/cpus_list |
        RESCTRL/qemu-1-pacer-shaper-vcpus_1/tasks 72"
    );
    for (changes, verdict, words) in [
        ("", Verdict::Ok, "room for the 4096K"),
        ("RESCTRL", Failure, "remove `cache`"),
        ("RESCTRL/info", Failure, "mount -t resctrl"),
        ("RESCTRL/info/L3/bit_usage 0=XXSSSSSSSSSSSSSS", Failure, "leave 2 adjacent ways"),
        ("RESCTRL/info/L3/bit_usage 0=HHSSSSSSSSSSSSSS", Failure, "ways c000"),
        ("CPU/cpu3/cache/index0/size 49152K", Failure, "a multiple of 3072K"),
        (&running, Failure, "restart"),
        (&tuned, Verdict::Ok, "ways 3 of L3 cache 0"),
        (&format!("{tuned}\nRESCTRL/schemata L3:0=ffff;1=fff0"), Failure, "the default group (ways 3)"),
    ] {
        expect_cache(&config, changes, verdict, words);
    }
}
