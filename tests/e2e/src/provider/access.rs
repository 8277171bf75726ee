//! Who may use the sockets of a supervisor that has no privilege itself.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::process::Command;

use anyhow::{Result, ensure};
use pacer_rig::pacer::{NO_REALTIME, Pacer};
use pacer_rig::process::{CommandExt, Process};
use pacer_rig::scratch::Scratch;

/// Users, each with a group of the same number, and two more groups. None needs a name.
const SHAPER: u32 = 61_000;
const ALICE: u32 = 61_001;
const STRANGER: u32 = 61_002;
const ADMINS: u32 = 61_010;
const BOBS: u32 = 61_011;

pub(super) fn sockets(pacer: &Pacer, scratch: &Scratch) -> Result<()> {
    // These users may not be able to reach the build directory.
    let home = scratch.path("home");
    fs::create_dir(&home)?;
    fs::set_permissions(home.join(".."), Permissions::from_mode(0o711))?;
    fs::copy(pacer.path(), home.join("pacer"))?;
    chown(&home, Some(SHAPER), None)?;
    let config = format!("admin_group = {ADMINS}\n[shaper]\n{NO_REALTIME}");
    fs::write(home.join("shaper.toml"), config)?;
    let key = fs::read(pacer.keygen(scratch)?)?;
    for user in [ALICE, STRANGER] {
        let path = home.join(format!("{user}.key"));
        fs::write(&path, &key)?;
        fs::set_permissions(&path, Permissions::from_mode(0o600))?;
        chown(&path, Some(user), None)?;
    }
    let run_as = |user: u32, extra_group: u32, line: &str| {
        let mut command = Command::new("setpriv");
        command.args([
            format!("--reuid={user}"),
            format!("--regid={user}"),
            format!("--groups={extra_group}"),
        ]);
        command.arg("./pacer").args(line.split(' ')).current_dir(&home);
        command
    };
    let mut supervisor =
        Process::spawn(scratch, "shaper", &mut run_as(SHAPER, SHAPER, "shaper run --config shaper.toml"))?;
    supervisor.wait_for_line("ready")?;
    for tenant in [format!("alice --user {ALICE}"), format!("bob --group {BOBS}")] {
        run_as(STRANGER, ADMINS, &format!("tenant add {tenant} --run-dir run --address 127.0.0.1 --port 0"))
            .read()?;
    }

    let fails_with = |mut command: Command, words: &str| {
        let output = command.output()?;
        let message = String::from_utf8_lossy(&output.stderr);
        ensure!(
            !output.status.success() && message.contains(words),
            "{command:?} said {message:?}, not {words:?}"
        );
        Ok(())
    };
    // These tenants may not dial, which a guest learns only once it has its region.
    let join = |user, group, tenant: &str| {
        run_as(
            user,
            group,
            &format!("connect 127.0.0.1:9 --stdio --key {user}.key --shaper run/{tenant}.sock"),
        )
    };
    fails_with(join(ALICE, ALICE, "alice"), "`outward = true`")?;
    fails_with(join(STRANGER, BOBS, "bob"), "`outward = true`")?;
    let refusals = |guest: &str, admin: &str| {
        fails_with(join(ALICE, ALICE, "bob"), guest)?;
        fails_with(join(STRANGER, BOBS, "alice"), guest)?;
        fails_with(join(STRANGER, ADMINS, "alice"), guest)?;
        fails_with(run_as(ALICE, BOBS, "tenant remove bob --run-dir run"), admin)
    };
    refusals("the tenant's `user`", "run this as root")?;
    for socket in ["alice.sock", "bob.sock", "admin.socket"] {
        fs::set_permissions(home.join("run").join(socket), Permissions::from_mode(0o666))?;
    }
    refusals("hung up", "permission denied: only root")?;
    supervisor.stop()
}
