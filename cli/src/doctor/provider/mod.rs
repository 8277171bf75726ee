//! `pacer doctor --provider`: whether this host can keep a shaper's time, and give the VM its NIC.
//!
//! It only reads `/sys`, `/proc` and two files in `/etc`, unless it has launch time or AF_XDP to try.

mod cache;
mod cores;
mod device;
mod host;
mod limits;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::path::Path;

use pacer_control::config::{Additions, Backend, Config, DEFAULT_PATH, Tenant, Vm};

use self::host::Host;
use super::checks::CONFIGURATION;
use super::launch;
use super::report::{Finding, Report};

pub(super) fn check(file: Option<&Path>, report: &mut Report) {
    let path = file.unwrap_or(Path::new(DEFAULT_PATH));
    let config = if file.is_none() && !path.exists() {
        let text = format!("there is no {DEFAULT_PATH}, so the defaults are checked");
        report.add(CONFIGURATION, Finding::skipped(text, "name the shaper's file with --config"));
        Config::parse_with_additions("", path)
    } else {
        Config::load_with_additions(path)
            .inspect(|_| report.add(CONFIGURATION, Finding::ok(format!("{} loads", path.display()))))
    };
    if let Some((config, additions)) = report.require(CONFIGURATION, config, "correct the file, or --config")
    {
        for (check, finding) in examine(&Host("/".into()), &config, &additions) {
            report.add(check, finding);
        }
        let addresses: Vec<_> = config.tenants.iter().map(Tenant::dialled).collect();
        super::xdp::check(&config.shaper, &addresses, report);
        if config.shaper.options.launch_time {
            let addresses: BTreeSet<_> =
                config.tenants.iter().map(|tenant| tenant.address.address()).collect();
            launch::check_tenants(&addresses, report);
        }
    }
}

fn examine(host: &Host, config: &Config, additions: &Additions) -> Vec<(&'static str, Finding)> {
    let mut findings = match config.vm.as_ref().map(|vm| (vm.network.backend(), vm)) {
        Some((Backend::Vfio(address), vm)) => {
            let function =
                device::virtual_function(host, address, vm).into_iter().map(|finding| ("VF", finding));
            [("IOMMU", device::iommu(host))].into_iter().chain(function).collect()
        }
        Some((Backend::Vdpa(device), _)) => vec![("vDPA", device::vdpa(host, device))],
        Some((Backend::Tap(name), vm)) => vec![("tap", device::tap(host, name, vm.transmitters()))],
        _ => {
            let text = "the shaper sends through this host's kernel, so it needs neither";
            let fix = r#"to give it a NIC, set network = "vfio:ADDRESS" in [vm]"#;
            vec![("IOMMU, VF", Finding::skipped(text, fix))]
        }
    };
    match cores::chosen(host, config) {
        Ok(cores) => findings.extend([
            ("isolation", cores::isolation(host, &cores)),
            ("SMT", cores::siblings(host, &cores)),
            ("frequency", cores::frequency(host, &cores)),
            ("cache", cache::share(host, config, additions.cache, &cores)),
        ]),
        Err(finding) => findings.push(("isolation", finding)),
    }
    findings.push(("cycle counter", cores::cycle_counter(host)));
    match &config.vm {
        Some(vm @ Vm { libvirt: Some(libvirt), .. }) => findings.extend([
            ("libvirt", limits::libvirt_groups(host)),
            ("AppArmor", limits::apparmor(host, &config.run_dir, vm, libvirt)),
        ]),
        Some(_) => {}
        None => {
            findings.extend(config.shaper.settings.realtime.then(|| ("real time", limits::real_time(host))));
            let has_sockets = config.shaper.options.xdp.is_none();
            findings.extend(has_sockets.then(|| ("socket buffers", limits::socket_buffers(host))));
        }
    }
    findings
}
