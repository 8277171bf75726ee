//! Following a page of `docs/guide/recipes` to the letter, so that what it says stays true.
//!
//! A recipe's addresses are those of a [`Link`](super::netns::Link), and its hosts are new, so its commands need
//! no change. A fenced block that is not `sh`, and whose first line is `# NAME`, is a file.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, bail};
use pacer_build::workspace;

use crate::netns::Namespace;
use crate::pacer::{Endpoint, Pacer};
use crate::process::CommandExt;
use crate::scratch::Scratch;

/// The commands of one page, and a directory with its files.
pub struct Recipe<'a> {
    /// The directory that its commands run in.
    pub dir: PathBuf,
    page: String,
    /// Where its commands look for programs, before the `PATH`.
    pub programs: Vec<PathBuf>,
    commands: Vec<String>,
    pacer: &'a Pacer,
    scratch: &'a Scratch,
}

impl<'a> Recipe<'a> {
    /// Reads `docs/guide/recipes/NAME.md`, and writes its files into a new directory.
    pub fn open(name: &'static str, pacer: &'a Pacer, scratch: &'a Scratch) -> Result<Self> {
        Self::open_page(format!("docs/guide/recipes/{name}.md"), pacer, scratch)
    }

    /// Like [`Self::open`], for any page of the checkout.
    pub fn open_page(page: String, pacer: &'a Pacer, scratch: &'a Scratch) -> Result<Self> {
        let text = fs::read_to_string(workspace::root().join(&page))
            .with_context(|| format!("cannot read {page}"))?;
        let (dir, mut commands) = (scratch.path("recipe"), Vec::new());
        fs::create_dir(&dir)?;
        for block in text.split("```").skip(1).step_by(2) {
            let (language, body) = block.split_once('\n').unwrap_or_default();
            if language == "sh" {
                let joined = body.replace("\\\n", " ");
                let lines = joined.lines().map(|line| line.split(" # ").next().unwrap_or_default());
                commands.extend(lines.map(|line| line.trim().trim_end_matches(" &").to_owned()));
            } else if let Some(file) = body.lines().next().and_then(|line| line.strip_prefix("# ")) {
                fs::write(dir.join(file), body)?;
            }
        }
        let programs = pacer.path().parent().map(PathBuf::from).into_iter().collect();
        Ok(Self { dir, page, programs, commands, pacer, scratch })
    }

    /// The recipe's one command that contains `text`, for `host`. Arguments added to it go at its end.
    pub fn command(&self, host: &Namespace, text: &str) -> Result<Command> {
        let found: Vec<_> = self.commands.iter().filter(|command| command.contains(text)).collect();
        let [line] = found[..] else { bail!("{} commands in {} contain {text:?}", found.len(), self.page) };
        let path = env::var_os("PATH").unwrap_or_default();
        let path = env::join_paths(self.programs.iter().cloned().chain(env::split_paths(&path)))?;
        let mut command = host.enter(Command::new("sh").args(["-c", &format!("exec {line} \"$@\""), "sh"]));
        command.current_dir(&self.dir).env("PATH", path);
        Ok(command)
    }

    /// Runs a command to its end, and returns what it printed.
    pub fn run(&self, host: &Namespace, text: &str) -> Result<String> {
        self.command(host, text)?.read()
    }

    /// Starts a `pacer serve` or a `pacer connect`.
    pub fn start(&self, host: &Namespace, text: &str) -> Result<Endpoint> {
        let name = text.replace(|c: char| !c.is_ascii_alphanumeric(), "-");
        self.pacer.start(self.scratch, &name, &mut self.command(host, text)?)
    }
}
