//! browsing
use super::Service;
pub(super) const SERVICE: Service = Service { name: "browsing", claim: "", tools: &[], run: |_, _| anyhow::bail!("unwritten") };
