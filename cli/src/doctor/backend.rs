//! Whether a back end answers, and whether it also answers those who do not come through Pacer.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::path::Path;

use procfs::net::TcpState;
use procfs::{ProcError, ProcResult};
use tokio::net::UnixStream;

use super::ports::{BIND_LOOPBACK, try_connect};
use super::report::Finding;

/// Like `serve`, this takes the first address that accepts.
pub(super) async fn reachability(addresses: &[SocketAddr]) -> Finding {
    let mut errors = Vec::new();
    for &address in addresses {
        match try_connect(address).await {
            Ok(()) => return Finding::ok(format!("{address} accepts connections")),
            Err(error) => errors.push(format!("cannot connect to {address}: {error}")),
        }
    }
    Finding::failure(errors.join("; "), "start the service, or correct its address")
}

pub(super) async fn unix_reachability(path: &Path) -> Finding {
    let name = format!("unix:{}", path.display());
    let Err(error) = UnixStream::connect(path).await else {
        return Finding::ok(format!("{name} accepts connections"));
    };
    let fix = match error.kind() {
        ErrorKind::PermissionDenied => {
            "let the user of `pacer serve` write to the socket, and enter its directory"
        }
        ErrorKind::WouldBlock => "the service is not accepting connections; restart it, or raise its backlog",
        _ => "start the service, or correct the path",
    };
    Finding::failure(format!("cannot connect to {name}: {error}"), fix)
}

/// Looks, from the server, for a way to the back end that is not loopback. This sends nothing.
pub(super) fn exposure(addresses: &[SocketAddr]) -> Finding {
    match listeners() {
        Ok(listeners) => check_loopback_only(addresses, &listeners),
        Err(error) => Finding::skipped(
            format!("cannot list this host's TCP sockets: {error}"),
            "run `pacer doctor connect --unshaped-port PORT` on a client",
        ),
    }
}

fn check_loopback_only(backend: &[SocketAddr], listeners: &[SocketAddr]) -> Finding {
    let is_exposed = |address: &&SocketAddr| !address.ip().to_canonical().is_loopback();
    let is_backend = |address: &&SocketAddr| backend.iter().any(|other| other.port() == address.port());
    if let Some(open) = listeners.iter().filter(is_backend).find(is_exposed) {
        Finding::failure(format!("the service listens on {open}, where it answers unshaped"), BIND_LOOPBACK)
    } else if let Some(remote) =
        backend.iter().filter(is_exposed).find(|address| !address.ip().is_unspecified())
    {
        Finding::failure(
            format!("{remote} is not a loopback address, and the way there is not shaped"),
            "run `pacer serve` on the service's host, or reach it through a second tunnel",
        )
    } else {
        Finding::ok(format!("nothing listens on port {} outside loopback", backend[0].port()))
    }
}

/// The listening TCP sockets of this network namespace.
fn listeners() -> ProcResult<Vec<SocketAddr>> {
    let v6 = match procfs::net::tcp6() {
        Err(ProcError::NotFound(_)) => Vec::new(),
        other => other?,
    };
    let sockets = procfs::net::tcp()?.into_iter().chain(v6);
    Ok(sockets.filter(|socket| socket.state == TcpState::Listen).map(|socket| socket.local_address).collect())
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;
    use crate::doctor::report::Verdict;

    #[test]
    fn listeners_of_both_families_are_found() {
        for address in ["127.0.0.2:0", "[::1]:0"] {
            let socket = TcpListener::bind(address).unwrap();
            assert!(listeners().unwrap().contains(&socket.local_addr().unwrap()), "{address}");
        }
    }

    #[test]
    fn only_loopback_is_private() {
        for (backend, listener, verdict) in [
            ("127.0.0.1:80", "127.0.0.1:80", Verdict::Ok),
            ("127.0.0.1:80", "[::ffff:127.0.0.1]:80", Verdict::Ok),
            ("127.0.0.1:80", "0.0.0.0:81", Verdict::Ok),
            ("127.0.0.1:80", "0.0.0.0:80", Verdict::Failure),
            ("127.0.0.1:80", "[::]:80", Verdict::Failure),
            ("[::1]:80", "192.0.2.1:80", Verdict::Failure),
            ("192.0.2.7:80", "127.0.0.1:22", Verdict::Failure),
        ] {
            let finding = check_loopback_only(&[backend.parse().unwrap()], &[listener.parse().unwrap()]);
            assert_eq!(finding.verdict, verdict, "{backend} with {listener}");
        }
    }
}
