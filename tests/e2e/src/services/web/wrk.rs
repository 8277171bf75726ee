//! Load from wrk.

use std::time::Duration;

use anyhow::{Context, Result};
use pacer_build::tools::WRK;
use pacer_rig::netns::Namespace;
use pacer_rig::process::CommandExt;
use pacer_rig::scratch::Scratch;

/// Asks for `paths` in turn, and ends with a line of JSON.
const SCRIPT: &str = r#"
local turn = 0
function request()
  turn = turn % #paths + 1
  return wrk.format("GET", paths[turn])
end
function done(summary, latency)
  local e = summary.errors
  print(string.format("[%d, %d, %d, %d, %d, %d]", summary.requests, e.connect + e.read + e.write + e.status + e.timeout,
    summary.duration, latency:percentile(50), latency.mean, latency:percentile(99)))
end
"#;

#[derive(Clone, Copy)]
pub(super) struct Load {
    pub(super) connections: u32,
    pub(super) answered: u64,
    pub(super) failed: u64,
    pub(super) per_second: f64,
    pub(super) median: Duration,
    pub(super) mean: Duration,
    pub(super) p99: Duration,
}

impl Load {
    /// Each connection is kept alive, and asks again as soon as it has an answer.
    pub(super) fn run(
        scratch: &Scratch,
        host: &Namespace,
        site: &str,
        paths: &[String],
        connections: u32,
        seconds: u32,
    ) -> Result<Self> {
        let list: String = paths.iter().map(|path| format!("{path:?},")).collect();
        let script = scratch.write("paths.lua", format!("local paths = {{{list}}}{SCRIPT}"))?;
        let mut wrk = host.enter(&WRK.command());
        wrk.args(["--threads", "1", "--timeout", "30s", "--connections", &connections.to_string()]);
        let report =
            wrk.args(["--duration", &seconds.to_string(), "--script"]).arg(script).arg(site).read()?;
        let [answered, failed, times @ ..]: [u64; 6] =
            serde_json::from_str(report.lines().last().unwrap_or_default())
                .with_context(|| format!("wrk printed {report:?}"))?;
        let [time, median, mean, p99] = times.map(Duration::from_micros);
        Ok(Self {
            connections,
            answered,
            failed,
            per_second: answered as f64 / time.as_secs_f64(),
            median,
            mean,
            p99,
        })
    }
}
