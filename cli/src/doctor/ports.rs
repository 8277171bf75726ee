//! Trying a TCP port.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::time::timeout;

use super::report::Finding;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
pub(super) const BIND_LOOPBACK: &str = "make the service listen on 127.0.0.1 or [::1] alone";

pub(super) async fn try_connect(address: SocketAddr) -> io::Result<()> {
    timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await?.map(drop)
}

/// Tries, from a client, one TCP port of the server.
pub(super) async fn exposure_at(address: SocketAddr) -> Finding {
    match try_connect(address).await {
        Ok(()) => Finding::failure(
            format!("TCP {address} accepts connections, which are not shaped"),
            format!("{BIND_LOOPBACK}, or close the port in the server's firewall"),
        ),
        Err(error) => Finding::ok(format!("TCP {address} is closed from here: {error}")),
    }
}
