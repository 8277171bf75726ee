//! The running totals, and which of them are not yet saved.

use std::collections::BTreeMap;

use chrono::NaiveDate;

use super::{Record, Time, Usage};

/// One series for each day and tenant.
#[derive(Default)]
pub struct Totals(BTreeMap<(NaiveDate, String), Series>);

struct Series {
    record: Record,
    saved: Usage,
}

impl Totals {
    /// Charges a tenant.
    pub fn add(&mut self, tenant: &str, usage: Usage, now: Time) {
        if usage == Usage::default() {
            return;
        }
        let Series { record, .. } = self.0.entry((now.date_naive(), tenant.into())).or_insert_with(|| {
            let (series, usage) = (now.timestamp_micros(), Usage::default());
            Series { record: Record { time: now, tenant: tenant.into(), series, usage }, saved: usage }
        });
        record.time = now;
        record.usage += usage;
    }

    /// The records to write, by day.
    pub fn unsaved(&self) -> Vec<Record> {
        let unsaved = self.0.values().filter(|series| series.saved != series.record.usage);
        unsaved.map(|series| series.record.clone()).collect()
    }

    /// Notes that records from [`Self::unsaved`] are on the disk, and forgets past days that are fully saved.
    pub fn saved(&mut self, records: Vec<Record>, now: Time) {
        for record in records {
            if let Some(series) = self.0.get_mut(&(record.time.date_naive(), record.tenant)) {
                series.saved = record.usage;
            }
        }
        self.0.retain(|(day, _), series| *day == now.date_naive() || series.saved != series.record.usage);
    }
}
