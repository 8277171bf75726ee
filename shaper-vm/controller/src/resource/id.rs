//! What a shaper calls a `Tenant`.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

const PREFIX: &str = "k8s-";
/// The last group of a UID, all of which is random.
const DIGITS: usize = 12;

// The API server draws UIDs, so nobody can choose an id, and an object that is made again gets another.
/// The tenant's name in shapers, their metrics and their usage records: k8s, and the last groups of the UIDs of the
/// Namespace and of the Tenant.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Id(#[schemars(regex(pattern = "^k8s-[0-9a-f]{12}-[0-9a-f]{12}$"))] String);

impl Id {
    pub(crate) fn new(namespace_uid: &str, tenant_uid: &str) -> Option<Self> {
        let [namespace, tenant] = [namespace_uid, tenant_uid].map(|uid| uid.rsplit('-').next());
        Self::parse(&format!("{PREFIX}{}-{}", namespace?, tenant?))
    }

    /// `None` for the name of a tenant that is not a resource's.
    pub(crate) fn parse(name: &str) -> Option<Self> {
        let is_group = |group: &str| {
            group.len() == DIGITS && group.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
        };
        let (namespace, tenant) = name.strip_prefix(PREFIX)?.split_once('-')?;
        (is_group(namespace) && is_group(tenant)).then(|| Self(name.into()))
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_shows_both_uids_and_no_other_name_is_one() {
        let id = Id::new("6f1c2a90-1111-4222-8333-0123456789ab", "d4e5f6a7-4444-4555-9666-ba9876543210");
        assert_eq!(id.unwrap().as_str(), "k8s-0123456789ab-ba9876543210");
        for name in
            ["alice", "k8s-alice-web", "k8s-0123456789ab-ba9876543210-", "k8s-0123456789AB-ba9876543210"]
        {
            assert_eq!(Id::parse(name), None, "{name}");
        }
    }
}
