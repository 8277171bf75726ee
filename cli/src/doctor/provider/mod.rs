//! `pacer doctor --provider`: whether this host can keep a shaper's time, and give the VM its NIC.
//!
//! It only reads `/sys` and `/proc`.

mod cores;
mod device;
#[cfg(test)]
mod tests;

use std::fs;
use std::path::{Path, PathBuf};

use pacer_control::config::{Config, DEFAULT_PATH, Network, Vm};

use super::CONFIGURATION;
use super::report::{Finding, Report};

pub(super) fn check(file: Option<&Path>, report: &mut Report) {
    let path = file.unwrap_or(Path::new(DEFAULT_PATH));
    let config = if file.is_none() && !path.exists() {
        let text = format!("there is no {DEFAULT_PATH}, so the defaults are checked");
        report.add(CONFIGURATION, Finding::skipped(text, "name the shaper's file with --config"));
        Config::parse("", path)
    } else {
        Config::load(path)
            .inspect(|_| report.add(CONFIGURATION, Finding::ok(format!("{} loads", path.display()))))
    };
    if let Some(config) = report.require(CONFIGURATION, config, "correct the file, or --config") {
        examine(&Host("/".into()), &config)
            .into_iter()
            .for_each(|(check, finding)| report.add(check, finding));
    }
}

fn examine(host: &Host, config: &Config) -> Vec<(&'static str, Finding)> {
    let mut findings = match &config.vm {
        Some(Vm { network: Network::Vfio(address), libvirt, .. }) => {
            let function =
                device::function(host, address, libvirt.is_some()).into_iter().map(|finding| ("VF", finding));
            [("IOMMU", device::iommu(host))].into_iter().chain(function).collect()
        }
        _ => {
            let text = "the shaper sends through this host's kernel, so it needs neither";
            vec![(
                "IOMMU, VF",
                Finding::skipped(text, r#"to give it a NIC, set network = "vfio:ADDRESS" in [vm]"#),
            )]
        }
    };
    match cores::chosen(host, config) {
        Ok(cores) => findings.extend([
            ("isolation", cores::isolation(host, &cores)),
            ("SMT", cores::siblings(host, &cores)),
            ("frequency", cores::frequency(host, &cores)),
        ]),
        Err(finding) => findings.push(("isolation", finding)),
    }
    findings.push(("cycle counter", cores::counter(host)));
    findings
}

/// The directory that holds `sys` and `proc`.
struct Host(PathBuf);

impl Host {
    fn read(&self, path: &str) -> Option<String> {
        Some(fs::read_to_string(self.0.join(path)).ok()?.trim().to_owned())
    }

    fn says(&self, path: &str, word: &str) -> bool {
        self.read(path).is_some_and(|text| text == word)
    }

    /// The last part of what a link points to.
    fn link(&self, path: &str) -> Option<String> {
        Some(fs::read_link(self.0.join(path)).ok()?.file_name()?.to_str()?.to_owned())
    }

    fn list(&self, path: &str) -> Vec<String> {
        let entries = fs::read_dir(self.0.join(path)).into_iter().flatten().flatten();
        let mut names: Vec<_> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
        names.sort();
        names
    }
}
