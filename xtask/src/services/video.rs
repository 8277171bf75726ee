//! video
use super::Service;
pub(super) const SERVICE: Service = Service { name: "video", claim: "", tools: &[], run: |_, _| anyhow::bail!("unwritten") };
