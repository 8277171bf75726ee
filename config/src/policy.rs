//! The `[queue]`, `[client]` and `[path]` tables.

use pacer_abi::{Congestion, Nanos, Policy};

use crate::table::{Entry, Result, Table};
use crate::units::{self, format_duration};

/// Takes these tables out of a classes file.
pub(crate) fn parse(top: &mut Table<'_>) -> Result<Policy> {
    let mut policy = Policy::DEFAULT;
    top.take("queue", |entry| {
        let mut table = entry.table("[queue]")?;
        table.set("per_response", &mut policy.per_response, |entry| {
            at_most(entry, Policy::MAX_PER_RESPONSE)
        })?;
        table.set("per_cell", &mut policy.per_cell, |entry| at_most(entry, Policy::MAX_PER_CELL))?;
        table.finish("in [queue]")
    })?;
    top.take("client", |entry| {
        let mut table = entry.table("[client]")?;
        policy.tunnels = table.take("tunnels", Entry::count)?;
        policy.lanes = table.take("lanes", Entry::count)?;
        policy.flows = table.take("flows", Entry::count)?;
        policy.memory = table.take("memory", |entry| {
            entry.text(r#"a size from "1M" up, in quotes, such as "256M" or "1G""#, |text| {
                units::size(&text.to_lowercase(), units::MEMORY).ok().filter(|&bytes| bytes >= 1 << 20)
            })
        })?;
        table.finish("in [client]")
    })?;
    top.take("path", |entry| {
        let mut table = entry.table("[path]")?;
        table.set("congestion", &mut policy.congestion, |entry| {
            entry.text(r#""bbr" or "cubic""#, |text| match text.to_lowercase().as_str() {
                "bbr" => Some(Congestion::Bbr),
                "cubic" => Some(Congestion::Cubic),
                _ => None,
            })
        })?;
        table.finish("in [path]")
    })?;
    Ok(policy)
}

fn at_most(entry: &Entry<'_>, limit: Nanos) -> Result<Nanos> {
    let time = entry.duration()?;
    if time <= limit { Ok(time) } else { Err(entry.expected(&format!("at most {}", format_duration(limit)))) }
}
