//! A guest with Debian's own kernel and no module, whose unprivileged `pacer` maps the region itself.

use anyhow::{Context, Result, ensure};
use pacer_rig::emulated::Timing;
use pacer_rig::runner::Group;
use pacer_rig::scratch::Scratch;
use pacer_rig::system::{PCI_ADDRESS, SERVE, System, SystemSpec};

use super::{Check, driver, traffic};

/// Lockdown cannot be lifted, so its check comes last.
pub(super) const CHECKS: [(&str, Check); 3] = [
    ("pacer connect maps the region", driver::fetch_outward),
    ("one pacer serve has the region at a time, and another takes over after a crash", sysfs),
    ("under lockdown, the doctor points from sysfs to VFIO, which works", lockdown),
];

pub(super) const SLOW_CHECKS: [(&str, Check); 7] = [
    ("100 flows at once", traffic::many_flows),
    ("nginx's pages have one shape, also while the guest is paused", traffic::one_shape),
    ("the guest is paused in mid-transfer", traffic::guest_paused),
    ("the application is killed in mid-transfer, and its peer times out", traffic::application_killed),
    ("the shaping VM restarts in mid-transfer", traffic::shaper_restarted),
    ("the region fills with garbage", traffic::garbage),
    ("the doctor finds a shaper that has stopped", stopped_shaper),
];

/// Runs `checks` in one guest.
pub(super) fn group(checks: &'static [(&str, Check)]) -> Group {
    Group::with_fixture(
        checks.iter().map(|(name, _)| format!("stock guest: {name}")),
        move |pacer, session| {
            Scratch::with(|scratch| {
                let spec = SystemSpec {
                    pages: &[&Timing::GUEST.pages()[..], &traffic::PAGES].concat(),
                    classes: &(Timing::GUEST.class() + traffic::BULK_CLASS),
                    kernel_args: "",
                    programs: &[],
                };
                let mut system = System::start_stock(pacer, scratch, &spec)?;
                let failures = session.serve(|index| checks[index].1(&mut system))?;
                // This error keeps the scratch directory, and quotes its logs.
                ensure!(failures == 0, "{failures} of the tests in this guest failed");
                Ok(())
            })
        },
    )
}

/// Runs `pacer` in the guest, and checks whether it succeeds and what it says.
fn expect(system: &mut System<'_>, arguments: &str, succeeds: bool, words: &[&str]) -> Result<()> {
    let command = system.command(arguments);
    // A `serve` that wrongly starts would never end.
    let said = system.guest.run(&format!("{} timeout 50 {command}", if succeeds { "" } else { "!" }))?;
    ensure!(words.iter().all(|words| said.contains(words)), "pacer {arguments} said: {said}");
    Ok(())
}

fn doctor(system: &mut System<'_>, succeeds: bool, words: &[&str]) -> Result<()> {
    expect(system, &format!("doctor {SERVE}"), succeeds, words)
}

fn sysfs(system: &mut System<'_>) -> Result<()> {
    doctor(system, true, &["through sysfs", "a shaper serves"])?;
    system.serve()?;
    expect(system, SERVE, false, &["another program is using it"])?;
    traffic::application_replaced(system)
}

/// Secure Boot puts Debian's kernel in this mode.
fn lockdown(system: &mut System<'_>) -> Result<()> {
    system.kill_server()?;
    system.guest.run("cd /sys/kernel/security; mount -t securityfs none .; echo integrity >$PWD/lockdown")?;
    doctor(system, false, &["lockdown", "vfio-pci"])?;

    let device = format!("/sys/bus/pci/devices/{PCI_ADDRESS}");
    let bind =
        format!("echo vfio-pci >{device}/driver_override; echo {PCI_ADDRESS} >/sys/bus/pci/drivers_probe");
    system.guest.run(&bind)?;
    doctor(system, false, &["/dev/vfio/", "make this user the file's owner"])?;
    system.guest.run(&format!("chown nobody /dev/vfio/$(basename $(readlink {device}/iommu_group))"))?;
    system.serve()?;
    doctor(system, true, &["another program is using"])?;
    traffic::application_replaced(system).context("through VFIO")
}

fn stopped_shaper(system: &mut System<'_>) -> Result<()> {
    system.kill_server()?;
    system.provider.process.stop()?;
    doctor(system, false, &["no shaper serves"])
}
