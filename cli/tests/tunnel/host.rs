//! `pacer shaper calibrate` and `pacer doctor --provider`, on whatever host runs the tests.

use std::fs;

use crate::provider::{RUN, status};
use crate::rig::{Home, refuses};

const CALIBRATE: &str = "shaper calibrate --config shaper.toml --percentile 50 --batches 7";

/// The epoch is so long that any machine keeps it. The VM's batches are small, and so quick to measure.
#[test]
fn calibrate_prints_settings_and_writes_them_only_if_asked() {
    let (home, before) = (Home::new(), "# Ours\n[vm]\nimage = '.'\n[shaper]\nepoch = '1s' # Slow\n");
    let core = pacer_hosted::Settings::server().core.unwrap_or(0);
    fs::write(home.path("shaper.toml"), before).unwrap();
    for flag in ["", "--write"] {
        let output = home.run(&format!("{CALIBRATE} --core {core} {flag}"));
        assert!(output.status.success(), "{output:?}");
        let printed = String::from_utf8(output.stdout).unwrap();
        let (_, settings) = printed.split_once("[shaper]\n").unwrap();
        let names: Vec<_> = settings.lines().filter_map(|line| line.split(' ').next()).collect();
        assert_eq!(names, ["margin", "max_margin", "batch_limit"]);
        let added = if flag.is_empty() { "" } else { settings };
        assert_eq!(fs::read_to_string(home.path("shaper.toml")).unwrap(), format!("{before}{added}"));
    }
}

#[test]
fn calibrate_refuses_what_it_cannot_measure() {
    let home = Home::new();
    for (text, words) in [
        ("[vm]\nimage = '.'\naccel = 'tcg'", "emulated"),
        ("[vm]\nimage = '.'", "--core"),
        ("[vm]\nimage = '.'\n[vm.libvirt]\ncores = '0,1023'", "cannot run on processor 1023"),
        ("[shaper]\nepoch = '10us'\nrealtime = false", "raise `epoch`"),
    ] {
        fs::write(home.path("shaper.toml"), text).unwrap();
        refuses(&home, &format!("{CALIBRATE} --write"), words);
        assert_eq!(fs::read_to_string(home.path("shaper.toml")).unwrap(), text);
    }
    refuses(&home, "shaper calibrate --config shaper.toml --batches 100", "--batches 3000");
}

#[test]
fn the_providers_doctor_fails_a_device_and_a_core_that_are_not_there() {
    let home = Home::new();
    let text = "[vm]\nimage = '.'\nnetwork = 'vfio:ffff:ff:1f.7'\n[vm.libvirt]\ncores = '0,9999'";
    fs::write(home.path("shaper.toml"), text).unwrap();
    let output = home.run("doctor --provider --config shaper.toml");
    let report = String::from_utf8_lossy(&output.stdout);
    assert_eq!(output.status.code(), Some(1), "{output:?}");
    for words in ["IOMMU", "no PCI device ffff:ff:1f.7", "CPU 9999 is not online", "cycle counter", "fix: "] {
        assert!(report.contains(words), "{report}");
    }
    refuses(&home, "doctor --config shaper.toml", "--provider");
}

/// The shaper takes one request in an epoch. A report that asked about each of these tenants in turn would
/// outlast the supervisor's patience, and get a healthy shaper killed.
#[test]
fn many_tenants_and_a_long_epoch_do_not_look_like_a_hung_shaper() {
    let home = Home::new();
    let tenants = (0..16).map(|n| format!("[tenant.t{n}]\naddress = '127.0.0.1'\nport = 0\nmemory = '4M'\n"));
    let shaper = "[shaper]\nspin = false\nrealtime = false\nepoch = '200ms'\n";
    fs::write(home.path("shaper.toml"), shaper.to_owned() + &tenants.collect::<String>()).unwrap();
    let _supervisor = home.supervise(RUN);
    let pid = status(&home)["pid"].as_u64().unwrap();
    // This waits its turn behind that report.
    let added = home.run("tenant add late --address 127.0.0.1 --port 0 --memory 4M --config shaper.toml");
    assert!(added.status.success(), "{added:?}");
    assert_eq!(status(&home)["pid"], pid);
}
