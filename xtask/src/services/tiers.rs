//! tiers
use super::Service;
pub(super) const SERVICE: Service = Service { name: "tiers", claim: "", tools: &[], run: |_, _| anyhow::bail!("unwritten") };
