//! The server against its own kernel's limits.

use std::fs;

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

/// With a margin of a whole epoch, a shaper that has a packet for each epoch never sleeps.
pub(super) fn real_time(rig: &mut Rig) -> Result<()> {
    const ORDINARY: &str = "0";
    const FIFO: &str = "1";
    rig.set_shaper_settings("epoch = '1ms'\nmargin = '1ms'");
    let origin = rig.origin()?;
    let server = rig.serve(origin.local_addr()?, &steady_class("1ms"))?;
    let stat = format!("/proc/{}/stat", server.count("/shaper/thread")?);
    // The policy is field 41, and the thread's name has no space.
    let has_policy = |policy| Ok(fs::read_to_string(&stat)?.split(' ').nth(40) == Some(policy));
    ensure!(has_policy(FIFO)?, "an idle shaper lacks real-time priority");

    let client = rig.connect("default")?;
    wait_until("the busy shaper to give up its priority", || has_policy(ORDINARY))?;
    wait_until("it to take it back", || has_policy(FIFO))?;
    rig.transfer(&client, &origin, 100_000)?.finish()
}
