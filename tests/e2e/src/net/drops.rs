//! Packets that the server's own kernel drops.

use anyhow::{Result, ensure};
use pacer_build::tools::TC;
use pacer_rig::netns::Link;
use pacer_rig::process::{CommandExt, wait_until};
use pacer_rig::rig::Rig;

use super::steady_class;

const COUNTER: &str = "/shaper/send_errors";

pub(super) fn queueing_discipline(rig: &mut Rig) -> Result<()> {
    let origin = rig.origin()?;
    let mut server = rig.serve(origin.local_addr()?, &steady_class("5ms"))?;
    let client = rig.connect("default")?;
    rig.transfer(&client, &origin, 10_000)?.finish()?;
    ensure!(server.count(COUNTER)? == 0, "drops were counted before there were any");

    let tc = |words: &str| rig.link.server.enter(TC.command().args(words.split(' '))).read();
    tc(&format!("qdisc add dev {} root pfifo limit 0", Link::DEVICE))?;
    wait_until("the drops to be counted", || Ok(server.count(COUNTER)? > 0))?;
    tc(&format!("qdisc delete dev {} root", Link::DEVICE))?;
    server.process.wait_for_line("the interface's queue drops packets")?;
    rig.transfer(&client, &origin, 10_000)?.finish()
}
