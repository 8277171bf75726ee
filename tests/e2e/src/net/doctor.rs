//! `pacer doctor` on a link whose MTU can be changed.

use anyhow::{Result, ensure};
use pacer_rig::netns::Link;
use pacer_rig::rig::Rig;

use super::steady_class;

pub(super) fn narrow_link(rig: &mut Rig) -> Result<()> {
    let origin = rig.origin()?;
    let (origin, classes) =
        (origin.local_addr()?, format!("[shaper]\ncell_size = 1472\n{}", steady_class("10ms")));
    let file = rig.scratch.write("classes.toml", &classes)?;
    rig.set_shaper_settings("cell_size = 1472");
    let server = rig.serve(origin, &steady_class("10ms"))?;
    let ends = [
        (&rig.link.server, rig.pacer.serve(server.address, origin, &rig.key, &file)),
        (&rig.link.client, rig.pacer.connect(server.address, &rig.key)),
    ];
    for (mtu, fits) in [(1500, true), (1400, false)] {
        for (host, _) in &ends {
            host.ip(&format!("link set dev {} mtu {mtu}", Link::DEVICE))?;
        }
        for (host, command) in &ends {
            let output = host.enter(rig.pacer.command().arg("doctor").args(command.get_args())).output()?;
            let report = String::from_utf8_lossy(&output.stdout);
            let is_right = output.status.success() == fits
                && report.contains(&format!("has an MTU of {mtu}"))
                && report.contains("set `cell_size = 1372`") != fits;
            ensure!(is_right, "with an MTU of {mtu}, the doctor ended with {}:\n{report}", output.status);
        }
    }
    Ok(())
}
