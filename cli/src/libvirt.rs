//! `pacer shaper libvirt`: XML for the shaping VM and for its guests.

use std::path::PathBuf;

use anyhow::Result;
use pacer_control::config::{Config, DEFAULT_PATH};
use pacer_control::libvirt;
use tracing::warn;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The shaper and its tenants, in TOML
    #[arg(long, value_name = "FILE", default_value = DEFAULT_PATH)]
    config: PathBuf,
    /// Print the element that gives a guest's domain this tenant's region; repeat it for more
    #[arg(long = "tenant", value_name = "NAME")]
    tenants: Vec<String>,
}

pub(crate) async fn run(args: Args) -> Result<()> {
    let (config, additions) = Config::load_with_additions(&args.config)?;
    if !args.tenants.is_empty() {
        return crate::output::print(&libvirt::guest_devices(&config, &args.tenants)?);
    }
    let domain = libvirt::domain_with(&config, &additions).await?;
    if config.vm.is_some_and(|vm| vm.libvirt.is_none()) {
        warn!("add [vm.libvirt] to {} to have `pacer shaper run` start this domain", args.config.display());
    }
    crate::output::print(&domain)
}
