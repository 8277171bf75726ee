//! The VM on an Ethernet of its own, where Linux is the neighbour that checks its frames.

use std::net::{IpAddr, TcpListener, TcpStream};

use anyhow::{Context, Result};
use pacer_build::tools::BUSYBOX;
use pacer_rig::netns::Namespace;
use pacer_rig::process::CommandExt;
use pacer_rig::provider::{PORT, Provider};
use pacer_rig::tcp::ANY_PORT;
use pacer_rig::transfer::Transfer;

use super::{BulkTenant, Host, STEADY_CLASS};

/// For each family: the tenant's address, its router's, and one of the router's on another network.
const FAMILIES: [[&str; 3]; 2] =
    [["192.0.2.7", "192.0.2.1", "198.51.100.1"], ["2001:db8::7", "2001:db8::1", "2001:db8:1::1"]];

pub(super) fn tap(host: &Host) -> Result<()> {
    let [[tenant4, router4, far4], [tenant6, router6, far6]] = FAMILIES;
    let router = Namespace::new()?;
    for line in [
        "tuntap add dev tap0 mode tap",
        &format!("address add {router4}/24 dev tap0"),
        &format!("address add {router6}/64 dev tap0 nodad"),
        &format!("address add {far4}/32 dev lo"),
        &format!("address add {far6}/128 dev lo"),
        "link set dev tap0 up",
    ] {
        router.ip(line)?;
    }
    let mut config = host.config();
    config.set("network", "tap:tap0").set("gateway", router4).set("gateway6", router6);
    config.tenant("alice", &format!("address = \"{tenant4}/24\"\naddress6 = \"{tenant6}/64\""));
    let mut provider = Provider::spawn(host.pacer, host.scratch, &config, |command| router.enter(&command))?;
    provider.wait_until_ready(1)?;

    let (origin, key) = (TcpListener::bind(ANY_PORT)?, host.pacer.keygen(host.scratch)?);
    let _server = provider.serve("alice", origin.local_addr()?, &key, STEADY_CLASS)?;
    for [tenant, near, far] in FAMILIES {
        for source in [near, far] {
            router
                .enter(&BUSYBOX.command())
                .args(["ping", "-c", "1", "-w", "20", "-I", source, tenant])
                .read()?;
        }
        let mut command = router.enter(&provider.client((tenant.parse::<IpAddr>()?, PORT).into(), &key));
        let client = host.pacer.dial(host.scratch, &mut command)?;
        let stream = router.open(|| TcpStream::connect(client.address))?;
        Transfer::start(stream, &origin, BulkTenant::MANY_WINDOWS)?
            .finish()
            .with_context(|| format!("to {tenant}"))?;
    }
    Ok(())
}
