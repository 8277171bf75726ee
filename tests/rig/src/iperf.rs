//! Downloads by iperf3.

use std::net::SocketAddr;
use std::process::Command;

use anyhow::Result;
use pacer_build::tools::IPERF3;

use crate::process::Process;
use crate::rig::Rig;

/// Starts a server on the server's host.
pub fn listen(rig: &Rig, port: u16) -> Result<Process> {
    let mut command = rig.link.server.enter(&IPERF3.command());
    command.args(["--server", "--forceflush", "--port", &port.to_string()]);
    let mut server = Process::spawn(rig.scratch, "iperf3-server", &mut command)?;
    server.wait_for_line("Server listening")?;
    Ok(server)
}

/// A download to the client's host, which prints its report as JSON.
pub fn download(rig: &Rig, from: SocketAddr, seconds: u32) -> Command {
    let mut command = rig.link.client.enter(&IPERF3.command());
    command.args(["--client", &from.ip().to_string(), "--port", &from.port().to_string()]);
    command.args(["--reverse", "--json", "--connect-timeout", "10000", "--time", &seconds.to_string()]);
    command
}
