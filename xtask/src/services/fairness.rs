//! fairness
use super::Service;
pub(super) const SERVICE: Service = Service { name: "fairness", claim: "", tools: &[], run: |_, _| anyhow::bail!("unwritten") };
