//! tokens
use super::Service;
pub(super) const SERVICE: Service = Service { name: "tokens", claim: "", tools: &[], run: |_, _| anyhow::bail!("unwritten") };
