//! The `[metrics]` table, and `usage_interval`.

use std::net::SocketAddr;
use std::time::Duration;

use pacer_config::table::{Entry, Result, Table};

const DEFAULT_INTERVAL: Duration = Duration::from_secs(10);

/// Where the provider's counters go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Metering {
    /// Where to serve Prometheus metrics, if anywhere.
    pub listen: Option<SocketAddr>,
    /// How often usage records reach the disk.
    pub usage_interval: Duration,
}

impl Metering {
    pub(super) fn read(top: &mut Table<'_>) -> Result<Self> {
        let usage_interval = top.take("usage_interval", read_interval)?.unwrap_or(DEFAULT_INTERVAL);
        Ok(Self { listen: top.take("metrics", read_listen)?, usage_interval })
    }
}

fn read_interval(entry: &Entry<'_>) -> Result<Duration> {
    let interval = Duration::from_nanos(entry.duration()?);
    let allowed = Duration::from_secs(1)..=Duration::from_secs(3600);
    allowed.contains(&interval).then_some(interval).ok_or_else(|| entry.expected(r#"from "1s" to "1h""#))
}

fn read_listen(entry: &Entry<'_>) -> Result<SocketAddr> {
    let mut table = entry.table("[metrics]")?;
    let listen = table.take("listen", |entry| {
        entry.text(r#"an IP address and a port, such as "127.0.0.1:9464""#, |text| text.trim().parse().ok())
    })?;
    table.finish("in [metrics]")?;
    listen.ok_or_else(|| entry.error(r#"[metrics] has no address; add listen = "127.0.0.1:9464""#))
}
