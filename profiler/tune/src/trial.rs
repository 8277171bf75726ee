//! Trying classes for real: every URL once, and some loads often enough for an audit.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use pacer_audit::{Audit, Sighting};

use crate::browser::{self, Cache};
use crate::http::{self, Client, Header};
use crate::page_load::PageLoad;
use crate::site::{Resource, Site};
use crate::tunnel::{Tunnel, Tunnels};
use crate::{parallel, report};

/// A URL fails only if it fails so many times. A stall of this machine can reset any one response.
const ATTEMPTS: usize = 3;
/// The most pages or files that an audit compares.
const LABELS: usize = 6;
/// The captures that it takes in all, unless the user says how many.
const CAPTURES: usize = 120;

/// How to fetch every URL.
pub(crate) struct Fetching {
    /// The connections in each tunnel.
    pub(crate) connections: usize,
    pub(crate) encoding: Option<Header>,
    /// Only so much of a body is read.
    pub(crate) limit: u64,
}

/// Fetches each of the resources through one of the tunnels. Returns how many needed more than one attempt.
pub(crate) fn fetch_all(
    site: &Site,
    resources: &[&Resource],
    tunnels: &Tunnels,
    how: &Fetching,
) -> Result<usize> {
    let connections = tunnels.clients.iter().cycle().take(how.connections * tunnels.clients.len());
    let clients: Vec<_> = connections.map(|tunnel| (tunnel, Client::new(tunnel.address))).collect();
    let outcomes = parallel::map("fetching", &clients, resources, |(tunnel, client), resource| {
        let fetch =
            || http::finish(client.get(&resource.url, how.encoding.clone())?, &[resource.status], how.limit);
        let outcome = retry(fetch).map_err(|error| format!("{} ({error:#})", site.name(&resource.url)));
        // Nothing reads these packets.
        tunnel.tap.take();
        outcome
    });
    let failures: Vec<_> = outcomes.iter().filter_map(|outcome| outcome.as_ref().err()).collect();
    if !failures.is_empty() {
        bail!("{} URLs do not come through the tunnel: {}", failures.len(), report::some_of(&failures));
    }
    Ok(outcomes.iter().flatten().filter(|((), attempts)| *attempts > 1).count())
}

/// The first success, and the attempts that it took.
fn retry<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<(T, usize)> {
    let early = (1..ATTEMPTS).find_map(|number| Some((attempt().ok()?, number)));
    early.map_or_else(|| Ok((attempt()?, ATTEMPTS)), Ok)
}

/// Some loads that should look alike: the smallest, the largest, and others evenly between them.
pub(crate) fn spread<'a>(mut loads: Vec<&'a PageLoad<'a>>) -> Vec<&'a PageLoad<'a>> {
    loads.sort_by_key(|load| (load.bytes(), load.content().digest));
    loads.dedup_by_key(|load| load.content().digest);
    let count = loads.len().min(LABELS);
    (0..count).map(|step| loads[step * (loads.len() - 1) / (count - 1).max(1)]).collect()
}

/// What one load took.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Cost {
    /// The UDP payload of its cells and notes, in both directions.
    pub(crate) bytes: u64,
    pub(crate) time: Duration,
}

/// Watches loads through the tunnels.
pub(crate) struct Observer<'a> {
    pub(crate) tunnels: &'a Tunnels,
    /// A load is over when no cell has passed for this long.
    pub(crate) gap: Duration,
}

impl Observer<'_> {
    /// Waits for what the tunnels were doing to end.
    pub(crate) fn settle(&self) -> Result<()> {
        let clients = &self.tunnels.clients;
        parallel::map("waiting", clients, clients, |_, tunnel| tunnel.tap.wait_for_quiet(self.gap))
            .into_iter()
            .collect()
    }

    /// The median cost of a load with a cold cache, over one in each tunnel.
    pub(crate) fn cost(&self, load: &PageLoad<'_>) -> Result<Cost> {
        let clients = &self.tunnels.clients;
        let captures =
            parallel::map("timing", clients, clients, |tunnel, _| self.capture(tunnel, load, Cache::Cold));
        let size = |packets: Vec<Sighting>| packets.iter().map(|packet| u64::from(packet.size)).sum::<u64>();
        let costs = captures.into_iter().map(|capture| capture.map(|(time, packets)| (time, size(packets))));
        let (times, bytes) = costs.collect::<Result<(Vec<_>, Vec<_>)>>()?;
        Ok(Cost { bytes: median(bytes), time: median(times) })
    }

    /// Loads each `rounds` times in shuffled order, with cold and warm caches by turns, and judges the packets.
    pub(crate) fn audit(&self, site: &Site, loads: &[&PageLoad<'_>], rounds: Option<usize>) -> Result<Audit> {
        let rounds = rounds.unwrap_or(CAPTURES.div_ceil(loads.len()));
        let caches = [Cache::Cold, Cache::Warm].into_iter().cycle().take(rounds);
        let mut jobs: Vec<_> =
            caches.flat_map(|cache| (0..loads.len()).map(move |label| (label, cache))).collect();
        fastrand::Rng::with_seed(1).shuffle(&mut jobs);
        let captures = parallel::map("auditing", &self.tunnels.clients, &jobs, |tunnel, &(label, cache)| {
            Ok((label, self.capture(tunnel, loads[label], cache)?.1))
        });
        let labels = loads.iter().map(|load| site.name(&load.document().url)).collect();
        Audit::of_sightings(labels, captures.into_iter().collect::<Result<_>>()?, self.gap)
    }

    /// A load that fails is tried again, and its capture shows both attempts.
    fn capture(
        &self,
        tunnel: &Tunnel,
        load: &PageLoad<'_>,
        cache: Cache,
    ) -> Result<(Duration, Vec<Sighting>)> {
        tunnel.tap.take();
        let (time, _) =
            retry(|| browser::load(load, tunnel.address, cache)).context("a load failed in the tunnel")?;
        tunnel.tap.wait_for_quiet(self.gap)?;
        Ok((time, tunnel.tap.take()))
    }
}

/// There is at least one value.
pub(crate) fn median<T: Ord>(mut values: Vec<T>) -> T {
    values.sort_unstable();
    values.swap_remove(values.len() / 2)
}
