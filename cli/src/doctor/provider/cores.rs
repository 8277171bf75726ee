//! The processors that the shaper runs on, and their clock.

use std::collections::BTreeSet;

use pacer_config::ShaperConfig;
use pacer_control::config::Config;

use super::host::Host;
use crate::doctor::report::Finding;

pub(super) const CPU: &str = "sys/devices/system/cpu";
const CLOCK_SOURCE: &str = "sys/devices/system/clocksource/clocksource0/current_clocksource";
/// Linux's own limit.
const MAX_CORES: usize = 8192;

pub(super) type Cores = BTreeSet<usize>;

/// The processors that the configuration gives the shaper, if it gives any and they exist.
pub(super) fn chosen(host: &Host, config: &Config) -> Result<Cores, Finding> {
    let (cores, setting): (Cores, _) = match &config.vm {
        Some(vm) => {
            let cores = vm.libvirt.iter().flat_map(|libvirt| &libvirt.cores);
            (cores.map(|&core| core.into()).collect(), "`cores` in [vm.libvirt]")
        }
        None => {
            let ShaperConfig { settings, options, .. } = &config.shaper;
            let setting =
                if options.more_cores.is_empty() { "`core` in [shaper]" } else { "`cores` in [shaper]" };
            (Cores::from_iter(options.cores(settings)), setting)
        }
    };
    let missing = &cores - &read_cpu_list(host, "online");
    if cores.is_empty() {
        let text = "the shaper is not pinned, so it shares every processor with the tenants";
        Err(Finding::failure(text, format!("set {setting}; SMT, frequency and the cache are checked then")))
    } else if !missing.is_empty() {
        Err(Finding::failure(format!("CPU {} is not online", list(&missing)), format!("correct {setting}")))
    } else if config.vm.is_none() && cores.len() > 1 && cores == read_cpu_list(host, "online") {
        Err(Finding::failure(
            "the shaper has every processor",
            format!("leave one out of {setting}, for the tenants"),
        ))
    } else {
        Ok(cores)
    }
}

pub(super) fn isolation(host: &Host, cores: &Cores) -> Finding {
    let (all, isolated, tickless) =
        (list(cores), read_cpu_list(host, "isolated"), read_cpu_list(host, "nohz_full"));
    if !cores.is_subset(&isolated) {
        Finding::failure(
            format!("other processes may run on CPU {}", list(&(cores - &isolated))),
            format!("boot with isolcpus=domain,managed_irq,{all} nohz_full={all}, and name it in the file"),
        )
    } else if !cores.is_subset(&tickless) {
        let text = format!("the timer's tick interrupts CPU {}", list(&(cores - &tickless)));
        Finding::warning(text, format!("boot with nohz_full={all}"))
    } else {
        Finding::ok(format!("CPU {all} is isolated, and has no tick"))
    }
}

pub(super) fn siblings(host: &Host, cores: &Cores) -> Finding {
    let mut others = Cores::new();
    for core in cores {
        let threads = read_cpu_list(host, &format!("cpu{core}/topology/thread_siblings_list"));
        if threads.is_empty() {
            let text = format!("the kernel shows no topology for CPU {core}");
            return Finding::skipped(text, "turn SMT off in the firmware");
        }
        others.extend(threads.into_iter().filter(|thread| thread != core));
    }
    let offline = format!("boot with nosmt, or write 0 to /{CPU}/cpuN/online for each");
    let foreign_siblings = &others - cores;
    if others.is_empty() {
        Finding::ok(format!("CPU {} shares its core with no other thread", list(cores)))
    } else if foreign_siblings.is_empty() {
        Finding::warning("two of the shaper's processors are threads of one core", "give them a core each")
    } else if foreign_siblings.is_subset(&read_cpu_list(host, "isolated")) {
        let text = format!(
            "CPU {} shares the shaper's core, and is idle unless something is pinned to it",
            list(&foreign_siblings)
        );
        Finding::warning(text, offline)
    } else {
        let text = format!(
            "a tenant on CPU {} shares the shaper's core, and can time its work",
            list(&foreign_siblings)
        );
        Finding::failure(text, offline)
    }
}

pub(super) fn frequency(host: &Host, cores: &Cores) -> Finding {
    for core in cores {
        let read = |name| host.read(&format!("{CPU}/cpu{core}/cpufreq/scaling_{name}"));
        let Some(governor) = read("governor") else {
            let text = format!("this kernel does not set the frequency of CPU {core}");
            return Finding::skipped(text, "fix the frequency in the firmware, or in the hypervisor");
        };
        let fixed = read("min_freq").is_some_and(|least| Some(least) == read("max_freq"));
        if governor != "performance" && !fixed {
            return Finding::failure(
                format!("CPU {core} changes speed with its load, under the governor `{governor}`"),
                format!("run `cpupower -c {} frequency-set -g performance`", list(cores)),
            );
        }
    }
    for (switch, on, off) in [("intel_pstate/no_turbo", "0", "1"), ("cpufreq/boost", "1", "0")] {
        if host.has_value(&format!("{CPU}/{switch}"), on) {
            let text = "turbo is on, so the shaper's speed follows the tenants' load";
            return Finding::warning(text, format!("write {off} to /{CPU}/{switch}"));
        }
    }
    Finding::ok(format!("CPU {} keeps one speed", list(cores)))
}

pub(super) fn cycle_counter(host: &Host) -> Finding {
    let info = host.read("proc/cpuinfo").unwrap_or_default();
    let flags = info.lines().find_map(|line| line.strip_prefix("flags"));
    let lacks = |flag: &&str| flags.is_some_and(|flags| !flags.split_whitespace().any(|it| it == *flag));
    if let Some(flag) = ["constant_tsc", "nonstop_tsc"].into_iter().find(lacks) {
        return Finding::failure(
            format!("the processor lacks {flag}, so its counter changes speed or stops"),
            "use another host or, if this one is a VM, give it QEMU's `-cpu host,+invtsc`",
        );
    }
    match host.read(CLOCK_SOURCE).as_deref() {
        Some(source @ ("tsc" | "arch_sys_counter")) => {
            Finding::ok(format!("it keeps one rate, and is the kernel's clock, `{source}`"))
        }
        Some(source) => Finding::failure(
            format!("the kernel's clock is `{source}`, and not the cycle counter"),
            format!("write tsc to /{CLOCK_SOURCE}; if that fails, `dmesg | grep -i tsc` says why"),
        ),
        None => Finding::skipped("the kernel does not name its clock", "mount /sys"),
    }
}

/// Reads a list such as `0-3,8`. A file that is missing, empty or `(null)` lists nothing.
fn read_cpu_list(host: &Host, file: &str) -> Cores {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse().ok()?..=last.parse::<usize>().ok()?.min(MAX_CORES))
    };
    host.read(&format!("{CPU}/{file}")).unwrap_or_default().split(',').filter_map(range).flatten().collect()
}

pub(super) fn list(cores: &Cores) -> String {
    cores.iter().map(usize::to_string).collect::<Vec<_>>().join(",")
}
