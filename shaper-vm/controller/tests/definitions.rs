//! The chart's CustomResourceDefinitions are those of the Rust types.

use std::process::Command;

#[test]
fn the_chart_has_what_the_types_define() {
    let printed = Command::new(env!("CARGO_BIN_EXE_pacer-controller")).arg("crds").output().unwrap().stdout;
    assert!(
        printed == include_bytes!("../../../packaging/helm/pacer/files/crds.yaml"),
        "run: cargo run --bin pacer-controller crds > packaging/helm/pacer/files/crds.yaml"
    );
}
