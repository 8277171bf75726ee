//! Prometheus metrics, in its text format. `docs/operate/metrics.md` lists them.

pub mod http;
mod page;

use std::time::Duration;

pub use self::page::Page;
use crate::usage::Usage;
use crate::{Meter, Terms};

/// In the order of [`Usage::NAMES`].
const USAGE: [(&str, &str); Usage::NAMES.len()] = [
    ("pacer_tenant_sent_bytes_total", "UDP payload bytes sent, padding included."),
    ("pacer_tenant_cells_sent_total", "Cells sent, dummies and replacements included."),
    ("pacer_tenant_cells_received_total", "Authentic, new cells received."),
    ("pacer_tenant_cells_lost_total", "Cells that the network lost."),
    ("pacer_tenant_tunnels_total", "Tunnels started."),
    ("pacer_tenant_exchanges_total", "Exchanges started."),
];

/// A tenant's quota, if it has one.
type Quota = fn(&Terms) -> Option<u64>;

const QUOTAS: [(&str, &str, Quota); 5] = [
    ("pacer_tenant_quota_cells_per_second", "The most cells sent.", |terms| terms.max_rate.map(u64::from)),
    ("pacer_tenant_quota_tunnels", "The most tunnels at once.", |terms| Some(terms.tunnels.into())),
    ("pacer_tenant_quota_exchanges", "The most exchanges at once.", |terms| Some(terms.exchanges.into())),
    ("pacer_tenant_quota_classes", "The most classes.", |terms| Some(terms.classes as u64)),
    ("pacer_tenant_quota_memory_bytes", "The most memory.", |terms| Some(terms.memory as u64)),
];

/// The page for a scraper. Usage should be saved every `interval`, and last was `unsaved` ago.
pub fn render(meter: &Meter, interval: Duration, unsaved: Duration) -> String {
    let mut page = Page::default();
    let Meter { kind, tenants, .. } = meter;
    page.single("pacer_shaper_up", "Whether a shaper is running.", u8::from(kind.is_some()));
    let kinds = kind.iter().map(|kind| (kind, 1));
    page.labelled("pacer_shaper_info", "The running shaper's kind: hosted, kvm or tcg.", "kind", kinds);
    page.single("pacer_shaper_restarts_total", "Shapers that became ready after the first.", meter.restarts);
    page.single("pacer_shaper_draining", "Whether a drain has begun.", u8::from(meter.draining));
    page.single("pacer_link_up", "Whether the shaper's link is up.", u8::from(meter.link));
    page.single("pacer_epochs_total", "Epochs run, with or without packets to send.", meter.epochs.total);
    page.single("pacer_missed_deadlines_total", "Epochs whose batch was late.", meter.missed.total);
    if kind.is_some() {
        let margin = Duration::from_nanos(meter.margin).as_secs_f64();
        page.single("pacer_margin_seconds", "How long before its boundary a batch is to be ready.", margin);
    }
    if let Some(spare) = meter.spare_regions {
        page.single("pacer_spare_regions", "The VM's regions that new tenants could have.", spare);
    }
    page.single("pacer_usage_interval_seconds", "How often usage is to be saved.", interval.as_secs_f64());
    page.single("pacer_usage_unsaved_seconds", "The time since usage was last saved.", unsaved.as_secs());

    let served = tenants.iter().map(|(name, account)| (name, u8::from(account.served)));
    page.labelled("pacer_tenant_served", "Whether the shaper has taken the tenant on.", "tenant", served);
    for (index, (name, help)) in USAGE.into_iter().enumerate() {
        let totals = tenants.iter().map(|(name, account)| (name, account.total.0[index]));
        page.labelled(name, help, "tenant", totals);
    }
    for (name, help, quota) in QUOTAS {
        let quotas = tenants.iter().filter_map(|(name, account)| Some((name, quota(&account.terms)?)));
        page.labelled(name, help, "tenant", quotas);
    }
    page.into()
}
