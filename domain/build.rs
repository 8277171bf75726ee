//! Builds the QEMU plugin as a shared library, which the crate carries. Cargo has no stable way to depend on one.

use std::env::var_os;
use std::path::Path;
use std::process::Command;

const SOURCE: &str = "plugin/src/lib.rs";

fn main() {
    println!("cargo::rerun-if-changed={SOURCE}");
    let variable = |name| var_os(name).expect("cargo sets it");
    let mut rustc = Command::new(variable("RUSTC"));
    rustc.args([SOURCE, "--crate-name=plugin", "--crate-type=cdylib", "--edition=2024"]);
    rustc.args(["-Copt-level=s", "-Clto", "-Cpanic=abort", "-Cstrip=symbols"]);
    rustc.arg("--target").arg(variable("TARGET"));
    rustc.args(var_os("RUSTC_LINKER").map(|linker| format!("-Clinker={}", linker.display())));
    rustc.arg("-o").arg(Path::new(&variable("OUT_DIR")).join("plugin.so"));
    assert!(rustc.status().expect("rustc runs").success(), "cannot build the QEMU plugin");
}
