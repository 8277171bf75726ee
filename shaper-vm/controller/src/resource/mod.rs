//! The custom resources. The comments on their fields are what `kubectl explain` shows.

mod id;
mod shaper;
mod tenant;
mod units;

use std::collections::BTreeMap;

use anyhow::Result;
use kube::CustomResourceExt;

pub(crate) use self::id::Id;
pub(crate) use self::shaper::{Assignment, Outcome, Revision, Shaper, ShaperSpec, ShaperStatus};
pub(crate) use self::tenant::{Condition, NodeStatus, Settings, Tenant, TenantStatus};
pub(crate) use self::units::{Memory, Time};

pub(crate) type Labels = BTreeMap<String, String>;

/// The chart's `files/crds.yaml`.
pub(crate) fn definitions() -> Result<String> {
    let documents = serde_saphyr::to_string_multiple(&[Tenant::crd(), Shaper::crd()])?;
    Ok(format!("# Written by `pacer-controller crds`, from shaper-vm/controller/src/resource.\n{documents}"))
}

/// Whether `labels` has all of `selector`.
pub(crate) fn selects(selector: &Labels, labels: &Labels) -> bool {
    selector.iter().all(|(key, value)| labels.get(key) == Some(value))
}

/// Reads `KEY=VALUE`.
pub(crate) fn read_label(text: &str) -> Option<(String, String)> {
    let (key, value) = text.split_once('=')?;
    let (key, value) = (key.trim(), value.trim());
    let is_plain =
        |text: &str| text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_./".contains(&byte));
    (!key.is_empty() && is_plain(key) && is_plain(value)).then(|| (key.into(), value.into()))
}
