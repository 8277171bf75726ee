//! ssh
use super::Service;
pub(super) const SERVICE: Service = Service { name: "ssh", claim: "", tools: &[], run: |_, _| anyhow::bail!("unwritten") };
