//! Which mode of AF_XDP an interface gives. Only a driver knows, so this attaches to it for a moment, and redirects nothing.

use std::io::ErrorKind;
use std::net::SocketAddr;

use pacer_user::ShaperConfig;
use pacer_xdp::{Error, Interface, Mode};

use super::report::{Finding, Report};

pub(super) const XDP: &str = "AF_XDP";

/// Checks the interface that `config` names, if any, for a shaper that is to listen at `addresses`.
pub(super) fn check(config: &ShaperConfig, addresses: &[SocketAddr], report: &mut Report) {
    let (Some(name), engine) = (&config.options.xdp, &config.settings.engine) else { return };
    let interface = match Interface::find(name) {
        Ok(interface) => interface,
        Err(error) => return report.add(XDP, failure(error)),
    };
    report.add(XDP, trial(name, 1 + config.options.more_cores.len(), engine.batch_limit));
    for &address in addresses {
        report.add(XDP, check_address(&interface, address, engine.cell_size).unwrap_or_else(failure));
    }
}

fn trial(name: &str, cores: usize, batch_limit: usize) -> Finding {
    match pacer_xdp::open::<()>(name, cores, batch_limit) {
        Ok((_, steering)) => match steering.mode() {
            Mode::Generic(Some(Error { problem, fix, .. })) => {
                Finding::warning(format!("the shaper gets {steering}, since {problem}"), fix)
            }
            _ => Finding::ok(format!("the shaper gets {steering}")),
        },
        Err(Error { kind: ErrorKind::ResourceBusy, .. }) => Finding::skipped(
            format!("{name} already has an XDP program, or a socket on a queue"),
            "if that is the running shaper, its log names the mode; otherwise remove it",
        ),
        Err(error) => failure(error),
    }
}

fn check_address(interface: &Interface, address: SocketAddr, cell_size: usize) -> Result<Finding, Error> {
    let (prefix, ip) = (interface.check(address.ip(), cell_size)?, address.ip().to_canonical());
    let gateways = interface.gateways()?;
    let gateway = if ip.is_ipv4() {
        gateways.v4.map(|it| it.to_string())
    } else {
        gateways.v6.map(|it| it.to_string())
    };
    Ok(match gateway {
        Some(gateway) => Finding::ok(format!("cells fit at {ip}/{prefix}, whose gateway is {gateway}")),
        None => Finding::warning(
            format!(
                "cells fit at {ip}/{prefix}, but it has no gateway, so only clients within that prefix are answered"
            ),
            "give the interface a default route, in any table",
        ),
    })
}

fn failure(Error { problem, fix, .. }: Error) -> Finding {
    Finding::failure(problem, fix)
}
