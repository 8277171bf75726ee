//! The TCP carrier's checks, at both ends.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::time::Duration;

use pacer_hosted::carrier::Fallback;
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::report::Finding;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// For a client whose handshake with `server` has succeeded: which carrier that took, and whether TCP is there if needed.
pub(super) async fn fallback(mut server: SocketAddr, fallback: &Fallback) -> Finding {
    server.set_port(fallback.port);
    if fallback.monitor.status().has_fallen_back {
        let text = format!("UDP gets no answer, so the carrier is TCP, to {server}");
        return Finding::warning(
            text,
            "that works, but is slower where packets are lost; let UDP pass if you can",
        );
    }
    match timeout(CONNECT_TIMEOUT, TcpStream::connect(server))
        .await
        .unwrap_or(Err(ErrorKind::TimedOut.into()))
    {
        Ok(_) => Finding::ok(format!("the carrier is UDP, and TCP {server} accepts connections")),
        Err(error) => Finding::warning(
            format!("the carrier is UDP, and a fallback to TCP {server} would fail: {error}"),
            "give `pacer serve` that port with --tcp, and let it through the firewalls",
        ),
    }
}
