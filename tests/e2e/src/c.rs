//! The C interface of fixed-time sections: its linter, its contract and its example.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use pacer_build::tools::{self, CPPCHECK, GCC};
use pacer_build::workspace;
use pacer_rig::process::CommandExt;
use pacer_rig::runner::{BUILD_TIME_LIMIT, Group, Suite, Test};
use pacer_rig::scratch::Scratch;

const INCLUDE: &str = "shaper-vm/fixed-time/include";
const CONTRACT: &str = "shaper-vm/fixed-time/tests/contract.c";
const EXAMPLE: &str = "shaper-vm/fixed-time/examples/password.c";

/// `cargo xtask test c`.
pub const SUITE: Suite =
    Suite { name: "c", about: "The C interface of fixed-time sections", require, groups };

fn require() -> Result<()> {
    tools::require(&[CPPCHECK, GCC])
}

fn groups() -> Vec<Group> {
    vec![Group::serial([
        Test::new("c: cppcheck", || cppcheck(INCLUDE, &[CONTRACT, EXAMPLE])),
        Test::new("c: fixed-time sections keep the header's promises", || Scratch::with(contract))
            .time_limit(BUILD_TIME_LIMIT),
        Test::new("c: the example checks a password", || Scratch::with(example)).time_limit(BUILD_TIME_LIMIT),
    ])]
}

fn contract(scratch: &Scratch) -> Result<()> {
    Command::new(compile(scratch, CONTRACT)?).run()
}

fn example(scratch: &Scratch) -> Result<()> {
    let program = compile(scratch, EXAMPLE)?;
    for (guess, expected) in [("open sesame", "right"), ("open barley", "wrong")] {
        let answer = Command::new(&program).arg(guess).read()?;
        ensure!(answer.trim() == expected, "{guess:?} was {answer:?}");
    }
    Ok(())
}

fn compile(scratch: &Scratch, source: &str) -> Result<PathBuf> {
    workspace::cargo()
        .args(["rustc", "--quiet", "-p", "pacer-fixed-time", "--crate-type", "staticlib"])
        .run()?;
    let (library, program) =
        (workspace::target_dir()?.join("debug/libpacer_fixed_time.a"), scratch.path("program"));
    gcc(INCLUDE, source, &program).arg("-Wl,--gc-sections").arg(library).run()?;
    Ok(program)
}

/// Paths are from the top of the checkout, here and in [`gcc`].
pub(super) fn cppcheck(include: &str, sources: &[&str]) -> Result<()> {
    let mut cppcheck = CPPCHECK.command();
    cppcheck.args(["--quiet", "--error-exitcode=1", "--enable=warning,portability", "-I", include]);
    cppcheck.args(sources).current_dir(workspace::root()).run()
}

pub(super) fn gcc(include: &str, source: &str, program: &Path) -> Command {
    let mut gcc = GCC.command();
    gcc.args(["-O2", "-Wall", "-Wextra", "-Werror", "-I", include, source, "-o"]).arg(program);
    gcc.current_dir(workspace::root());
    gcc
}
