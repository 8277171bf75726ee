//! The `[[forward]]` and `[socks]` tables of a client's file.

use std::time::Duration;

use pacer_abi::{MILLIS, Name};
use pacer_config::table::{Entry, Result, Table};
use pacer_config::units;
use pacer_core::MAX_LEASE_GRID;

use super::{Route, Routes, Target, TunnelSpec};
use crate::address::Address;
use crate::socks::Destination;
use crate::socks::pattern::{Conflict, Pattern};

/// A guest core has 64 dials, and a tunnel takes up to four while it races its server's addresses.
const MAX_TUNNELS: usize = 16;
const MAX_ROUTES: usize = 256;
/// Each connection is compared with all of them.
const MAX_PATTERNS: usize = 4096;

impl Routes {
    /// Takes the routes out of a client's file. One with no `class` or `lease_grid` has those of `default`.
    pub fn take_from(&mut self, top: &mut Table<'_>, default: TunnelSpec) -> Result<()> {
        top.take("forward", |entry| {
            let forwards = entry.tables("a list of tables, each under a line [[forward]]")?;
            forwards.into_iter().try_for_each(|table| self.read_forward(entry, table, default))
        })?;
        top.take("socks", |entry| self.read_socks(entry, default)).map(drop)
    }

    fn read_forward(
        &mut self,
        forwards: &Entry<'_>,
        mut table: Table<'_>,
        default: TunnelSpec,
    ) -> Result<()> {
        let (listen, tunnel) = self.take_start(forwards, &mut table, default)?;
        let to = table.take("to", |entry| {
            entry.text(r#"a host and a port, in quotes, such as "db.example.com:5432""#, |text| {
                Destination::parse(text.trim())
            })
        })?;
        table.finish("in [[forward]]")?;
        let tunnel =
            self.limited_index_of(forwards, TunnelSpec { names_destinations: to.is_some(), ..tunnel })?;
        self.routes.push(Route {
            listen: vec![listen?],
            tunnel,
            target: to.map_or(Target::Backend, Target::Destination),
        });
        Ok(())
    }

    fn read_socks(&mut self, socks: &Entry<'_>, default: TunnelSpec) -> Result<()> {
        let mut table = socks.table("[socks]")?;
        let (listen, own) =
            self.take_start(socks, &mut table, TunnelSpec { names_destinations: true, ..default })?;
        let destinations = table.take("destinations", |entry| entry.table("[socks.destinations]"))?;
        table.finish("in [socks]")?;

        let (tunnel, mut patterns) = (self.limited_index_of(socks, own)?, Vec::new());
        for entry in destinations.into_iter().flat_map(Table::into_entries) {
            let pattern = Pattern::parse(entry.name.trim()).map_err(|_| {
                let form = r#"write a pattern as for --allow, in quotes, as in "*.example.com:443" = "web""#;
                entry.error(format!("`{}` is no destination; {form}", entry.name.escape_debug()))
            })?;
            for (other, _) in &patterns {
                let complaint = match pattern.conflict_with(other) {
                    Some(Conflict::Same) => format!("{pattern} is listed twice; remove one"),
                    Some(Conflict::PortsOverlap) => format!("{pattern} and {other} share ports; narrow one"),
                    None => continue,
                };
                return Err(entry.error(complaint));
            }
            if patterns.len() == MAX_PATTERNS {
                return Err(
                    entry.error(format!("more than the limit of {MAX_PATTERNS} destinations; use wildcards"))
                );
            }
            patterns
                .push((pattern, self.limited_index_of(&entry, TunnelSpec { class: class(&entry)?, ..own })?));
        }
        self.routes.push(Route { listen: vec![listen?], tunnel, target: Target::Socks(patterns) });
        Ok(())
    }

    /// Takes the settings that every route has. The inner error is a missing `listen`, which is reported last, since a
    /// misspelt one is the likelier cause.
    fn take_start(
        &self,
        parent: &Entry<'_>,
        table: &mut Table<'_>,
        mut tunnel: TunnelSpec,
    ) -> Result<(Result<Address>, TunnelSpec)> {
        let place = table.first().unwrap_or(parent);
        if self.routes.len() == MAX_ROUTES {
            return Err(
                place.error(format!("more than the limit of {MAX_ROUTES} local addresses; use [socks]"))
            );
        }
        let missing =
            place.error(r#"this table has no address; add a line such as `listen = "127.0.0.1:9000"`"#);
        let listen = table.take("listen", |entry| self.free_address(entry))?;
        table.set("class", &mut tunnel.class, class)?;
        table.set("lease_grid", &mut tunnel.lease_grid, |entry| {
            entry.text(r#"a time from "1ms" to "1h", in quotes"#, parse_lease_grid).map(Some)
        })?;
        Ok((listen.ok_or(missing), tunnel))
    }

    fn free_address(&self, entry: &Entry<'_>) -> Result<Address> {
        let form = r#"a host and a port, in quotes, such as "127.0.0.1:9000""#;
        let address: Address = entry.text(form, |text| text.trim().parse().ok())?;
        if address.port != 0 && self.listen().flatten().any(|other| *other == address) {
            return Err(entry.error(format!("{address} is given twice; choose another port")));
        }
        Ok(address)
    }

    fn limited_index_of(&mut self, place: &Entry<'_>, tunnel: TunnelSpec) -> Result<usize> {
        let limit =
            || place.error(format!("more than the limit of {MAX_TUNNELS} tunnels; use fewer classes"));
        Some(self.index_of(tunnel)).filter(|&index| index < MAX_TUNNELS).ok_or_else(limit)
    }
}

fn class(entry: &Entry<'_>) -> Result<Name> {
    entry.text(r#"the name of one of the server's classes, in quotes, such as "web""#, |text| {
        Name::new(text.trim())
    })
}

/// Reads the period of a lease grid: a time with its unit, from 1 ms to 1 h.
pub fn parse_lease_grid(text: &str) -> Option<Duration> {
    units::duration(text)
        .filter(|period| (MILLIS..=MAX_LEASE_GRID).contains(period))
        .map(Duration::from_nanos)
}
