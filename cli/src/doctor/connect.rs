//! `pacer doctor connect`.

use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener};

use anyhow::Result;
use clap::builder::Resettable;
use pacer_engine::HANDSHAKE_SIZE;
use pacer_proxy::Address;
use pacer_user::{Client, ClientKey, DialError, Fallback, Name, key};

use super::checks::{CONFIGURATION, EXPOSURE, MTU, REACHABILITY, check_key_is_private};
use super::report::{Finding, Report, Verdict};
use super::{carrier, handshake, mtu, ports};
use crate::dialer::key_for;
use crate::{connect, describe};

// With no `--listen`, there is merely no address to check.
#[derive(clap::Args)]
#[group(skip)]
#[command(mut_arg("listen", |listen| listen.required_unless_present(Resettable::Reset)))]
pub(crate) struct Args {
    #[command(flatten)]
    connect: connect::Args,
    /// A TCP port of the server that should be closed, such as the service's own; repeat it for more
    #[arg(long = "unshaped-port", value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
    unshaped_ports: Vec<u16>,
}

pub(super) async fn check(Args { connect: args, unshaped_ports }: &Args, report: &mut Report) -> Result<()> {
    let key =
        report.require(CONFIGURATION, key::load_client(&args.key), "copy this client's key from the server");
    if key.is_some() {
        report.add(CONFIGURATION, Finding::ok("the key loads"));
        check_key_is_private(&args.key, report);
    }
    let settings = report.require(CONFIGURATION, args.load(), "correct the file, or leave out --config");
    for warning in settings.iter().flat_map(|settings| &settings.warnings) {
        report.add(CONFIGURATION, Finding::warning(warning, "remove it"));
    }
    for listen in
        settings.as_ref().map_or(vec![&args.listen[..]], |settings| settings.routes.listen().collect())
    {
        let listen = Address::resolve_local(listen).await;
        for address in report.require(CONFIGURATION, listen, "correct that address").unwrap_or_default() {
            report.add(CONFIGURATION, check_listen_address(address));
        }
    }
    #[cfg(target_os = "linux")]
    if let Some(path) = &args.device {
        super::device::check(path, report).await;
    }
    #[cfg(target_os = "linux")]
    if args.tun.is_on {
        super::tun::check_device(&args.tun.tun_name, report);
    }

    let Some(servers) = report.require(REACHABILITY, args.server.resolve().await, "correct the name") else {
        return Ok(());
    };
    if servers[0].port() == 0 {
        let fix = "give the one that `pacer serve` printed";
        report.add(REACHABILITY, Finding::failure(format!("{} has no port", args.server), fix));
    } else if args.has_provider() {
        let text = "no handshake was tried, since the provider's shaper may be in use";
        report.add(REACHABILITY, Finding::skipped(text, "start `pacer connect`, and see `pacer status`"));
    } else if let (Some(key), Some(settings)) = (key, settings) {
        for spec in settings.routes.tunnels() {
            if !check_tunnel(&servers, key_for(spec, &key), spec.class, &settings, report).await? {
                break;
            }
        }
    } else {
        report.add(REACHABILITY, handshake::skipped());
    }

    if unshaped_ports.is_empty() {
        let fix = "name the service's TCP port with --unshaped-port";
        report.add(EXPOSURE, Finding::skipped("no port of the server was tried", fix));
    }
    for server in servers {
        for &port in unshaped_ports {
            let mut address = server;
            address.set_port(port);
            report.add(EXPOSURE, ports::exposure_at(address).await);
        }
    }
    Ok(())
}

fn check_listen_address(listen: SocketAddr) -> Finding {
    if !listen.ip().to_canonical().is_loopback() {
        let text = format!("whoever reaches {listen} can use the tunnel, unshaped up to here");
        return Finding::warning(text, "listen on a loopback address");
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

/// Tries the server's addresses in turn. Those that fail count only if all do. Returns whether any answered,
/// so that another class is worth trying.
async fn check_tunnel(
    servers: &[SocketAddr],
    key: ClientKey,
    class: Name,
    settings: &connect::Settings,
    report: &mut Report,
) -> Result<bool> {
    let mut failures = Vec::new();
    for &server in servers {
        let fallback = settings.fallback.as_ref().map(|fallback| Fallback::to(fallback.port));
        let dialled = Client::dial_with(server, key, class, &settings.file.shaper, fallback.clone());
        let Some(client) = report.require(CONFIGURATION, dialled, "correct [shaper]") else {
            return Ok(false);
        };
        match handshake::outcome(&client).await? {
            Ok(tunnel) => {
                let class = describe::class(&tunnel.class, &client.class_options(), tunnel.payload, None);
                report
                    .add(REACHABILITY, Finding::ok(format!("{server} completed a handshake, with {class}")));
                if let Some(fallback) = &fallback {
                    report.add(REACHABILITY, carrier::fallback(server, fallback).await);
                    if fallback.monitor.status().has_fallen_back {
                        report.add(MTU, Finding::ok("over TCP, cells of any size fit"));
                        return Ok(true);
                    }
                }
                let route = mtu::route(server, describe::cell_size(tunnel.payload));
                let fits = route.verdict == Verdict::Ok;
                report.add(MTU, route);
                if fits {
                    report.add(MTU, mtu::path(&client, &tunnel).await?);
                }
                return Ok(true);
            }
            Err(error) => failures.push((server, error, client.denial())),
        }
    }
    let has_answered = failures.iter().any(|&(_, error, _)| error != DialError::Silence);
    for (server, error, denial) in failures {
        report.add(REACHABILITY, handshake::failure(server, class, error, denial));
        report.add(MTU, mtu::route(server, HANDSHAKE_SIZE));
    }
    Ok(has_answered)
}
