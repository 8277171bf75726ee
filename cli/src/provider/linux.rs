//! A client's use of a provider's shaper, with `--shaper` or `--device`.

use std::future::pending;
use std::net::SocketAddr;

use anyhow::Result;
use pacer_user::{Client, ClientKey, Name};

use crate::connect::Args;
use crate::uplink::{Source, Uplink};

/// The attachment to the provider's shaper, if there is one that this process must renew.
#[derive(Default)]
pub(crate) struct Provider(Option<Uplink>);

impl Provider {
    /// `None` if `args` name no provider.
    pub(crate) async fn join(
        args: &Args,
        server: SocketAddr,
        key: ClientKey,
        class: Name,
    ) -> Result<Option<(Client, Self)>> {
        if let Some(device) = &args.device {
            return Ok(Some((Client::device(device, server, key, class)?, Self(None))));
        }
        let Some(socket) = &args.shaper else { return Ok(None) };
        let (uplink, attachment) = Uplink::open(Source::Provider(socket.clone())).await?;
        Ok(Some((Client::attach(attachment, server, key, class)?, Self(Some(uplink)))))
    }

    /// Waits until the shaper has gone or is back, and moves `client` accordingly. This is safe to cancel.
    pub(crate) async fn follow(&mut self, client: &Client) -> Result<()> {
        let Some(uplink) = &mut self.0 else { return pending().await };
        Ok(client.reattach(uplink.changed().await?)?)
    }
}
