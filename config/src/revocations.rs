//! The list of revoked clients: a name on each line, and after it a time if later credentials are good.

use std::collections::BTreeMap;
use std::path::Path;

use pacer_abi::{ClientName, MAX_REVOCATIONS, Revocation};
use pacer_credential::client_id;

use crate::error::FileError;
use crate::text::{is_blank, read_file, strict};
use crate::units::date;

/// Starts the line that may state the version. As a comment, it can be no client's name.
const FORMAT: &str = "# pacer-revoked ";
const SHORTEN: &str = "remove the names whose credentials have all expired, or move to a new server key";

/// The clients that a server refuses. Letter case makes no difference to a name here.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RevocationList(BTreeMap<u64, u64>);

impl RevocationList {
    /// Refuses a client's credentials that were issued before this time, in seconds since 1970, or all of them.
    pub fn revoke(&mut self, name: &ClientName, before: Option<u64>) {
        let entry = self.0.entry(client_id(name)).or_insert(1);
        *entry = before.unwrap_or(u64::MAX).max(*entry);
    }

    /// Whether it refuses this client's credential of this time.
    pub fn covers(&self, name: &ClientName, issued: u64) -> bool {
        self.0.get(&client_id(name)).is_some_and(|&before| issued < before)
    }

    /// The list as a shaper takes it.
    pub fn entries(&self) -> impl ExactSizeIterator<Item = Revocation> {
        self.0.iter().map(|(&client, &before)| Revocation { client, before })
    }

    /// Reads a file of at most [`MAX_REVOCATIONS`] names.
    pub fn load(path: &Path) -> Result<Self, FileError> {
        Self::parse(path, &strict(path, read_file(path, 4, SHORTEN)?)?)
    }

    /// Reads the contents of the file at `path`, which only names it in errors.
    pub fn parse(path: &Path, text: &str) -> Result<Self, FileError> {
        let (mut list, mut is_first) = (Self::default(), true);
        for (number, line) in (1..).zip(text.lines()) {
            let fail = |message: String| FileError::new(path, Some(number), message);
            if line
                .to_ascii_lowercase()
                .strip_prefix(FORMAT)
                .is_some_and(|version| version.trim().parse().is_ok_and(|v: u32| v != 1))
            {
                return Err(fail(format!("this Pacer reads only `{FORMAT}1`; upgrade it")));
            }
            let fields = line.split('#').next().unwrap_or(line).split(|c| is_blank(c) || ",;\"".contains(c));
            let fields: Vec<_> = fields.filter(|field| !field.is_empty()).collect();
            let Some((first, rest)) = fields.split_first() else { continue };
            if std::mem::take(&mut is_first) && is_title(first, rest) {
                continue;
            }
            let name = ClientName::new(first)
                .ok_or_else(|| fail(format!("{first:?} is no client's name; {NAME_RULE}")))?;
            // A space may stand for the `T`.
            let last = date(&rest.join("T"));
            if last.is_none() && !rest.is_empty() {
                let fix = "give each name a line, and after it nothing or a time in UTC, such as 2027-01-05T09:30:00Z";
                return Err(fail(format!("cannot read what follows `{name}`; {fix}")));
            }
            if first.ends_with(".key") || first.contains("E+") && first.parse::<f64>().is_ok() {
                let problem = "looks like a file's name or a spreadsheet's number; only a client of that very name is revoked";
                tracing::warn!("{}", fail(format!("`{name}` {problem}")));
            }
            list.revoke(&name, last.map(|last| last + 1));
            if list.0.len() > MAX_REVOCATIONS {
                return Err(fail(format!("more names than the limit of {MAX_REVOCATIONS}; {SHORTEN}")));
            }
        }
        Ok(list)
    }
}

/// What a [`ClientName`] may be, for errors.
pub const NAME_RULE: &str = "a name is 1 to 64 ASCII letters, digits, `.`, `_`, `-`, `@` or `+`";

/// A title of one word is read as a name, which errs on the side of refusing.
fn is_title(first: &str, rest: &[&str]) -> bool {
    let is_one_of = |word: &str, titles: &[&str]| titles.iter().any(|title| word.eq_ignore_ascii_case(title));
    is_one_of(first, &["name", "client"])
        && rest.last().is_some_and(|last| is_one_of(last, &["before", "time", "date"]))
}
