//! `pacer doctor serve`.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, UdpSocket};
use std::time::Duration;

use anyhow::Result;
use pacer_abi::{Class, Schedule};
use pacer_config::text::read_text;
use pacer_engine::payload_size;
use pacer_proxy::{Address, AllowList, AllowRule, Backend, Hold};
use pacer_user::{
    ClassSet, Client, ClientKey, ClientName, Config, DialError, Keyring, Listener, Name, ShaperConfig, key,
};

use super::checks::{CONFIGURATION, EXPOSURE, MTU, REACHABILITY, check_key_is_private};
use super::report::{Finding, Report};
use super::{backend, device, handshake, interfaces, launch, tun, xdp};
use crate::serve::Args;
use crate::uplink::{Source, Uplink};
use crate::{describe, keys};

const LISTEN_FIX: &str = "give --listen an address of this host, or 0.0.0.0:PORT, with a port above 1023";

pub(super) async fn check(args: &Args, report: &mut Report) -> Result<()> {
    let config = check_classes(args, report);
    let keys = check_keys(args, report);
    report.require(CONFIGURATION, AllowList::new(&args.allow), "correct --allow");
    if report.require(CONFIGURATION, args.tun.networks(), "correct --tun").flatten().is_some() {
        tun::check_device(&args.tun.tun_name, report);
        config.iter().for_each(|config| tun::check_classes(&config.classes, report));
    }
    if let Some(log) = args.record.as_ref().filter(|log| log.symlink_metadata().is_ok()) {
        let fix = "unless a running server writes it, give --record a new file";
        report.add(CONFIGURATION, Finding::warning(format!("{} exists", log.display()), fix));
    }

    let mut backends: Vec<_> =
        args.allow.iter().filter_map(AllowRule::backend).chain(args.to.clone()).collect();
    backends.sort_by_key(Backend::to_string);
    backends.dedup();
    for backend in &backends {
        check_backend(backend, report).await;
    }
    args.allow.iter().filter(|rule| rule.backend().is_none()).for_each(|rule| check_open_rule(rule, report));

    if let Some(path) = &args.device {
        device::check(path, report).await;
    }
    let tcp = args.tcp.resolve(args.listen.is_empty()).await;
    let tcp = report.require(CONFIGURATION, tcp, "correct --tcp").unwrap_or_default();
    for &address in &tcp {
        report.add(REACHABILITY, check_tcp_address(address));
    }
    match (args.listen.is_empty(), config, keys) {
        (false, Some(config), _) if config.shaper.options.xdp.is_some() => {
            let listen = Address::resolve_local(&args.listen).await;
            xdp::check(
                &config.shaper,
                &report.require(REACHABILITY, listen, LISTEN_FIX).unwrap_or_default(),
                report,
            );
            if !tcp.is_empty() {
                report.add(
                    xdp::XDP,
                    Finding::failure("AF_XDP carries only UDP", "remove --tcp, or `xdp` in [shaper]"),
                );
            }
            let text = "this host's own packets never pass the interface, so it cannot shake hands";
            report.add(REACHABILITY, Finding::skipped(text, "run `pacer doctor connect` on a client"));
        }
        (false, Some(config), Some(keys)) => {
            let listen = Address::resolve_local(&args.listen).await;
            for address in report.require(REACHABILITY, listen, LISTEN_FIX).unwrap_or_default() {
                check_listener(address, &config, &keys, report).await?;
            }
        }
        (false, ..) => report.add(REACHABILITY, handshake::skipped()),
        (true, ..) => {
            let text = "the address and the MTU are the provider's";
            report.add(REACHABILITY, Finding::skipped(text, "run `pacer doctor connect` on a client"));
        }
    }
    Ok(())
}

fn check_classes(args: &Args, report: &mut Report) -> Option<Config> {
    let fix = "correct the file, or have `pacer init` write one";
    let file = read_text(&args.classes).and_then(|text| ShaperConfig::parse_server(&text, &args.classes));
    let (set, shaper) = report.require(CONFIGURATION, file, fix)?;
    let config = Config { classes: set.flatten(), shaper };
    let engine = &config.shaper.settings.engine;
    for ((class, options), flat) in set.iter().zip(&config.classes) {
        report.add(
            CONFIGURATION,
            Finding::ok(describe::class(&class, &options, payload_size(engine.cell_size), Some(engine))),
        );
        let limit = engine.batch_limit as u64;
        if !args.listen.is_empty() && cells_in(flat, engine.epoch) > limit {
            let text = format!("class `{}` is faster than the shaper's {limit} cells an epoch", class.name);
            let fix = "raise its `spacing`, or `batch_limit` in [shaper]";
            report.add(CONFIGURATION, Finding::warning(text, fix));
        }
    }
    if config.classes.iter().all(|class| class.name != Name::DEFAULT) {
        let fix = "rename one, or give each client --class";
        report.add(CONFIGURATION, Finding::warning("no class is named `default`", fix));
    }
    let http = args.http.load(&config.classes, &args.classes);
    report.require(CONFIGURATION, http, "correct the map, or the certificate and its key");
    let hold = args.hold.build(&config.classes, args.http.is_http());
    let hold = report.require(CONFIGURATION, hold, "correct --hold, or the classes").flatten();
    for warning in hold.iter().flat_map(Hold::warnings) {
        report.add(CONFIGURATION, Finding::warning(&warning.text, &warning.fix));
    }
    Some(config)
}

/// How many of the server's slots fall due in `time`.
fn cells_in(class: &Class, time: u64) -> u64 {
    match class.schedule {
        Schedule::Exchange(exchange) => (time / exchange.spacing).min(exchange.cells.into()),
        Schedule::Steady(steady) => time / steady.spacing,
    }
}

fn check_keys(args: &Args, report: &mut Report) -> Option<Keyring> {
    const FIX: &str =
        "make the server's key with `pacer keygen --server`, or a key for each client with `pacer keygen`";
    let keys = report.require(CONFIGURATION, args.keys.load(), FIX)?;
    if keys::count(&keys) == 0 {
        report.add(CONFIGURATION, Finding::failure("--key names no *.key file", FIX));
        return None;
    }
    report.add(CONFIGURATION, Finding::ok("every key loads"));
    for file in report.require(CONFIGURATION, keys::files(&args.keys.paths), FIX)? {
        check_key_is_private(&file, report);
    }
    Some(keys)
}

async fn check_backend(backend: &Backend, report: &mut Report) {
    match backend {
        Backend::Tcp(address) => {
            if let Some(addresses) = report.require(REACHABILITY, address.resolve().await, "correct the name")
            {
                report.add(REACHABILITY, backend::reachability(&addresses).await);
                report.add(EXPOSURE, backend::exposure(&addresses));
            }
        }
        Backend::Unix(path) => {
            report.add(REACHABILITY, backend::unix_reachability(path).await);
            report.add(EXPOSURE, Finding::ok(format!("no other host can reach {backend}")));
        }
    }
}

/// A rule that leads to many servers.
fn check_open_rule(rule: &AllowRule, report: &mut Report) {
    let text = format!("{rule} is no single server, and the way to those it covers is not shaped");
    report.add(EXPOSURE, Finding::warning(text, "add =127.0.0.1:PORT if they are on this host"));
    if rule.trusts_domain() {
        let text =
            format!("whoever sets a name under {rule} can point it at this host or at a private address");
        let fix = "unless the domain is yours, write the port as a range, such as 443-443";
        report.add(EXPOSURE, Finding::warning(text, fix));
    }
}

async fn check_listener(
    listen: SocketAddr,
    config: &Config,
    keys: &Keyring,
    report: &mut Report,
) -> Result<()> {
    let can_start = !config.shaper.options.launch_time || launch::check(listen.ip(), report);
    match UdpSocket::bind(listen).map(drop) {
        Ok(()) if !can_start => report.add(REACHABILITY, handshake::skipped()),
        Ok(()) => {
            let trial = async {
                let (uplink, attachment) = Uplink::open(Source::Child {
                    listen: vec![listen],
                    tcp: Vec::new(),
                    config: config.shaper.clone().into(),
                })
                .await?;
                anyhow::Ok((
                    Listener::attach_with(attachment, &ClassSet::new(&config.classes), keys).await?,
                    uplink,
                ))
            };
            if let Some((listener, _uplink)) = report.require(CONFIGURATION, trial.await, "correct [shaper]")
            {
                report.add(
                    REACHABILITY,
                    dial("a trial", listener.local_addr(), config, first_key(keys)).await?,
                );
            }
        }
        Err(error) if error.kind() == ErrorKind::AddrInUse => {
            report.add(REACHABILITY, dial("the running", listen, config, first_key(keys)).await?);
        }
        Err(error) => {
            report.add(
                REACHABILITY,
                Finding::failure(format!("cannot listen on UDP {listen}: {error}"), LISTEN_FIX),
            );
        }
    }
    if listen.ip().to_canonical().is_loopback() {
        let text = format!("{listen} is a loopback address, which no other host can reach");
        report.add(REACHABILITY, Finding::warning(text, "give --listen the address that clients will use"));
    }
    for finding in interfaces::check(listen.ip(), config.shaper.settings.engine.cell_size) {
        report.add(MTU, finding);
    }
    Ok(())
}

/// What the doctor dials with: a credential of its own, or else the first shared key.
fn first_key(keys: &Keyring) -> ClientKey {
    let name = ClientName::new("pacer-doctor").expect("a valid name");
    let issue = |server_key| key::issue(server_key, name, Some(Duration::from_secs(600))).into();
    keys.server_keys.first().map_or_else(|| keys.keys[0].into(), issue)
}

/// Shakes hands with the server on this host that listens at `server`.
async fn dial(which: &str, mut server: SocketAddr, config: &Config, key: ClientKey) -> Result<Finding> {
    if server.ip().is_unspecified() {
        server.set_ip(if server.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
    }
    let class = config.classes[0].name;
    let client = Client::dial(server, key, class, &ShaperConfig::client())?;
    Ok(match handshake::outcome(&client).await? {
        Ok(_) => Finding::ok(format!("{which} server at {server} completed a handshake from this host")),
        Err(DialError::Silence) => Finding::failure(
            format!("UDP {server} is taken, but nothing there answers to the first key"),
            "if that is `pacer serve`, run `pacer reload`; otherwise stop it, or choose another port",
        ),
        Err(error @ DialError::UnknownClass) => Finding::failure(
            format!("class `{class}` is in the file, but {error}"),
            "run `pacer reload`, or name the file that the server uses",
        ),
        Err(error) => handshake::failure(server, class, error, client.denial()),
    })
}

fn check_tcp_address(listen: SocketAddr) -> Finding {
    match TcpListener::bind(listen) {
        Ok(_) => Finding::ok(format!("TCP {listen} is free")),
        Err(error) if error.kind() == ErrorKind::AddrInUse => Finding::warning(
            format!("TCP {listen} is taken"),
            "unless that is `pacer serve`, give --tcp another address",
        ),
        Err(error) => Finding::failure(
            format!("cannot listen on TCP {listen}: {error}"),
            "give --tcp an address of this host; a port below 1024 needs CAP_NET_BIND_SERVICE",
        ),
    }
}
