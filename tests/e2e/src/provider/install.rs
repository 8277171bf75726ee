//! `pacer` as its users get it: from the Debian package, and from `cargo install`.

use std::fs;
use std::net::{TcpListener, TcpStream};
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use pacer_build::package::{self, UNITS};
use pacer_build::tools::{DPKG, GIT, SYSTEMD_ANALYZE, SYSTEMD_SYSUSERS};
use pacer_build::{cache, workspace};
use pacer_rig::http::{self, Page};
use pacer_rig::netns::Namespace;
use pacer_rig::pacer::{NO_REALTIME, Pacer};
use pacer_rig::process::{CommandExt, Process, TIMEOUT};
use pacer_rig::scratch::Scratch;
use pacer_rig::tcp::ANY_PORT;

const PAGE: Page = Page::new("/page", 20_000, 0);
const CLASS: &str = "[class.default]\nsteady = true\nspacing = '5ms'\n";

/// A directory that stands for a host's `/`.
struct Root(PathBuf);

impl Root {
    fn install(pacer: &Pacer, scratch: &Scratch) -> Result<Self> {
        let root = Self(scratch.path("root"));
        for dir in ["etc", "var/lib/dpkg"] {
            fs::create_dir_all(root.0.join(dir))?;
        }
        let deb = package::command_package(pacer.path(), &root.0)?;
        root.dpkg().args(["--force-depends", "--path-include=*", "--install"]).arg(deb).read()?;
        Ok(root)
    }

    fn dpkg(&self) -> Command {
        let mut dpkg = DPKG.command();
        dpkg.arg(format!("--root={}", self.0.display()))
            .args(["--log=/dev/null", "--force-script-chrootless"]);
        dpkg
    }

    /// Moves the package's paths in a text into this root.
    fn relocate(&self, text: &str) -> String {
        let paths = ["/usr/bin/pacer", "/etc/pacer", "/run/pacer", "/var/lib/pacer"];
        paths
            .iter()
            .fold(text.into(), |text, path| text.replace(path, &format!("{}{path}", self.0.display())))
    }

    /// A user's number, and its group's.
    fn ids(&self, user: &str) -> Result<(String, String)> {
        let users = fs::read_to_string(self.0.join("etc/passwd"))?;
        let ids = users.lines().find_map(|line| {
            let mut fields = line.strip_prefix(user)?.strip_prefix(":x:")?.split(':');
            Some((fields.next()?.into(), fields.next()?.into()))
        });
        ids.with_context(|| format!("there is no user {user}"))
    }

    fn create_dir_for(&self, user: &str, dir: &str) -> Result<()> {
        fs::create_dir_all(self.0.join(dir))?;
        Command::new("chown").args(["--recursive", &self.ids(user)?.0]).arg(self.0.join(dir)).run()
    }

    /// The command in one setting of a unit, for the instance `alice` and as the unit's user.
    fn exec(&self, unit: &str, setting: &str, options: &str) -> Result<Command> {
        let text = fs::read_to_string(self.0.join("lib/systemd/system").join(unit))?;
        let text =
            self.relocate(&text.replace("\\\n", " ").replace("%i", "alice").replace("$OPTIONS", options));
        let value = |name: &str| {
            let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('='));
            value.with_context(|| format!("{unit} has no {name}"))
        };
        let ((uid, gid), mut command) = (self.ids(value("User")?)?, Command::new("setpriv"));
        command.args(["--reuid", &uid, "--regid", &gid, "--clear-groups"]);
        command.args(value(setting)?.trim_start_matches('-').split_whitespace());
        Ok(command)
    }

    /// systemd only warns about most mistakes, so any output is a failure.
    fn verify(&self, units: &[String]) -> Result<()> {
        let mut command = SYSTEMD_ANALYZE.command();
        command.arg(format!("--root={}", self.0.display())).args(["verify", "--man=no", "--"]).args(units);
        let output = command.output()?;
        let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        ensure!(output.status.success() && said.is_empty(), "systemd-analyze ({}): {said}", output.status);
        Ok(())
    }
}

pub(super) fn package(pacer: &Pacer, scratch: &Scratch) -> Result<()> {
    let root = Root::install(pacer, scratch)?;
    check_manual(&root, &[])?;
    Command::new("bash").arg("-n").arg(root.0.join("usr/share/bash-completion/completions/pacer")).run()?;
    check_units(&root)?;
    follow_units(&root, scratch)?;

    root.dpkg().args(["--remove", "pacer"]).read()?;
    let exists = |path| root.0.join(path).exists();
    ensure!(
        !exists("usr/bin/pacer") && exists("etc/pacer/shaper.toml"),
        "removal must keep only the settings"
    );
    root.dpkg().args(["--purge", "pacer"]).read()?;
    ensure!(!exists("etc/pacer/shaper.toml") && exists("var/lib/pacer"), "a purge must keep only the state");
    Ok(())
}

/// Each subcommand that the help lists has a man page.
fn check_manual(root: &Root, words: &[&str]) -> Result<()> {
    let page = format!("usr/share/man/man1/{}.1.gz", [&["pacer"], words].concat().join("-"));
    ensure!(root.0.join(&page).is_file(), "the package has no {page}");
    let help = Command::new(root.0.join("usr/bin/pacer")).args(words).arg("-h").read()?;
    let listed =
        help.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
    let names: Vec<_> = listed.filter_map(|line| line.split_whitespace().next()).collect();
    ensure!(!words.is_empty() || names.contains(&"serve"), "cannot find the subcommands in: {help}");
    names
        .iter()
        .filter(|name| **name != "help")
        .try_for_each(|name| check_manual(root, &[words, &[name]].concat()))
}

fn check_units(root: &Root) -> Result<()> {
    // What the units need of the rest of a host.
    let units = root.0.join("lib/systemd/system");
    for target in ["sysinit", "basic", "shutdown"].map(|name| format!("{name}.target")) {
        fs::copy(Path::new("/lib/systemd/system").join(&target), units.join(target))?;
    }

    let drop_ins = units.join("pacer-shaper.service.d");
    fs::create_dir(&drop_ins)?;
    fs::copy(root.0.join("usr/share/pacer/xdp.conf"), drop_ins.join("xdp.conf"))?;

    let instances = |name| UNITS.map(|unit| unit.replace('@', &format!("@{name}")));
    for name in ["alice", "_--_", "0000000000000000000000000"] {
        root.verify(&instances(name))?;
    }
    for unit in UNITS {
        let text = fs::read_to_string(units.join(unit))?;
        fs::write(units.join(unit), text.replace("ProtectSystem=", "ProtectSistem="))?;
        ensure!(
            root.verify(&instances("alice")).is_err(),
            "systemd-analyze accepts a misspelt setting in {unit}"
        );
        fs::write(units.join(unit), text)?;
    }
    Ok(())
}

/// Does what `docs/operate/provider.md` says and what systemd would, but without its sandbox.
fn follow_units(root: &Root, scratch: &Scratch) -> Result<()> {
    let [shaper, serve, connect] = UNITS;
    let (host, config) = (Namespace::new()?, root.0.join("etc/pacer/shaper.toml"));
    fs::write(&config, root.relocate(&fs::read_to_string(&config)?) + "[shaper]\n" + NO_REALTIME)?;
    root.create_dir_for("pacer", "var/lib/pacer")?;
    let notices = root.0.join("run/pacer/notify");
    let manager = UnixDatagram::bind(&notices)?;
    Command::new("chmod").arg("a+w").arg(&notices).run()?;
    let mut run = host.enter(&root.exec(shaper, "ExecStart", "")?);
    let mut supervisor = Process::spawn(scratch, "shaper", run.env("NOTIFY_SOCKET", notices))?;
    let mut notice = [0; 8];
    manager.set_read_timeout(Some(TIMEOUT))?;
    manager.recv(&mut notice).context("the shaper told systemd nothing")?;
    ensure!(&notice == b"READY=1\n", "the shaper told systemd {notice:?}");

    let pacer = || Command::new(root.0.join("usr/bin/pacer"));
    let mut sysusers = SYSTEMD_SYSUSERS.command();
    sysusers.arg(format!("--root={}", root.0.display())).args(["--inline", "u pacer-alice -"]).read()?;
    let mut add = pacer();
    add.args(["tenant", "add", "alice", "--address", "127.0.0.1", "--user", &root.ids("pacer-alice")?.0]);
    add.arg("--config").arg(&config).read()?;
    let (server_files, client_files) =
        (root.0.join("etc/pacer/serve/alice"), root.0.join("etc/pacer/connect/alice"));
    fs::create_dir_all(server_files.join("keys"))?;
    fs::create_dir_all(&client_files)?;
    fs::write(server_files.join("classes.toml"), CLASS)?;
    pacer().args(["keygen", "--out"]).arg(server_files.join("keys/first.key")).read()?;
    fs::copy(server_files.join("keys/first.key"), client_files.join("client.key"))?;
    for dir in ["etc/pacer/serve", "etc/pacer/connect", "run/pacer-serve", "run/pacer-connect"] {
        root.create_dir_for("pacer-alice", &format!("{dir}/alice"))?;
    }

    let origin = http::serve(host.open(|| TcpListener::bind(ANY_PORT))?, &[PAGE])?;
    let start = |name, unit, options: &str| {
        let mut process =
            Process::spawn(scratch, name, &mut host.enter(&root.exec(unit, "ExecStart", options)?))?;
        process.wait_for_line("listening on ").and(Ok(process))
    };
    let _server = start("serve", serve, &format!("--to {}", origin.address))?;
    let client = start("connect", connect, "127.0.0.1:7443 --listen 127.0.0.1:9000")?;
    for unit in [shaper, serve] {
        root.exec(unit, "ExecReload", "")?.read()?;
        PAGE.fetch(host.open(|| TcpStream::connect("127.0.0.1:9000"))?)?;
    }
    // A drain would wait for its steady tunnel.
    drop(client);
    root.exec(shaper, "ExecStop", "")?.read()?;
    ensure!(supervisor.wait()?.success(), "systemd would take a drained shaper for a failed one");
    Ok(())
}

pub(super) fn from_git(_: &Pacer, scratch: &Scratch) -> Result<()> {
    let pacer = install_from_git()?;
    let (origin, key) = (http::serve_locally(&[PAGE])?, pacer.keygen(scratch)?);
    let server =
        pacer.serve_locally(scratch, origin.address, &key, &format!("{CLASS}[shaper]\n{NO_REALTIME}"))?;
    let client = pacer.start(scratch, "connect", &mut pacer.connect(server.address, &key))?;
    PAGE.fetch(TcpStream::connect(client.address)?)
}

/// Installs into the cache from a commit of the files as they are now, unless cargo finds that commit there. The
/// dependencies stay built and nothing is optimised, so this takes a fraction of a user's time.
pub(crate) fn install_from_git() -> Result<Pacer> {
    let cache = cache::dir("install")?;
    let _lock = cache::lock(&cache)?;
    let repository = cache.join("pacer.git");
    let commit = snapshot(&repository)?;
    // Cargo would take our crates from an earlier commit for fresh, so only those of others are kept.
    for entry in fs::read_dir(cache.join("target/debug/.fingerprint")).into_iter().flatten() {
        let entry = entry?;
        if entry.file_name().to_string_lossy().starts_with("pacer") {
            fs::remove_dir_all(entry.path())?;
        }
    }
    // The compiler takes only the time that the checks beside this one leave.
    let mut cargo = workspace::idle_cargo();
    cargo.current_dir(&cache).args(["install", "--quiet", "--locked", "--debug", "pacer", "--rev", &commit]);
    cargo.arg(format!("--git=file://{}", repository.display())).args([
        "--root=root",
        "--target-dir=target",
        "--config=profile.dev.opt-level=0",
        "--config=profile.dev.debug=false",
    ]);
    cargo.read()?;
    Ok(Pacer::at(cache.join("root/bin/pacer")))
}

/// Commits the checkout to another repository.
fn snapshot(repository: &Path) -> Result<String> {
    let git = |arguments: &[&str]| {
        let mut git = GIT.command();
        git.current_dir(workspace::root()).env("GIT_DIR", repository).env("GIT_WORK_TREE", workspace::root());
        git.env("GIT_INDEX_FILE", repository.join("index"));
        for role in ["AUTHOR", "COMMITTER"] {
            for (field, value) in [("NAME", "xtask"), ("EMAIL", ""), ("DATE", "@0 +0000")] {
                git.env(format!("GIT_{role}_{field}"), value);
            }
        }
        git.args(arguments).read().map(|output| output.trim().to_owned())
    };
    git(&["init", "--quiet"])?;
    git(&["add", "--all", "--", "."])?;
    let commit = git(&["commit-tree", "--no-gpg-sign", "-m", "Snapshot", &git(&["write-tree"])?])?;
    git(&["update-ref", "HEAD", &commit])?;
    Ok(commit)
}
