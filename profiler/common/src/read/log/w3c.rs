//! The W3C Extended Log File Format, as IIS and CloudFront write it. A `#Fields:` line names the columns of the
//! entries below it.

use anyhow::{Context, Result};

use super::{Request, Tally};
use crate::read::number;

#[derive(Default)]
pub(super) struct Reader {
    columns: Option<Columns>,
    is_iis: bool,
}

struct Columns {
    count: usize,
    method: Option<usize>,
    path: usize,
    query: Option<usize>,
    status: usize,
    bytes: Option<usize>,
    is_cloudfront: bool,
}

/// The names in a `#Fields:` line of a web server's log. A table may have such a comment too, with other names.
pub(super) fn field_names(line: &str) -> Option<Vec<String>> {
    let names: Vec<_> = directive(line, "#Fields")?.split_whitespace().map(str::to_ascii_lowercase).collect();
    names.iter().any(|name| name.starts_with("cs-") || name.starts_with("sc-")).then_some(names)
}

fn directive<'a>(line: &'a str, name: &str) -> Option<&'a str> {
    line.split_once(':').filter(|(found, _)| found.eq_ignore_ascii_case(name)).map(|(_, value)| value)
}

impl Reader {
    pub(super) fn read(&mut self, number: u64, line: &str, tally: &mut Tally<'_>) -> Result<()> {
        if let Some(names) = field_names(line) {
            self.columns = Some(Columns::new(&names)?);
        } else if let Some(software) = directive(line, "#Software") {
            self.is_iis = software.contains("Internet Information");
        } else {
            tally.add_line(number, line, self.parse(line));
        }
        Ok(())
    }

    fn parse(&self, line: &str) -> Result<Request<'static>, &'static str> {
        let columns = self.columns.as_ref().ok_or("comes before any #Fields line")?;
        let fields = fields(line);
        if fields.len() != columns.count {
            return Err("does not have the fields that #Fields names");
        }
        let field = |column: Option<usize>| column.map(|i| fields[i]).filter(|&field| field != "-");
        let mut target = fields[columns.path].to_owned();
        if self.is_iis {
            // It decodes the path, and then writes a space as a plus.
            target = target.replace('+', "%20");
        }
        if let Some(query) = field(columns.query) {
            target = format!("{target}?{query}");
        }
        if columns.is_cloudfront {
            // It encodes the percent signs of what was encoded already.
            target = target.replace("%25", "%");
        }
        let whole = |field: &str| number::plain(field.as_bytes());
        Ok(Request {
            is_get: field(columns.method).is_none_or(|method| method == "GET"),
            target: target.into(),
            status: whole(fields[columns.status]).ok_or("has no status")?,
            bytes: field(columns.bytes).map(|bytes| whole(bytes).ok_or("has no whole size")).transpose()?,
        })
    }
}

impl Columns {
    fn new(names: &[String]) -> Result<Self> {
        let find =
            |known: &[&str]| known.iter().find_map(|known| names.iter().position(|name| name == known));
        let need = |known: &[&str]| {
            find(known).with_context(|| format!("this W3C log lacks `{}`; add it to the fields", known[0]))
        };
        let path = need(&["cs-uri-stem", "cs-uri"])?;
        Ok(Self {
            count: names.len(),
            method: find(&["cs-method"]),
            path,
            query: find(&["cs-uri-query"]).filter(|_| names[path] == "cs-uri-stem"),
            status: need(&["sc-status"])?,
            bytes: find(&["sc-bytes", "bytes", "sc-content-len"]),
            is_cloudfront: find(&["x-edge-location"]).is_some(),
        })
    }
}

/// Tabs separate the fields if there are any, and otherwise spaces outside quotes.
fn fields(line: &str) -> Vec<&str> {
    let has_tabs = line.contains('\t');
    let (mut quoted, mut previous) = (false, ' ');
    let separates = |c: char| {
        // IIS does not quote, and passes a client's quotes on, so only one that starts a field opens a string.
        quoted = if c == '"' { !quoted && matches!(previous, ' ' | '"') } else { quoted };
        previous = c;
        if has_tabs { c == '\t' } else { c == ' ' && !quoted }
    };
    let fields = line.split(separates).filter(|field| has_tabs || !field.is_empty());
    fields.map(|field| field.trim_matches([' ', '"'])).collect()
}
