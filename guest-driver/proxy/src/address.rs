//! Addresses as people type them.

use std::fmt;
use std::net::SocketAddr;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use tokio::net::lookup_host;

/// `HOST:PORT`, where the host is a name, an IPv4 address, or an IPv6 address in brackets.
#[derive(Clone, Debug)]
pub struct Address(String);

impl Address {
    /// Every address that the host has now, best first. There is at least one.
    pub async fn resolve(&self) -> Result<Vec<SocketAddr>> {
        let addresses: Vec<_> =
            lookup_host(&self.0).await.with_context(|| format!("cannot resolve {self}"))?.collect();
        ensure!(!addresses.is_empty(), "{self} has no address");
        Ok(addresses)
    }
}

impl FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let named =
            text.split_once(':').is_some_and(|(host, port)| !host.is_empty() && port.parse::<u16>().is_ok());
        if named || text.parse::<SocketAddr>().is_ok() {
            Ok(Self(text.to_owned()))
        } else {
            Err("expected HOST:PORT, such as 127.0.0.1:7443, [::1]:7443 or localhost:7443")
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
