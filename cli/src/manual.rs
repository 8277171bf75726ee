//! `pacer manual`: man pages and shell completions, from the command's own definition.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Command;
use clap_complete::Shell;
use clap_mangen::Man;

/// Where each shell looks under a `share` directory.
const COMPLETIONS: [(Shell, &str); 3] = [
    (Shell::Bash, "bash-completion/completions/pacer"),
    (Shell::Zsh, "zsh/vendor-completions/_pacer"),
    (Shell::Fish, "fish/vendor_completions.d/pacer.fish"),
];

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A directory such as ~/.local/share or /usr/local/share
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
}

pub(crate) fn run(args: &Args, command: Command) -> Result<()> {
    let mut command = command.disable_help_subcommand(true);
    command.build();
    let pages = write_pages(&command, &args.out.join("man/man1"))?;
    for (shell, path) in COMPLETIONS {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut command, "pacer", &mut script);
        write(&args.out.join(path), &script)?;
    }
    let out = args.out.display();
    crate::output::print(&format!(
        "wrote {pages} man pages, and completions for bash, zsh and fish, under {out}\n"
    ))
}

/// Writes the page of a command and of each below it, and returns how many.
fn write_pages(command: &Command, directory: &Path) -> Result<usize> {
    let man = Man::new(command.clone()).source(concat!("Pacer ", env!("CARGO_PKG_VERSION")));
    let mut page = Vec::new();
    man.render(&mut page)?;
    write(&directory.join(man.get_filename()), &page)?;
    let mut below = command.get_subcommands().filter(|command| !command.is_hide_set());
    below.try_fold(1, |pages, command| Ok(pages + write_pages(command, directory)?))
}

fn write(path: &Path, contents: &[u8]) -> Result<()> {
    (path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(path, contents)))
        .with_context(|| format!("cannot write {}", path.display()))
}
