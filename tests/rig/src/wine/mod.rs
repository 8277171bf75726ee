//! Running Windows programs on one of a rig's hosts.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use pacer_build::tools::{MINGW_GCC, WINE, WINESERVER};
use pacer_build::{cache, workspace};

use crate::netns::Namespace;
use crate::process::{CommandExt, Process};
use crate::scratch::Scratch;

/// No log, no display, and no offer to download .NET or a browser.
const SETTINGS: [(&str, &str); 2] =
    [("WINEDEBUG", "-all"), ("WINEDLLOVERRIDES", "mscoree,mshtml,winemenubuilder.exe,winex11.drv=")];

/// Wine ignores the priorities that threads ask for. This keeps other tests from delaying its programs.
const NICE: &str = "-15";

/// A Windows machine of its own. Wine's server makes its programs' sockets, so they are all on the server's host.
pub struct Wine<'a> {
    scratch: &'a Scratch,
    prefix: PathBuf,
    server: Process,
}

impl<'a> Wine<'a> {
    /// Installs Wine's files in the cache, unless they are there, and returns their directory.
    pub fn install() -> Result<PathBuf> {
        let home = cache::dir("wine")?;
        let version = WINE.command().envs(SETTINGS).arg("--version").read()?;
        let (_lock, dir) =
            (cache::lock(&home)?, home.join(version.split_whitespace().next().unwrap_or("wine")));
        cache::once(&dir, |draft| {
            let host = Namespace::new()?;
            let mut wineboot = host.enter(WINE.command().args(["wineboot", "--init"]));
            wineboot.envs(SETTINGS).env("WINEPREFIX", draft).read()?;
            WINESERVER.command().env("WINEPREFIX", draft).arg("--wait").run()?;
            let mut gcc = MINGW_GCC.command();
            gcc.args(["-shared", "-Wall", "-Werror", "-o"])
                .arg(draft.join("drive_c/windows/system32/bcryptprimitives.dll"));
            gcc.arg(workspace::root().join("tests/rig/src/wine/process_prng.c")).run()
        })?;
        Ok(dir)
    }

    /// Boots a machine on `host`. It shares only its system's files with others.
    pub fn boot(scratch: &'a Scratch, host: &Namespace) -> Result<Self> {
        let (installed, prefix) = (Self::install()?, scratch.path("wine"));
        fs::create_dir_all(prefix.join("drive_c"))?;
        symlink(installed.join("drive_c/windows"), prefix.join("drive_c/windows"))?;
        for name in ["system.reg", "user.reg", "userdef.reg", ".update-timestamp"] {
            fs::copy(installed.join(name), prefix.join(name))?;
        }
        // Signal 0 only asks whether there is a server.
        let has_server = || {
            WINESERVER.command().env("WINEPREFIX", &prefix).arg("--kill=0").status().map(|it| it.success())
        };
        // In Debian's Wine the first command to see a prefix names its socket, and two at once can choose different names.
        has_server()?;
        let mut server = host.enter(Command::new("nice").args(["-n", NICE]));
        server.arg(WINESERVER.path()?).args(["--foreground", "--persistent"]);
        let mut server = Process::spawn(scratch, "wineserver", server.env("WINEPREFIX", &prefix))?;
        // A program that finds no server starts one, on its own host.
        server.wait_for("Wine's server", |_| Ok(has_server()?.then_some(())))?;
        let wine = Self { scratch, prefix, server };
        // The first program starts the system's services, which would keep a pipe from it open for ever.
        let mut first = host.enter(Command::new(wine.wrap("cmd".as_ref())?).args(["/c", "exit"]));
        Process::spawn(scratch, "wine", &mut first)?.wait()?;
        Ok(wine)
    }

    /// A script that becomes `program` on this machine. Paths keep their meaning, as those of the drive Z.
    pub fn wrap(&self, program: &Path) -> Result<PathBuf> {
        let quote = |path: &Path| format!("'{}'", path.display().to_string().replace('\'', r"'\''"));
        let settings: String = SETTINGS.iter().map(|(name, value)| format!("{name}={value} ")).collect();
        let [prefix, wine, program] = [&self.prefix, &WINE.path()?, program].map(quote);
        let script =
            format!("#!/bin/sh\n{settings}WINEPREFIX={prefix} exec nice -n {NICE} {wine} {program} \"$@\"\n");
        let script = self.scratch.write("wine.sh", script)?;
        fs::set_permissions(&script, Permissions::from_mode(0o755))?;
        Ok(script)
    }
}

impl Drop for Wine<'_> {
    /// At SIGINT, the server ends its programs and then itself.
    fn drop(&mut self) {
        let ended = crate::process::signal(self.server.id(), nix::sys::signal::Signal::SIGINT)
            .and_then(|()| self.server.wait());
        if let Err(error) = ended {
            eprintln!("cannot stop Wine: {error}");
        }
    }
}
