//! On Windows and macOS, a client always runs its own shaper.

use std::future::pending;
use std::net::SocketAddr;

use anyhow::Result;
use pacer_user::{Client, ClientKey, Name};

use crate::connect::Args;

#[derive(Default)]
pub(crate) struct Provider {}

impl Provider {
    pub(crate) async fn join(
        _: &Args,
        _: SocketAddr,
        _: ClientKey,
        _: Name,
    ) -> Result<Option<(Client, Self)>> {
        Ok(None)
    }

    pub(crate) async fn follow(&mut self, _: &Client) -> Result<()> {
        pending().await
    }
}
