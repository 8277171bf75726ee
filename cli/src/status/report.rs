//! One process's status, as JSON and for people.

use std::collections::BTreeMap;
use std::fmt;
use std::net::{IpAddr, SocketAddr};

use pacer_user::{Baseline, Caller, Client, Counters, Leak, Limit, Status, Traffic, TunnelInfo, TunnelState};
use serde::{Deserialize, Serialize};

use super::verdict::Verdict;
use crate::carrier::CarrierReport;
use crate::describe;

const CLIENTS_SHOWN: usize = 20;

/// Counters are keyed by name, so that one version of `pacer status` can show another's.
type Numbers = BTreeMap<String, u64>;

/// Lists every field of a struct of counters: leaving one out does not compile.
macro_rules! numbers {
    ($value:expr, $type:ident { $($field:ident),+ }) => {{
        let $type { $($field),+ } = $value;
        Numbers::from([$((stringify!($field).to_owned(), $field)),+])
    }};
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Report {
    role: Role,
    pid: u32,
    pub shaper_pid: Option<u32>,
    listen: String,
    attached: bool,
    /// The first of `tunnels`.
    pub tunnel: Option<Tunnel>,
    #[serde(default)]
    pub tunnels: Vec<TunnelReport>,
    #[serde(default)]
    pub tcp: Option<CarrierReport>,
    /// A server's tunnels.
    #[serde(default)]
    pub clients: Vec<ClientReport>,
    pub tun: Option<TunReport>,
    pub shaper: Option<pacer_hosted::Status>,
    traffic: Numbers,
    counters: Numbers,
    #[serde(default)]
    refusals: Numbers,
    ledger: BTreeMap<String, Charge>,
    #[serde(default)]
    baseline: Numbers,
    verdict: Option<Verdict>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Role {
    Serve,
    Connect,
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "state", rename_all = "lowercase")]
pub(crate) enum Tunnel {
    Dialing,
    Up { server: SocketAddr, class: String },
    Failed { reason: String },
}

/// One of a client's tunnels.
#[derive(Serialize, Deserialize)]
pub(crate) struct TunnelReport {
    pub class: String,
    /// The local addresses and the SOCKS destinations that lead to it.
    pub routes: Vec<String>,
    pub tunnel: Tunnel,
}

/// One of a server's tunnels.
#[derive(Serialize, Deserialize)]
pub(crate) struct ClientReport {
    name: String,
    address: SocketAddr,
    class: String,
}

impl From<(Caller, TunnelInfo)> for ClientReport {
    fn from((caller, tunnel): (Caller, TunnelInfo)) -> Self {
        Self { name: caller.name, address: tunnel.peer, class: tunnel.class.name.to_string() }
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct TunReport {
    pub device: String,
    pub addresses: Vec<IpAddr>,
    pub packets: Numbers,
}

#[derive(Serialize, Deserialize)]
struct Charge {
    count: u64,
    bits: u64,
}

impl Report {
    pub(crate) fn new(role: Role, listen: &impl ToString, status: &Status) -> Self {
        let pid = std::process::id();
        let charge = |leak: Leak| {
            let entry = status.ledger.entry(leak);
            (leak.name().to_owned(), Charge { count: entry.count, bits: entry.bits })
        };
        Self {
            role,
            pid,
            shaper_pid: status.shaper.map(|_| pid),
            listen: listen.to_string(),
            attached: status.attached,
            tunnel: None,
            tunnels: Vec::new(),
            tcp: None,
            clients: Vec::new(),
            tun: None,
            shaper: status.shaper,
            traffic: numbers!(
                status.traffic,
                Traffic {
                    cells_sent,
                    cells_received,
                    cells_lost,
                    notes_sent,
                    bytes_sent,
                    key_renewals,
                    tunnels,
                    exchanges
                }
            ),
            counters: numbers!(
                status.counters,
                Counters {
                    flows,
                    open_flows,
                    bytes_written,
                    bytes_read,
                    payload_cells,
                    retransmissions,
                    repairs,
                    overruns,
                    failures,
                    memory
                }
            ),
            refusals: Limit::ALL
                .iter()
                .map(|&limit| (limit.name().into(), status.refusals.get(limit).count))
                .collect(),
            ledger: Leak::ALL.map(charge).into(),
            baseline: numbers!(status.baseline, Baseline { batches, misses, host_misses, absence_bits }),
            verdict: Some(Verdict::of(&status.ledger, status.baseline)),
        }
    }

    fn write_shaper(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.attached && self.shaper_pid.is_none() {
            return writeln!(f, "  Shaper: the provider's");
        }
        let (true, Some(shaper), Some(pid)) = (self.attached, self.shaper, self.shaper_pid) else {
            return writeln!(f, "  Shaper: not responding");
        };
        let yes = |on| if on { "yes" } else { "no" };
        let margin = describe::time(shaper.margin as f64);
        writeln!(
            f,
            "  Shaper: pid {pid}, {} batches, {} late, margin {margin}",
            shaper.epochs, shaper.missed
        )?;
        let [pinned, realtime, gso, gro] = [shaper.pinned, shaper.realtime, shaper.gso, shaper.gro].map(yes);
        writeln!(f, "          pinned {pinned}, real-time {realtime}, GSO {gso}, GRO {gro}")
    }
}

impl From<&Client> for Tunnel {
    fn from(client: &Client) -> Self {
        match client.tunnel() {
            TunnelState::Dialing => Self::Dialing,
            TunnelState::Up(tunnel) => Self::Up { server: tunnel.peer, class: tunnel.class.name.to_string() },
            TunnelState::Failed(reason) => Self::Failed {
                reason: client.denial().map_or(reason.to_string(), |denial| denial.to_string()),
            },
        }
    }
}

impl fmt::Display for Tunnel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Dialing => f.write_str("dialling"),
            Self::Up { server, class } => write!(f, "up, to {server}, class {class}"),
            Self::Failed { reason } => write!(f, "down, {reason}"),
        }
    }
}

impl fmt::Display for TunnelReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tunnel for {}: {}", self.routes.join(", "), self.tunnel)?;
        if matches!(self.tunnel, Tunnel::Up { .. }) { Ok(()) } else { write!(f, ", class {}", self.class) }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (command, protocol) = match self.role {
            Role::Serve if self.listen.parse::<SocketAddr>().is_err() => ("serve", "device"),
            Role::Serve => ("serve", "UDP"),
            Role::Connect if self.listen.parse::<SocketAddr>().is_err() => ("connect", "device"),
            Role::Connect => ("connect", "TCP"),
        };
        writeln!(f, "pacer {command}, pid {}, on {protocol} {}", self.pid, self.listen)?;
        match (&self.tunnels[..], &self.tunnel) {
            ([_, _, ..], _) => self.tunnels.iter().try_for_each(|tunnel| writeln!(f, "  {tunnel}"))?,
            (_, Some(tunnel)) => writeln!(f, "  Tunnel: {tunnel}")?,
            (_, None) => {}
        }
        self.tcp.iter().try_for_each(|tcp| writeln!(f, "  Carrier: {tcp}"))?;
        if let Some(TunReport { device, addresses, .. }) = &self.tun {
            let addresses: String = addresses.iter().map(|address| format!(", {address}")).collect();
            writeln!(f, "  TUN device: {device}{addresses}")?;
        }
        for ClientReport { name, address, class } in self.clients.iter().take(CLIENTS_SHOWN) {
            writeln!(f, "  Client {} at {address}, class {class}", name.escape_debug())?;
        }
        if self.clients.len() > CLIENTS_SHOWN {
            writeln!(f, "  More clients are in --json")?;
        }
        self.write_shaper(f)?;
        let mut refusals = self.refusals.clone();
        refusals.retain(|_, count| *count > 0);
        let tables = [
            ("Traffic (public)", &self.traffic),
            ("Counters (secret)", &self.counters),
            ("IP packets (secret)", self.tun.as_ref().map_or(const { &Numbers::new() }, |tun| &tun.packets)),
            ("Refusals, by limit", &refusals),
        ];
        for (title, numbers) in tables.into_iter().filter(|(_, numbers)| !numbers.is_empty()) {
            writeln!(f, "  {title}")?;
            for (name, number) in numbers {
                writeln!(f, "    {:<22}{number:>14}", name.replace('_', " "))?;
            }
        }
        writeln!(f, "  {:<24}{:>14}{:>16}", "Leak ledger", "events", "bits, at most")?;
        for (name, Charge { count, bits }) in &self.ledger {
            writeln!(f, "    {:<22}{count:>14}{bits:>16}", name.replace('_', " "))?;
        }
        let absence = self.baseline.get("absence_bits").copied().unwrap_or(0);
        writeln!(f, "    {:<36}{absence:>16}", "the absence of further events")?;
        let total = self.ledger.values().fold(absence, |sum, charge| sum.saturating_add(charge.bits));
        writeln!(f, "    {:<36}{total:>16}", "total")?;
        self.verdict.iter().try_for_each(|verdict| verdict.fmt(f))
    }
}
