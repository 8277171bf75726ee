//! Starting both ends with `--tun`.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use pacer_rig::netns::Namespace;
use pacer_rig::pacer::Endpoint;
use pacer_rig::rig::Rig;

pub(super) const NETWORKS: &str = "--tun 10.77.0.0/24 --tun fd77::/64";
/// The server's addresses in them.
pub(super) const GATEWAYS: [IpAddr; 2] =
    [IpAddr::V4(Ipv4Addr::new(10, 77, 0, 1)), IpAddr::V6(Ipv6Addr::new(0xfd77, 0, 0, 0, 0, 0, 0, 1))];

/// A default class with a cell every so many microseconds, each way. More settings may follow.
pub(super) fn steady_class(micros: u32) -> String {
    format!("[class.default]\nsteady = true\nspacing = '{micros}us'\n")
}

/// `pacer serve`, with no back end and with flags that spaces separate.
pub(super) fn serve(rig: &Rig, classes: &str, flags: &str) -> Result<Endpoint> {
    let classes = rig.scratch.write("classes.toml", format!("{classes}\n[shaper]\n{}", rig.server.shaper))?;
    let mut command = rig.link.server.enter(&rig.pacer.command());
    command.args(["serve", "--listen", &rig.address.to_string()]).args(flags.split_whitespace());
    rig.pacer.start(rig.scratch, "serve", command.arg("--key").arg(&rig.key).arg("--classes").arg(classes))
}

/// `pacer connect --tun`, not yet in a namespace.
pub(super) fn connect_command(rig: &Rig, key: &Path, flags: &str) -> Result<Command> {
    let config = rig.scratch.write("client.toml", format!("[shaper]\n{}", rig.client.shaper))?;
    let mut command = rig.pacer.command();
    command.args(["connect", &rig.address.to_string(), "--tun"]).args(flags.split_whitespace());
    command.arg("--key").arg(key).arg("--config").arg(config);
    Ok(command)
}

pub(super) fn spawn(rig: &Rig, host: &Namespace, command: &Command) -> Result<Endpoint> {
    rig.pacer.spawn(rig.scratch, "connect", &mut host.enter(command))
}

/// Starts a client on the client's host, and returns it with its addresses once it has them.
pub(super) fn connect(rig: &Rig, flags: &str) -> Result<(Endpoint, [IpAddr; 2])> {
    let mut client = spawn(rig, &rig.link.client, &connect_command(rig, &rig.key, flags)?)?;
    addresses(&mut client).map(|addresses| (client, addresses))
}

/// Waits until a client has its IPv4 and its IPv6 address.
pub(super) fn addresses(client: &mut Endpoint) -> Result<[IpAddr; 2]> {
    client.process.wait_for_line(", and the server 10.77.0.1")?;
    Ok(serde_json::from_value(client.status("/tun/addresses")?)?)
}
