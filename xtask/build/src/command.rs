//! Running a command to completion.

use std::process::Command;

use anyhow::{Context, Result, ensure};

/// Running a command to its end, where any status but success is an error.
pub trait CommandExt {
    /// Its output goes to ours.
    fn run(&mut self) -> Result<()>;
    /// Returns its standard output. The error quotes what it printed.
    fn read(&mut self) -> Result<String>;
}

impl CommandExt for Command {
    fn run(&mut self) -> Result<()> {
        let status = self.status().with_context(|| format!("cannot run `{}`", describe(self)))?;
        ensure!(status.success(), "`{}` failed ({status})", describe(self));
        Ok(())
    }

    fn read(&mut self) -> Result<String> {
        let output = self.output().with_context(|| format!("cannot run `{}`", describe(self)))?;
        let (stdout, stderr) =
            (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
        let complaint = if stderr.is_empty() { stdout.trim() } else { stderr.trim() };
        ensure!(output.status.success(), "`{}` failed ({}): {complaint}", describe(self), output.status);
        Ok(stdout.into_owned())
    }
}

/// The program and its arguments, for an error message.
pub fn describe(command: &Command) -> String {
    let words = [command.get_program()].into_iter().chain(command.get_args());
    words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ")
}
