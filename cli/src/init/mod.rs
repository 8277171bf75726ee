//! `pacer init`: writes the files for a kind of service, and prints the commands that use them.

mod preset;
#[cfg(test)]
mod tests;

use std::fs::{self, DirBuilder, File};
use std::io::Write;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use pacer_user::key;

use self::preset::{KEY, Plan, Preset};
use pacer_proxy::Address;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The kind of service
    #[arg(long, value_enum, ignore_case = true)]
    preset: Preset,
    /// The directory to write in, which is made if need be; no file is ever replaced
    #[arg(value_name = "DIR", default_value = ".")]
    dir: PathBuf,
    /// The UDP address at which clients will reach `pacer serve`
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:7443", value_parser = address)]
    server: Address,
    /// The TCP address of the service [default: 127.0.0.1:8080, with port 22 for ssh and 5432 for database]
    #[arg(long, value_name = "HOST:PORT", value_parser = address)]
    to: Option<Address>,
}

/// These addresses are not resolved here, but written into commands and files.
fn address(text: &str) -> Result<Address, &'static str> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || ".-_:[]%".contains(c);
    if text.starts_with('-') || !text.chars().all(is_plain) {
        return Err("the host is neither a name nor an IP address");
    }
    text.parse()
}

pub(crate) fn run(args: &Args) -> Result<()> {
    crate::output::print(&init(args)?)
}

/// Writes the files, and returns what to tell the user.
fn init(args: &Args) -> Result<String> {
    let backend =
        args.to.clone().map_or_else(|| args.preset.backend().parse(), Ok).map_err(|e| anyhow!("{e}"))?;
    let plan = args.preset.plan(&args.server, &backend)?;
    let names: Vec<_> = plan.files.iter().map(|(name, _)| *name).chain([KEY]).collect();
    for path in names.iter().map(|name| args.dir.join(name)) {
        ensure!(
            path.symlink_metadata().is_err(),
            "{} already exists, so nothing was written; name another directory",
            path.display()
        );
    }
    write(&args.dir, &plan)?;

    let lines = |commands: &[String]| commands.iter().map(|line| format!("    {line}\n")).collect::<String>();
    let mut on_server = plan.on_server;
    if args.dir != Path::new(".") {
        // The dot keeps a name that starts with a dash from being an option.
        let dir = Path::new(".").join(&args.dir);
        on_server.insert(0, format!("cd {}", shlex::try_quote(&dir.to_string_lossy())?));
    }
    Ok(format!(
        "Wrote {}.\n\nOn the server, with the service listening on {backend} alone:\n{}\n\
         On the client, with a private copy of {}:\n{}",
        names.join(", "),
        lines(&on_server),
        names[1..].join(" and "),
        lines(&plan.on_client),
    ))
}

fn write(dir: &Path, plan: &Plan) -> Result<()> {
    let keys = dir.join("keys");
    (fs::create_dir_all(dir).and_then(|()| DirBuilder::new().recursive(true).mode(0o700).create(&keys)))
        .with_context(|| format!("cannot make the directory {}", keys.display()))?;
    for (name, text) in &plan.files {
        let path = dir.join(name);
        (File::create_new(&path).and_then(|mut file| file.write_all(text.as_bytes())))
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(key::save(dir.join(KEY), &key::generate()?)?)
}
