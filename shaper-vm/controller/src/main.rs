//! Keeps a provider's shapers in line with the `Tenant` resources of a Kubernetes cluster.
//!
//! One [`cluster`] controller makes every decision, and writes each node's share to that node's `Shaper` object. The
//! [`node`] agent beside each shaper watches that one object, and reports in its status. So no agent hears of another's
//! writes, and none needs any right to a tenant's namespace. `docs/operate/kubernetes-provider.md` is the manual.

mod cluster;
mod health;
mod mirror;
mod node;
mod resource;

use std::convert::Infallible;
use std::net::SocketAddr;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Parser, Subcommand};
use kube::{Client, Config};
use tokio::signal::unix::{SignalKind, signal};

use crate::health::Readiness;

/// Ends a list that never comes. A quiet watch ends by itself within five minutes.
const READ_TIMEOUT: Duration = Duration::from_secs(360);

/// Keeps a provider's Pacer shapers in line with the Tenant resources of a Kubernetes cluster
///
/// It reaches the API server by $KUBECONFIG, or else as its pod's service account.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Answer /livez and /readyz over HTTP at this address
    #[arg(long, global = true, value_name = "IP:PORT")]
    health: Option<SocketAddr>,
}

#[derive(Subcommand)]
enum Command {
    /// Check Tenants against their grants, assign them to nodes, and keep their volumes and statuses
    Cluster(cluster::Options),
    /// Give one node's shaper the tenants that are assigned to it
    Node(node::Options),
    /// Print the CustomResourceDefinitions
    Crds,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_ansi(false).with_target(false).init();
    let outcome = run(Arguments::parse()).await;
    outcome
        .inspect_err(|error| eprintln!("error: {error:#}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

async fn run(Arguments { command, health }: Arguments) -> Result<()> {
    match command {
        Command::Cluster(options) => {
            serve(health, async |client, ready| cluster::run(options, client, ready).await).await
        }
        Command::Node(options) => {
            serve(health, async |client, ready| node::run(options, client, ready).await).await
        }
        Command::Crds => resource::definitions().map(|text| print!("{text}")),
    }
}

async fn serve(
    health: Option<SocketAddr>,
    work: impl AsyncFnOnce(Client, &Readiness) -> Infallible,
) -> Result<()> {
    // Any moment is a safe one to stop at, but a container's first process gets only the signals that it asks for.
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut config = Config::infer().await.context("cannot find the API server; set KUBECONFIG")?;
    config.read_timeout = Some(READ_TIMEOUT);
    let client = Client::try_from(config)?;
    let readiness = Readiness::serve(health).await?;
    tokio::select! {
        never = work(client, &readiness) => match never {},
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    }
}
