//! The planner cannot name a region: it depends on no crate that exports one.

use std::process::Command;

use serde_json::Value;

/// The crates that a package's library or build script depends on, for any target and with any feature.
fn dependencies(package: &str) -> Vec<String> {
    let output = Command::new(env!("CARGO"))
        .args(["metadata", "--format-version=1", "--no-deps", "--offline"])
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let metadata: Value = serde_json::from_slice(&output.stdout).unwrap();
    let package = metadata["packages"].as_array().unwrap().iter().find(|p| p["name"] == package).unwrap();
    let shipped = package["dependencies"].as_array().unwrap().iter().filter(|d| d["kind"] != "dev");
    shipped.map(|dependency| dependency["name"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn the_planner_depends_on_no_crate_that_can_name_a_region() {
    let advice = "take ABI types through pacer-vocabulary, and add no crate that reaches a secret or a clock";
    assert_eq!(dependencies("pacer-plan"), ["pacer-cpu", "pacer-vocabulary", "slab"], "{advice}");
    assert_eq!(dependencies("pacer-cpu"), [""; 0], "{advice}");
}

#[test]
fn the_vocabulary_exports_only_types_that_hold_public_values() {
    const ALLOWED: &str = "Calls Class Exchange Name Release Schedule Steady Ending Leak Ledger Traffic absence_bits \
                           code_bits ClassOptions Phases Congestion LeakBudget Limit Policy share_left MICROS MILLIS Nanos SECONDS";
    let lines = include_str!("../vocabulary/src/lib.rs").lines();
    for line in lines.filter(|line| !line.is_empty() && !line.starts_with("//") && *line != "#![no_std]") {
        let names = line.strip_prefix("pub use pacer_abi::{").and_then(|rest| rest.strip_suffix("};"));
        for name in names.unwrap_or_else(|| panic!("this is not a list of re-exports: {line}")).split(", ") {
            assert!(
                ALLOWED.split(' ').any(|allowed| allowed == name),
                "allow {name} here only if it can hold no region, payload or key"
            );
        }
    }
}
