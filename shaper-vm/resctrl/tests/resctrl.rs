//! Against directories laid out as the kernel documents resctrl. No test here has met the real file system.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::symlink;

use pacer_resctrl::{Problem, Resctrl};
use tempfile::TempDir;

/// A Xeon with 11 ways, of which devices fill the top two, mounted with `-o cdp`. Thread 40 is in a monitoring group.
const INTEL: &str = "
    info/L3CODE/cbm_mask 7ff
    info/L3CODE/min_cbm_bits 2
    info/L3CODE/shareable_bits 600
    info/L3CODE/bit_usage 0=XXSSS0000EE;1=XXSSSSSSSSS
    info/L3DATA/cbm_mask 7ff
    info/L3DATA/min_cbm_bits 2
    info/L3DATA/shareable_bits 600
    info/L3DATA/bit_usage 0=XXSSSS000EE;1=XXSSSSSSSSS
    info/L3_MON/num_rmids 224
    info/last_cmd_status ok
    schemata     MB:0=100;1=100|L3CODE:0=7c0;1=7ff|L3DATA:0=7e0;1=7ff
    tasks 1|2|50
    mon_data/mon_L3_00/llc_occupancy 0
    mon_groups/watched/tasks 50
    a/mode shareable
    a/schemata     MB:0=100;1=100|L3CODE:0=001;1=7ff|L3DATA:0=003;1=7ff
    a/tasks 4|40
    a/cpus_list
    a/mon_groups/watched/tasks 40";

/// An EPYC with 16 ways in each of four caches. Group `b` has processors, and no threads.
const AMD: &str = "
    info/L3/cbm_mask ffff
    info/L3/min_cbm_bits 0
    info/L3/shareable_bits 0
    info/L3/io_alloc disabled
    info/L3/bit_usage 0=SSSSSSSSSSSSSSEE;1=SSSSSSSSSS00P0EE;8=SSSSSSSSSSSS0SEE;10=SSSSSSSSSSSSSSEE
    info/last_cmd_status ok
    schemata   MB:0=2048;1=2048;8=2048;10=2048|SMBA:0=2048;1=2048;8=2048;10=2048|  L3:0=fffc;1=ffc0;8=fff4;10=fffc
    b/mode exclusive
    b/schemata   MB:0=2048;1=2048;8=2048;10=2048|  L3:0=0003;1=0003;8=0003;10=0003
    b/tasks
    b/cpus_list 2-4,7";

/// Processors 0 and 1 share the first cache, 2 and 3 the second, and so on.
const CACHE_IDS: [u32; 4] = [0, 1, 8, 10];

struct Machine(TempDir);

impl Machine {
    /// Each line is a file's path, a space and its text, with `|` between the text's lines.
    fn new(layout: &str, changes: &str) -> Self {
        let machine = Self(tempfile::tempdir().unwrap());
        for line in layout.lines().chain(changes.lines()).map(str::trim).filter(|line| !line.is_empty()) {
            let (path, text) = line.split_once(' ').unwrap_or((line, ""));
            machine.write(&format!("resctrl/{path}"), &text.replace('|', "\n"));
        }
        for cpu in 0..8 {
            for (index, level) in [1, 1, 2, 3].into_iter().enumerate() {
                let (dir, id) = (format!("cpu/cpu{cpu}/cache/index{index}"), CACHE_IDS[cpu / 2]);
                machine.write(&format!("{dir}/level"), &level.to_string());
                machine
                    .write(&format!("{dir}/id"), &if level == 3 { id.to_string() } else { cpu.to_string() });
                machine.write(&format!("{dir}/size"), if layout == INTEL { "28160K" } else { "32768K" });
            }
        }
        machine
    }

    fn write(&self, path: &str, text: &str) {
        let path = self.0.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{text}\n")).unwrap();
    }

    fn resctrl(&self) -> Resctrl {
        Resctrl::at(self.0.path().join("resctrl")).with_topology(self.0.path().join("cpu"))
    }
}

/// The files of one more group.
fn group(name: &str, mode: &str, schemata: &str) -> String {
    format!("{name}/mode {mode}\n{name}/schemata {schemata}\n{name}/tasks\n{name}/cpus_list\n")
}

#[track_caller]
fn fails<T: std::fmt::Debug>(outcome: io::Result<T>, words: &[&str]) -> io::Error {
    let error = outcome.unwrap_err();
    assert!(words.iter().all(|word| error.to_string().contains(word)), "no {words:?} in: {error}");
    error
}

#[test]
fn a_thread_has_its_groups_ways_for_code_and_data() {
    let machine = Machine::new(INTEL, "");
    for thread in [4, 40] {
        let share = machine.resctrl().exclusive_share_of_thread(thread, 1).unwrap();
        assert_eq!((&*share.group, share.cache, share.ways, &*share.threads), ("a", 0, 3, &[4, 40][..]));
    }
    assert!(machine.resctrl().splits_code_and_data());
}

#[test]
fn the_default_group_is_never_a_share() {
    let alone = "info/L3/shareable_bits 0\nschemata L3:0=ffff\ntasks 1|50";
    for layout in [INTEL, alone] {
        fails(
            Machine::new(layout, "").resctrl().exclusive_share_of_thread(50, 0),
            &["default group", "of its own"],
        );
    }
}

#[test]
fn a_processors_group_counts_only_for_a_thread_that_has_joined_none() {
    let joined = group("c", "shareable", "L3:0=fffc;1=0030;8=fff4;10=fffc") + "c/tasks 9";
    let machine = Machine::new(AMD, &joined);
    let resctrl = machine.resctrl();
    for (cpu, cache, cpus) in [(2, 1, &[2, 3][..]), (3, 1, &[2, 3]), (4, 8, &[4]), (7, 10, &[7])] {
        let share = resctrl.exclusive_share_of_thread(1, cpu).unwrap();
        assert_eq!((&*share.group, share.cache, &*share.cpus), ("b", cache, cpus));
        assert_eq!(resctrl.exclusive_share_of_cpu(cpu).unwrap(), share);
    }
    assert_eq!(resctrl.exclusive_share_of_thread(9, 2).unwrap().ways, 0x30);
    fails(resctrl.exclusive_share_of_thread(9, 4), &["\"c\" shares L3 cache 8"]);
    fails(resctrl.exclusive_share_of_cpu(5), &["processor 5", "default group"]);
    fails(resctrl.exclusive_share_of_cpu(8), &["no L3 cache for processor 8"]);
}

#[test]
fn whatever_else_can_fill_a_way_is_named_with_the_fix() {
    let idle = group("idle", "shareable", "L3CODE:0=00c;1=7ff|L3DATA:0=006;1=7ff");
    for (changes, cpu, rival, fix) in [
        // One group's code and another's data meet in the same ways.
        (
            "schemata L3CODE:0=7fe;1=7ff|L3DATA:0=7e0;1=7ff",
            0,
            "the default group (ways 2)",
            "resctrl/schemata",
        ),
        (&idle, 0, "group \"idle\" (ways 2)", "take ways 2 out of"),
        ("info/L3DATA/shareable_bits 1", 0, "devices (ways 1)", "resctrl/a/schemata"),
        ("", 2, "cache 1 with the default group (ways 7ff) and devices (ways 600)", ", and take ways 600"),
    ] {
        fails(Machine::new(INTEL, changes).resctrl().exclusive_share_of_thread(4, cpu), &[rival, fix]);
    }
    let injecting =
        Machine::new(AMD, "info/L3/io_alloc enabled\ninfo/L3/io_alloc_cbm 0=f000;1=f000;8=0001;10=f000");
    injecting.resctrl().exclusive_share_of_cpu(2).unwrap();
    fails(injecting.resctrl().exclusive_share_of_cpu(4), &["devices (ways 1)"]);
}

#[test]
fn a_group_with_no_ways_has_no_share() {
    let machine = Machine::new(AMD, "b/schemata L3:0=0;1=0;8=0;10=0");
    fails(machine.resctrl().exclusive_share_of_cpu(2), &["no way of L3 cache 1", "b/schemata"]);
}

#[test]
fn a_pseudo_locked_group_owns_no_processor_and_fills_no_way() {
    let locked = group("a", "pseudo-locked", "L3:1=8") + "a/cpus_list 2-3\n";
    let machine = Machine::new(AMD, &(locked + &group("c", "pseudo-locksetup", "L3:uninitialized")));
    for cpu in [2, 4] {
        assert_eq!(machine.resctrl().exclusive_share_of_cpu(cpu).unwrap().group, "b");
    }
}

#[test]
fn a_machine_that_is_not_ready_says_what_it_lacks() {
    let unmounted = Machine::new("", "");
    fs::create_dir(unmounted.0.path().join("resctrl")).unwrap();
    for (machine, kind, fix) in [
        (Machine::new("", ""), ErrorKind::Unsupported, "cat_l3"),
        (Machine::new("info/L3_MON/num_rmids 8\ninfo/L2/cbm_mask ff", ""), ErrorKind::Unsupported, "cat_l3"),
        (unmounted, ErrorKind::NotFound, "mount -t resctrl"),
    ] {
        let resctrl = machine.resctrl();
        for outcome in
            [resctrl.join("a"), resctrl.exclusive_share_of_cpu(0).map(drop), resctrl.require_room(0, 1)]
        {
            assert_eq!(fails(outcome, &[fix]).kind(), kind);
        }
    }
}

#[test]
fn a_file_that_is_not_understood_is_named_and_never_taken_for_a_share() {
    for change in [
        "schemata MB:0=100",
        "schemata L3:0=fffc",
        "b/schemata L3:1=wxyz",
        "b/tasks one",
        "b/cpus_list 2-99999999999",
        "info/L3/shareable_bits",
    ] {
        let file = change.split(' ').next().unwrap();
        let error = fails(
            Machine::new(AMD, change).resctrl().exclusive_share_of_cpu(2),
            &[&format!("resctrl/{file}")],
        );
        assert!(error.kind() == ErrorKind::InvalidData && Problem::of(&error).is_none());
    }
}

#[test]
fn a_thread_joins_only_a_control_group() {
    let machine = Machine::new(INTEL, "../tasks 1");
    machine.resctrl().join("a").unwrap();
    assert_eq!(fs::read_to_string(machine.0.path().join("resctrl/a/tasks")).unwrap(), "4\n40\n0\n");
    for name in ["b", "", ".", "..", "a/", "a/..", "info", "mon_groups/watched", "a/mon_groups/watched", "/"]
    {
        fails(machine.resctrl().join(name), &["has no control group"]);
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_refused_join_gives_the_kernels_reason_or_the_missing_right() {
    let status = "info/last_cmd_status Pseudo-locking in progress";
    let machine = Machine::new(INTEL, &format!("{status}\nfull/mode pseudo-locked\nshut/tasks/file"));
    symlink("/dev/full", machine.0.path().join("resctrl/full/tasks")).unwrap();
    fails(machine.resctrl().join("full"), &["full/tasks", "Pseudo-locking in progress"]);
    fails(machine.resctrl().join("shut"), &["shut/tasks", "chown", "ReadWritePaths="]);
}

#[test]
fn a_new_share_needs_whole_adjacent_ways_that_nothing_fills() {
    let room = |layout, changes, cpu, kibibytes: u64| {
        Machine::new(layout, changes).resctrl().require_room(cpu, kibibytes << 10)
    };
    room(INTEL, "", 0, 3 * 2560).unwrap();
    room(AMD, "", 2, 2 * 2048).unwrap();
    for size in [6000, 2560, 28160] {
        fails(room(INTEL, "", 0, size), &["a multiple of 2560K, at least 5120K and less than 28160K"]);
    }
    // There are four for code, and three for data.
    fails(room(INTEL, "", 0, 4 * 2560), &["leave 4 adjacent ways"]);
    // There are three, with a locked one between them.
    fails(room(AMD, "", 2, 3 * 2048), &["cache 1 has too few"]);
    fails(room(AMD, "", 0, 2048), &["cache 0 has too few"]);
    let top = "info/L3CODE/bit_usage 0=HH0SSSSSSEE\ninfo/L3DATA/bit_usage 0=HH0SSSSSSEE";
    fails(room(INTEL, top, 0, 2 * 2560), &["ways 600", "put them back"]);
}
