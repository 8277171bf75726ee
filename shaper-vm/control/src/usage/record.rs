//! One line of a usage file: a CRC-32 in hexadecimal, a space, and the JSON that it covers.

use chrono::SecondsFormat;
use serde_json::json;

use super::{Time, Usage};

const VERSION: u32 = 1;

/// What a tenant had used by some time, since the start of a series.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    /// When the total last grew. It is stored in whole seconds.
    pub time: Time,
    /// The tenant's name.
    pub tenant: String,
    /// Names the running total: its start, in microseconds of Unix time. A series stays within one file.
    pub series: i64,
    /// The running total.
    pub usage: Usage,
}

impl Record {
    /// The line, with its ending.
    pub fn line(&self) -> String {
        let time = self.time.to_rfc3339_opts(SecondsFormat::Secs, true);
        let body = json!([VERSION, time, self.tenant, self.series, self.usage.0]).to_string();
        format!("{:08x} {body}\n", crc32fast::hash(body.as_bytes()))
    }

    /// Reads a line without its ending, or says what is wrong with it.
    pub(super) fn parse(line: &str) -> Result<Self, &'static str> {
        const MALFORMED: &str = "this is not a usage record";
        let (sum, body) = line.split_once(' ').ok_or(MALFORMED)?;
        if u32::from_str_radix(sum, 16).or(Err(MALFORMED))? != crc32fast::hash(body.as_bytes()) {
            return Err("the checksum is wrong");
        }
        if !body.starts_with(&format!("[{VERSION},")) {
            return Err("this record is from another release of Pacer; use its `pacer`");
        }
        let (_, time, tenant, series, usage): (u32, &str, _, _, _) =
            serde_json::from_str(body).or(Err(MALFORMED))?;
        Ok(Self { time: time.parse().or(Err(MALFORMED))?, tenant, series, usage: Usage(usage) })
    }
}
