//! web
use super::Service;
pub(super) const SERVICE: Service = Service { name: "web", claim: "", tools: &[], run: |_, _| anyhow::bail!("unwritten") };
