//! `pacer doctor connect`.

use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;

use anyhow::Result;
use pacer_engine::HANDSHAKE_SIZE;
use pacer_user::{Client, Key, Name, ShaperConfig, key};

use super::report::{Finding, Report, Verdict};
use super::{CONFIGURATION, EXPOSURE, MTU, REACHABILITY, backend, check_key_is_private, handshake, mtu};
use crate::net::Address;
use crate::{browse, describe};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The UDP address of `pacer serve`
    #[arg(value_name = "SERVER:PORT")]
    server: Address,
    /// The TCP address on which `connect` is to accept connections
    #[arg(long, value_name = "HOST:PORT")]
    listen: Option<Address>,
    /// Dial as a SOCKS client does
    #[arg(long)]
    socks: bool,
    /// Accepted as `connect` accepts it; it leaves no address to check
    #[arg(long, conflicts_with_all = ["listen", "socks"])]
    stdio: bool,
    /// This client's key
    #[arg(long, value_name = "FILE")]
    key: PathBuf,
    /// The server's class to use
    #[arg(long, value_name = "NAME", default_value = "default", value_parser = crate::connect::class_name)]
    class: Name,
    /// A TOML file whose `[shaper]` table tunes this end's shaper
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// A TCP port of the server that should be closed, such as the service's own; repeat it for more
    #[arg(long = "unshaped-port", value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
    unshaped_ports: Vec<u16>,
}

pub(super) async fn check(args: &Args, report: &mut Report) -> Result<()> {
    let key = report.require(CONFIGURATION, key::load(&args.key), "copy this client's key from the server");
    if key.is_some() {
        report.add(CONFIGURATION, Finding::ok("the key loads"));
        check_key_is_private(&args.key, report);
    }
    let config = args.config.as_ref().map_or_else(|| Ok(ShaperConfig::client()), ShaperConfig::load_client);
    let config = report.require(CONFIGURATION, config, "correct the file, or leave out --config");
    if let Some(listen) = &args.listen
        && let Some(addresses) = report.require(CONFIGURATION, listen.resolve().await, "correct --listen")
    {
        report.add(CONFIGURATION, entrance(addresses[0]));
    }

    let Some(servers) = report.require(REACHABILITY, args.server.resolve().await, "correct the name") else {
        return Ok(());
    };
    if servers[0].port() == 0 {
        let fix = "give the one that `pacer serve` printed";
        report.add(REACHABILITY, Finding::failure(format!("{} has no port", args.server), fix));
    } else if let (Some(key), Some(config)) = (key, config) {
        let key = if args.socks { browse::key(&key) } else { key };
        check_tunnel(&servers, key, args.class, &config, report).await?;
    } else {
        report.add(REACHABILITY, Finding::skipped("no handshake was tried", "mend the configuration first"));
    }

    if args.unshaped_ports.is_empty() {
        let fix = "name the service's TCP port with --unshaped-port";
        report.add(EXPOSURE, Finding::skipped("no port of the server was tried", fix));
    }
    for server in servers {
        for &port in &args.unshaped_ports {
            let mut address = server;
            address.set_port(port);
            report.add(EXPOSURE, backend::exposure_at(address).await);
        }
    }
    Ok(())
}

fn entrance(listen: SocketAddr) -> Finding {
    if !listen.ip().to_canonical().is_loopback() {
        let text = format!("whoever reaches {listen} can use the tunnel, unshaped up to here");
        return Finding::warning(text, "give --listen a loopback address");
    }
    let fix = "choose another port";
    match TcpListener::bind(listen) {
        Ok(_) => Finding::ok(format!("TCP {listen} is free")),
        Err(error) if error.kind() == ErrorKind::AddrInUse => Finding::warning(
            format!("TCP {listen} is taken"),
            format!("unless that is `pacer connect`, {fix}"),
        ),
        Err(error) => Finding::failure(format!("cannot listen on TCP {listen}: {error}"), fix),
    }
}

/// Like `connect`, this tries the server's addresses in turn. Those that fail count only if all do.
async fn check_tunnel(
    servers: &[SocketAddr],
    key: Key,
    class: Name,
    config: &ShaperConfig,
    report: &mut Report,
) -> Result<()> {
    let mut failures = Vec::new();
    for &server in servers {
        let dialled = Client::dial(server, key, class, config);
        let Some(client) = report.require(CONFIGURATION, dialled, "correct [shaper]") else { return Ok(()) };
        match handshake::outcome(&client).await? {
            Ok(tunnel) => {
                let class = describe::class(&tunnel.class, tunnel.payload);
                report
                    .add(REACHABILITY, Finding::ok(format!("{server} completed a handshake, with {class}")));
                let route = mtu::route(server, mtu::cell_size(tunnel.payload));
                let fits = route.verdict == Verdict::Ok;
                report.add(MTU, route);
                if fits {
                    report.add(MTU, mtu::path(&client, &tunnel).await?);
                }
                return Ok(());
            }
            Err(error) => failures.push((server, error)),
        }
    }
    for (server, error) in failures {
        report.add(REACHABILITY, handshake::failure(server, class, error));
        report.add(MTU, mtu::route(server, HANDSHAKE_SIZE));
    }
    Ok(())
}
