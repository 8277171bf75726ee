//! The running totals, and which of them the disk lacks.

use std::collections::BTreeMap;

use chrono::NaiveDate;

use super::{Record, Time, Usage};

/// One series for each day and tenant.
#[derive(Default)]
pub struct Book(BTreeMap<(NaiveDate, String), Page>);

struct Page {
    record: Record,
    saved: Usage,
}

impl Book {
    /// Charges a tenant.
    pub fn add(&mut self, tenant: &str, usage: Usage, now: Time) {
        if usage == Usage::default() {
            return;
        }
        let Page { record, .. } = self.0.entry((now.date_naive(), tenant.into())).or_insert_with(|| {
            let (series, usage) = (now.timestamp_micros(), Usage::default());
            Page { record: Record { time: now, tenant: tenant.into(), series, usage }, saved: usage }
        });
        record.time = now;
        record.usage += usage;
    }

    /// The records to write, by day.
    pub fn unsaved(&self) -> Vec<Record> {
        let unsaved = self.0.values().filter(|page| page.saved != page.record.usage);
        unsaved.map(|page| page.record.clone()).collect()
    }

    /// Notes that records from [`Self::unsaved`] are on the disk, and forgets the days that are settled.
    pub fn saved(&mut self, records: Vec<Record>, now: Time) {
        for record in records {
            if let Some(page) = self.0.get_mut(&(record.time.date_naive(), record.tenant)) {
                page.saved = record.usage;
            }
        }
        self.0.retain(|(day, _), page| *day == now.date_naive() || page.saved != page.record.usage);
    }
}
