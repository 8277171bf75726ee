//! The hosted shaper under its unit.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::host::{Host, Version};

/// With a margin of a whole epoch, a shaper that has a packet for each epoch never sleeps.
const RESTLESS: &str = "core = 3\nmargin = \"40ms\"\n";
/// Of ten seconds. A thread that is throttled in each of them waits for twice as long, and one on its own core otherwise
/// only when the emulator delays the kernel's timer.
const THROTTLED: Duration = Duration::from_millis(250);
/// `ss` shows twice what a socket asked for.
const BUFFERS: &str = "ss --udp --all --memory --numeric 'sport = 7443'";

pub(super) fn install(host: &mut Host) -> Result<()> {
    set_up(host, Version::Today)?;
    host.doctor()?;
    check_buffers(host)?;
    ensure!(wait_while_busy(host)? < THROTTLED, "the kernel throttles the shaper");

    // A cap that the provider has chosen holds, but not in silence.
    host.run(
        "sysctl net.core.rmem_max=212992; systemctl stop pacer-connect@alice; systemctl restart pacer-shaper",
    )?;
    host.expect("journalctl --unit pacer-shaper", "caps socket buffers at 208 KiB")?;
    host.expect("pacer doctor --provider || true", "capped at 208 KiB")
}

/// The release is also the control, which shows that this host has the limits that [`install`] stays within.
pub(super) fn upgrade(host: &mut Host) -> Result<()> {
    set_up(host, Version::Released)?;
    host.expect(BUFFERS, "rb425984")?;
    ensure!(wait_while_busy(host)? > THROTTLED, "this kernel does not throttle the release's shaper");
    host.upgrade("true")?;
    check_buffers(host)
}

fn set_up(host: &mut Host, version: Version) -> Result<()> {
    host.install(version, RESTLESS)?;
    host.run("ip address add 192.0.2.7/24 dev lo")?;
    host.start_shaper()?;
    host.add_tenant()
}

fn check_buffers(host: &mut Host) -> Result<()> {
    host.expect(BUFFERS, "rb16777216")?;
    host.expect(BUFFERS, "tb16777216")
}

/// Fetches the page through a steady class, and returns how long the epoch thread waits for its core in the next ten
/// seconds.
fn wait_while_busy(host: &mut Host) -> Result<Duration> {
    host.append("/etc/pacer/serve/alice/classes.toml", "[class.busy]\nsteady = true\nspacing = \"10ms\"\n")?;
    host.run("systemctl reload pacer-serve@alice")?;
    host.run("sed -i 's/--listen/--class busy &/' /etc/pacer/connect/alice/options")?;
    host.run("systemctl restart pacer-connect@alice")?;
    host.fetch()?;
    let thread =
        host.run("ps -e -L -o tid=,psr=,comm= | awk '$2 == 3 && $3 == \"pacer-epoch\" { print $1 }'")?;
    let waited = format!("$(cut -d ' ' -f 2 /proc/{thread}/schedstat)");
    let waited = host.run(&format!("before={waited}; sleep 10; echo $(({waited} - before))"))?;
    let waited = Duration::from_nanos(waited.parse()?);
    println!("   the busy epoch thread waited for its core for {waited:.1?} in 10 s");
    Ok(waited)
}
