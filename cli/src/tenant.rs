//! `pacer tenant`: the tenants of a running shaper.

use std::fmt::Write;

use anyhow::Result;
use pacer_control::admin::Request;
use pacer_control::config::Origin;
use pacer_control::{TenantReport, Terms};
use serde::Serialize;
use serde_json::json;

use crate::output::print;
use crate::shaper::Target;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Add a tenant to the running shaper, and keep it across restarts
    Add {
        /// Up to 32 letters, digits, dashes and underscores
        name: String,
        #[command(flatten)]
        settings: Box<Settings>,
        #[command(flatten)]
        target: Target,
    },
    /// Show each tenant and its quotas
    List {
        #[command(flatten)]
        target: Target,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Close a tenant's tunnels and remove it
    Remove {
        /// A tenant that `add` made
        name: String,
        #[command(flatten)]
        target: Target,
    },
}

// The settings of `[tenant.NAME]`. The supervisor checks them, with the code that reads its file.
#[derive(clap::Args, Serialize)]
pub(crate) struct Settings {
    /// Its IPv4 address, with a prefix for the VM
    #[arg(long, value_name = "ADDRESS", required_unless_present = "address6")]
    address: Option<String>,
    /// Its IPv6 address, likewise
    #[arg(long, value_name = "ADDRESS")]
    address6: Option<String>,
    /// Its UDP port [default: 7443]
    #[arg(long)]
    port: Option<u16>,
    /// The host's address that leads to it, where the VM has user networking
    #[arg(long, value_name = "ADDRESS:PORT")]
    forward: Option<String>,
    /// The Unix user who may use its socket
    #[arg(long)]
    user: Option<String>,
    /// The Unix group whose members may use its socket
    #[arg(long)]
    group: Option<String>,
    /// Let its guest open tunnels, to any address
    #[arg(long)]
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    outward: bool,
    /// The tenant whose requests start this one's anchored calls
    #[arg(long, value_name = "NAME")]
    parent: Option<String>,
    /// The least spacing that its classes may have, such as 100us
    #[arg(long, value_name = "TIME")]
    min_spacing: Option<String>,
    /// Let data cross between its guest and its tunnels only this often, such as 10ms
    #[arg(long, value_name = "TIME")]
    interval: Option<String>,
    /// The most cells that it sends in a second
    #[arg(long, value_name = "CELLS")]
    max_rate: Option<u32>,
    /// The most tunnels at once
    #[arg(long, value_name = "N")]
    tunnels: Option<u32>,
    /// The most exchanges at once
    #[arg(long, value_name = "N")]
    exchanges: Option<u32>,
    /// The most classes
    #[arg(long, value_name = "N")]
    classes: Option<u32>,
    /// The most that its region and the shaper's heap for it may take, such as 32M
    #[arg(long, value_name = "SIZE")]
    memory: Option<String>,
}

pub(crate) async fn run(command: Command) -> Result<()> {
    match command {
        Command::Add { name, settings, target } => {
            target.send(&Request::Add { name, settings: toml::Table::try_from(settings)? }).await
        }
        Command::Remove { name, target } => target.send(&Request::Remove { name }).await,
        Command::List { target, json: false } => print(&table(&target.report().await?.tenants)),
        Command::List { target, json: true } => {
            let report = target.report().await?;
            print(&format!("{:#}\n", json!({ "version": report.version, "tenants": report.tenants })))
        }
    }
}

fn table(tenants: &[TenantReport]) -> String {
    let heading =
        ["NAME", "FROM", "ADDRESS", "USER", "GROUP", "CELLS/S", "TUNNELS", "EXCHANGES", "CLASSES", "MEMORY"];
    let row = |TenantReport { name, address, terms, .. }: &TenantReport| {
        let Terms { origin, user, group, max_rate, tunnels, exchanges, classes, memory } = terms.clone();
        let or_dash = |text: Option<String>| text.unwrap_or_else(|| "-".into());
        [
            name.clone(),
            if origin == Origin::File { "file" } else { "live" }.into(),
            address.to_string(),
            or_dash(user),
            or_dash(group),
            or_dash(max_rate.map(|rate| rate.to_string())),
            tunnels.to_string(),
            exchanges.to_string(),
            classes.to_string(),
            format!("{}M", memory.div_ceil(1 << 20)),
        ]
    };
    let rows: Vec<_> = [heading.map(String::from)].into_iter().chain(tenants.iter().map(row)).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
    let mut text = String::new();
    for row in &rows {
        let cells = row.iter().enumerate().map(|(column, cell)| format!("{cell:0$}  ", width(column)));
        let _ = writeln!(text, "{}", cells.collect::<String>().trim_end());
    }
    for tenant in tenants {
        if let Some(fault) = &tenant.fault {
            let _ = writeln!(text, "Fault of {}: {fault}", tenant.name);
        }
    }
    text
}
