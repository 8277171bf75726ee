//! OpenSSH's `ssh` and `scp`, with `pacer connect --stdio` as their ProxyCommand.

use std::fs;
use std::net::{Ipv4Addr, TcpStream};
use std::path::Path;

use anyhow::{Result, ensure};
use pacer_build::tools::{SCP, SSH, SSH_KEYGEN, SSHD};
use pacer_rig::netns::Link;
use pacer_rig::pacer::Pacer;
use pacer_rig::process::{CommandExt, Process};
use pacer_rig::recipe::Recipe;
use pacer_rig::scratch::Scratch;

use super::row::{Leaks, Row, measure};
use super::{Mode, Service};

pub(super) const SERVICE: Service = Service {
    name: "ssh",
    claim: "ssh runs a command, and scp copies a file there and back",
    tools: &[SCP, SSH, SSHD, SSH_KEYGEN],
    run,
};

/// Where sshd also listens, for the runs without Pacer.
const PLAIN_PORT: u16 = 2222;

/// Nothing of the user's own: no agent, key or list of hosts.
const CLIENT_SETTINGS: &str = "
Host *
    BatchMode yes
    HostKeyAlias pacer
    IdentitiesOnly yes
    IdentityAgent none
    IdentityFile user
    UserKnownHostsFile known_hosts
";

fn run(pacer: &Pacer, mode: Mode) -> Result<Vec<Row>> {
    let (rounds, megabytes) = if mode == Mode::Short { (1, 1) } else { (3, 4) };
    Scratch::with(|scratch| {
        let (link, recipe) = (mode.link()?, Recipe::open("ssh", pacer, scratch)?);
        recipe.run(&link.server, "pacer init")?;
        let home = scratch.path("home");
        let _sshd = start_sshd(scratch, &link, &recipe.dir, &home)?;
        let serve = recipe.start(&link.server, "pacer serve")?;
        recipe.run(&link.client, "pacer doctor")?;

        let mut file = vec![0; megabytes * 1_000_000];
        fastrand::Rng::with_seed(1).fill(&mut file);
        fs::write(recipe.dir.join("report.pdf"), &file)?;
        let log_in = || {
            let answer = recipe.run(&link.client, "pacer uname")?;
            ensure!(answer == "Linux\n", "uname printed {answer:?}");
            Ok(())
        };
        let copy = || {
            recipe.run(&link.client, "report.pdf pacer-copy:")?;
            recipe.run(&link.client, "copy.pdf")?;
            for path in [home.join("report.pdf"), recipe.dir.join("copy.pdf")] {
                ensure!(fs::read(&path)? == file, "{} differs from the original", path.display());
                fs::remove_file(path)?;
            }
            Ok(())
        };

        let config = recipe.dir.join("ssh_config");
        let shaped = fs::read_to_string(&config)?;
        let plain = format!("HostName {}\nPort {PLAIN_PORT}\n", Link::SERVER_V4);
        let compare = |name: String, work: &dyn Fn() -> Result<()>| -> Result<Row> {
            let with = |hosts: &str| {
                fs::write(&config, format!("{hosts}{CLIENT_SETTINGS}"))?;
                measure(&link, rounds, |_| work())
            };
            let (plain, before) = (with(&plain)?, Leaks::of([&serve])?);
            // Each client's ledger ends with its session.
            let (shaped, leaks) = (with(&shaped)?, Leaks::of([&serve])?.since(before));
            ensure!(leaks.bits == 0, "{name} cost {} bits in the server's ledger", leaks.bits);
            Ok(Row::new(name, plain, shaped, leaks))
        };
        Ok(vec![
            compare("ssh: a login and a command".into(), &log_in)?,
            compare(format!("scp: {megabytes} MB there and back"), &copy)?,
        ])
    })
}

/// Makes keys in `dir`, and starts an sshd that takes only those. Copies go to `home`.
fn start_sshd(scratch: &Scratch, link: &Link, dir: &Path, home: &Path) -> Result<Process> {
    for name in ["host", "user"] {
        SSH_KEYGEN.command().args(["-q", "-t", "ed25519", "-N", "", "-f"]).arg(dir.join(name)).read()?;
    }
    fs::write(dir.join("known_hosts"), format!("pacer {}", fs::read_to_string(dir.join("host.pub"))?))?;
    fs::create_dir(home)?;
    // sshd confines its unprivileged half to this directory, which Debian makes only when it starts the service.
    fs::create_dir_all("/run/sshd")?;

    let mut command = link.server.enter(&SSHD.command());
    command.args(["-D", "-e", "-f"]).arg(dir.join("loopback.conf")).arg("-h").arg(dir.join("host"));
    for setting in [
        &format!("ListenAddress {}:{PLAIN_PORT}", Link::SERVER_V4),
        &format!("AuthorizedKeysFile {}", dir.join("user.pub").display()),
        &format!("Subsystem sftp internal-sftp -d {}", home.display()),
        "AuthenticationMethods publickey",
        "PidFile none",
        "StrictModes no",
    ] {
        command.args(["-o", setting]);
    }
    let mut sshd = Process::spawn(scratch, "sshd", &mut command)?;
    sshd.wait_for("sshd", |_| Ok(link.server.open(|| TcpStream::connect((Ipv4Addr::LOCALHOST, 22))).ok()))?;
    Ok(sshd)
}
