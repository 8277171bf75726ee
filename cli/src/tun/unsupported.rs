//! On Windows and macOS, `connect --tun` says that it needs Linux.

use std::convert::Infallible;
use std::future::{Pending, Ready, pending, ready};

use anyhow::{Result, ensure};

use crate::connect::{self, Settings};
use crate::dialer::Dialer;
use crate::status::TunReport;

#[derive(clap::Args)]
#[group(skip)]
pub(crate) struct ConnectArgs {
    #[arg(long = "tun", id = "tun", conflicts_with = "stdio", hide = true)]
    pub is_on: bool,
    #[arg(long, requires = "tun", hide = true)]
    route: Vec<String>,
}

pub(crate) struct Tun;

impl Tun {
    pub(crate) fn open(args: &connect::Args, _: &Settings) -> Result<Self> {
        ensure!(!args.tun.is_on, "--tun needs Linux; use --listen with --socks");
        Ok(Self)
    }

    pub(crate) fn block_routes(&self, _: &Dialer) -> Ready<Result<()>> {
        ready(Ok(()))
    }

    pub(crate) fn run(&self, _: &Dialer) -> Pending<Result<Infallible>> {
        pending()
    }

    pub(crate) fn status(&self) -> Option<TunReport> {
        None
    }
}
