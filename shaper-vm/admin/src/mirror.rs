//! The JSON form of types whose own crates do without serde, for `#[serde(with = "...")]`.

#![allow(missing_docs, reason = "each field is documented on the type that it mirrors")]

use pacer_abi::Nanos;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
#[serde(remote = "pacer_engine::Config", deny_unknown_fields)]
pub struct Config {
    cell_size: usize,
    epoch: Nanos,
    batch_limit: usize,
    heartbeat: Nanos,
    ack_delay: Nanos,
    guest_delay: Nanos,
    handshake_delay: Nanos,
    renew_after: Nanos,
    renew_packets: u64,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "pacer_engine::TenantConfig", deny_unknown_fields)]
pub struct TenantConfig {
    #[serde(with = "Geometry")]
    geometry: pacer_abi::Geometry,
    outward: bool,
    min_spacing: Nanos,
    max_rate: Option<u32>,
    max_classes: usize,
    #[serde(with = "name")]
    family: Option<pacer_abi::Name>,
    interval: Option<Nanos>,
}

mod name {
    use pacer_abi::Name;
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    pub(super) fn serialize<S: Serializer>(name: &Option<Name>, to: S) -> Result<S::Ok, S::Error> {
        name.as_ref().map(Name::as_str).serialize(to)
    }

    pub(super) fn deserialize<'a, D: Deserializer<'a>>(from: D) -> Result<Option<Name>, D::Error> {
        let text = Option::<String>::deserialize(from)?;
        text.map(|text| Name::new(&text).ok_or_else(|| D::Error::custom("not a name"))).transpose()
    }
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "pacer_abi::Traffic")]
pub struct Traffic {
    cells_sent: u64,
    cells_received: u64,
    cells_lost: u64,
    notes_sent: u64,
    bytes_sent: u64,
    key_renewals: u64,
    tunnels: u64,
    exchanges: u64,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "pacer_abi::Geometry", deny_unknown_fields)]
pub struct Geometry {
    payload: u32,
    tunnels: u32,
    lanes: u32,
    depth: u32,
    cells: u32,
    event_words: u32,
    command_words: u32,
}
