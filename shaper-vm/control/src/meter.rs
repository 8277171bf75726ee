//! Turns a supervisor's reports, whose counters start again with each shaper, into totals that do not.
//!
//! Metrics and usage records are made from a [`Meter`] alone, and it copies from a report only what is public.

use std::collections::BTreeMap;
use std::mem;

use pacer_abi::Nanos;

use crate::usage::{Time, Totals, Usage};
use crate::{Report, Terms};

/// What has been counted since the supervisor started.
#[derive(Default)]
pub struct Meter {
    /// The usage that is to be billed.
    pub book: Totals,
    /// The kind of the shaper that is running.
    pub(crate) kind: Option<String>,
    pub(crate) link: bool,
    pub(crate) draining: bool,
    pub(crate) margin: Nanos,
    pub(crate) spare_regions: Option<usize>,
    pub(crate) restarts: u64,
    pub(crate) epochs: Counter,
    pub(crate) missed: Counter,
    pub(crate) tenants: BTreeMap<String, TenantMeter>,
}

/// One of the shaper's counters.
#[derive(Default)]
pub(crate) struct Counter {
    pub(crate) total: u64,
    reading: u64,
}

impl Counter {
    fn observe(&mut self, reading: u64) {
        self.total = self.total.saturating_add(reading.saturating_sub(self.reading));
        self.reading = self.reading.max(reading);
    }
}

/// A tenant that is in the configuration.
#[derive(Default)]
pub(crate) struct TenantMeter {
    pub(crate) served: bool,
    pub(crate) terms: Terms,
    pub(crate) total: Usage,
    /// The highest reading in this admission.
    reading: Usage,
    admission: Option<u64>,
}

impl Meter {
    /// Takes the next report.
    ///
    /// A counter has started again only if the report says so. To infer that from a fall would count everything
    /// twice after one reading that is missing, and would overlook a restart that is quickly overtaken.
    pub fn observe(&mut self, report: &Report, now: Time) {
        if mem::replace(&mut self.restarts, report.restarts) != report.restarts {
            (self.epochs.reading, self.missed.reading) = (0, 0);
        }
        self.epochs.observe(report.epochs);
        self.missed.observe(report.missed);
        self.draining = report.draining;
        self.kind.clone_from(&report.kind);
        (self.link, self.margin, self.spare_regions) = (report.link, report.margin, report.spare_regions);

        let mut before = mem::take(&mut self.tenants);
        for tenant in &report.tenants {
            let mut meter = before.remove(&tenant.name).unwrap_or_default();
            meter.terms.clone_from(&tenant.terms);
            meter.served = tenant.admission.is_some();
            if meter.served {
                if mem::replace(&mut meter.admission, tenant.admission) != tenant.admission {
                    meter.reading = Usage::default();
                }
                let added = meter.reading.advance_to(tenant.traffic.into());
                meter.total += added;
                self.book.add(&tenant.name, added, now);
            }
            self.tenants.insert(tenant.name.clone(), meter);
        }
    }
}
