//! The short version of `cargo xtask bench masking --only caches`.

use std::process::Command;

use pacer_rig::process::CommandExt;

#[test]
fn cleansing_hides_which_table_a_section_read() -> anyhow::Result<()> {
    Command::new(env!("CARGO_BIN_EXE_pacer-bench")).arg("cache-check").run()
}
