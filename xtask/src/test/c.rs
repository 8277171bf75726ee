//! The C interface of fixed-time sections: its linter, its contract and its example.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use super::Tally;
use crate::support::process::CommandExt;
use crate::support::scratch::Scratch;
use crate::support::tools::{self, CPPCHECK, GCC};
use crate::support::workspace;

const INCLUDE: &str = "shaper-vm/fixed-time/include";
const CONTRACT: &str = "shaper-vm/fixed-time/tests/contract.c";
const EXAMPLE: &str = "shaper-vm/fixed-time/examples/password.c";

pub(super) fn require() -> Result<()> {
    tools::require(&[CPPCHECK, GCC])
}

pub(super) fn run(tally: &mut Tally) {
    tally.check("c: cppcheck", || cppcheck(INCLUDE, &[CONTRACT, EXAMPLE]));
    tally.check("c: fixed-time sections keep the header's promises", || {
        Scratch::with(|scratch| Command::new(compile(scratch, CONTRACT)?).run())
    });
    tally.check("c: the example checks a password", || {
        Scratch::with(|scratch| {
            let program = compile(scratch, EXAMPLE)?;
            for (guess, expected) in [("open sesame", "right"), ("open barley", "wrong")] {
                let answer = Command::new(&program).arg(guess).read()?;
                ensure!(answer.trim() == expected, "{guess:?} was {answer:?}");
            }
            Ok(())
        })
    });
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
