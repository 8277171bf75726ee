//! The flag that says how long a service may take to stop.

use std::time::Duration;

use pacer_config::units;
use pacer_control::admin::MAX_DRAIN;

#[derive(clap::Args)]
#[group(skip)]
pub(crate) struct DrainArgs {
    /// How long running exchanges have after SIGTERM or SIGINT
    #[arg(long = "drain", value_name = "TIME", default_value = "2s", value_parser = parse_time_limit)]
    pub time_limit: Duration,
}

pub(crate) fn parse_time_limit(text: &str) -> Result<Duration, &'static str> {
    (units::duration(text).map(Duration::from_nanos).filter(|&timeout| timeout <= MAX_DRAIN))
        .ok_or("give a time with its unit, from 0s to 24h")
}
