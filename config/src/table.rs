//! Takes typed settings out of a TOML table, remembering the line that each came from.
//!
//! Every Pacer configuration file is read through this module, so all of them accept the same spellings
//! and word their errors alike.

use std::ops::{Range, RangeInclusive};
use std::path::Path;

use pacer_abi::Nanos;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::error::FileError;
pub use crate::text::read_text;
use crate::units;

/// The newest format of the files. One without a `version` is read as version 1.
const VERSION: u64 = 1;

/// The outcome of reading a setting.
pub type Result<T> = std::result::Result<T, FileError>;

/// Whether `typed` stands for the setting `name`. Names ignore letter case, and take `-` for `_`.
pub fn is_spelling(typed: &str, name: &str) -> bool {
    typed.replace('-', "_").eq_ignore_ascii_case(name)
}

/// The text being parsed and the name that errors give it.
#[derive(Clone, Copy)]
pub struct Source<'a> {
    /// The file.
    pub path: &'a Path,
    /// Its contents.
    pub text: &'a str,
}

impl Source<'_> {
    /// Parses the text, checks its `version`, and gives `read` the rest. `example` shows some valid lines.
    pub fn read<T>(self, example: &str, read: impl FnOnce(Table<'_>) -> Result<T>) -> Result<T> {
        let document = DeTable::parse(self.text).map_err(|error| {
            let fix = format!("lines look like {example}, and comments start with #");
            self.error(error.span(), format!("not valid TOML: {}; {fix}", error.message()))
        })?;
        let mut top = Table::new(self, document.get_ref());
        top.take("version", |entry| match entry.count::<u64>()? {
            VERSION => Ok(()),
            other => Err(entry.error(format!("this Pacer reads version {VERSION}, not {other}; upgrade it"))),
        })?;
        read(top)
    }

    /// An error on the line where `span` starts.
    pub fn error(&self, span: Option<Range<usize>>, message: impl Into<String>) -> FileError {
        let line =
            |span: Range<usize>| 1 + self.text.bytes().take(span.start).filter(|&b| b == b'\n').count();
        FileError::new(self.path, span.map(line), message)
    }
}

/// One `name = value`, or one `[name]` and all that stands under it.
pub struct Entry<'a> {
    source: Source<'a>,
    /// The name, as it was typed.
    pub name: &'a str,
    span: Range<usize>,
    value: &'a DeValue<'a>,
}

impl<'a> Entry<'a> {
    /// An error on this line.
    pub fn error(&self, message: impl Into<String>) -> FileError {
        self.source.error(Some(self.span.clone()), message)
    }

    /// An error that says what this setting must be.
    pub fn expected(&self, what: &str) -> FileError {
        self.error(format!("`{}` must be {what}", self.name))
    }

    /// Whether it has this name, [however that is spelt](is_spelling).
    pub fn is(&self, name: &str) -> bool {
        is_spelling(self.name, name)
    }

    /// Reads a table. `example` shows how one starts.
    pub fn table(&self, example: &str) -> Result<Table<'a>> {
        match self.value {
            DeValue::Table(table) => Ok(Table::new(self.source, table)),
            _ => Err(self.expected(&format!("a table, under a line such as {example}"))),
        }
    }

    /// Reads a list of tables. `what` completes "must be ...".
    pub fn tables(&self, what: &str) -> Result<Vec<Table<'a>>> {
        let table =
            |item: &'a Spanned<DeValue<'a>>| Some(Table::new(self.source, item.get_ref().as_table()?));
        let items = self.value.as_array();
        items.and_then(|items| items.iter().map(table).collect()).ok_or_else(|| self.expected(what))
    }

    /// Reads quoted text with `parse`. `what` completes "must be ...".
    pub fn text<T>(&self, what: &str, parse: impl FnOnce(&str) -> Option<T>) -> Result<T> {
        self.value.as_str().and_then(parse).ok_or_else(|| self.expected(what))
    }

    /// Reads a list of quoted texts. `what` completes "must be ...".
    pub fn texts(&self, what: &str) -> Result<Vec<String>> {
        self.value
            .as_array()
            .and_then(|items| items.iter().map(|item| Some(item.get_ref().as_str()?.to_owned())).collect())
            .ok_or_else(|| self.expected(what))
    }

    /// Reads a time with its unit.
    pub fn duration(&self) -> Result<Nanos> {
        self.text(r#"a time with its unit, in quotes, such as "200us", "1.5ms" or "2s""#, units::duration)
    }

    /// Reads a whole number in `range`.
    pub fn number<T: TryFrom<u64>>(&self, range: RangeInclusive<u64>) -> Result<T> {
        self.value
            .as_integer()
            .and_then(|integer| u64::from_str_radix(integer.as_str(), integer.radix()).ok())
            .filter(|number| range.contains(number))
            .and_then(|number| number.try_into().ok())
            .ok_or_else(|| {
                self.expected(&format!(
                    "a whole number from {} to {}, without quotes",
                    range.start(),
                    range.end()
                ))
            })
    }

    /// Reads a positive whole number.
    pub fn count<T: TryFrom<u64>>(&self) -> Result<T> {
        self.number(1..=u32::MAX.into())
    }

    /// Reads `true` or `false`.
    pub fn flag(&self) -> Result<bool> {
        self.value.as_bool().ok_or_else(|| self.expected("true or false, without quotes"))
    }

    /// Reads one of some words, in any letter case.
    pub fn choice<T: Copy>(&self, choices: &[(&str, T)]) -> Result<T> {
        let word = self.value.as_str().unwrap_or_default().trim();
        match choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(word)) {
            Some(&(_, choice)) => Ok(choice),
            None => {
                let names: Vec<_> = choices.iter().map(|(name, _)| format!("{name:?}")).collect();
                Err(self.expected(&names.join(" or ")))
            }
        }
    }
}

/// The entries of a table that nobody has taken yet.
pub struct Table<'a> {
    entries: Vec<Entry<'a>>,
    /// Every name asked for so far, which is what [`Table::finish`] offers in place of an unknown one.
    known: Vec<&'static str>,
}

impl<'a> Table<'a> {
    fn new(source: Source<'a>, table: &'a DeTable<'a>) -> Self {
        let entry = |(name, value): (&'a Spanned<_>, &'a Spanned<_>)| Entry {
            source,
            name: AsRef::<str>::as_ref(name.get_ref()),
            span: name.span(),
            value: value.get_ref(),
        };
        let mut entries: Vec<_> = table.iter().map(entry).collect();
        entries.sort_by_key(|entry| entry.span.start);
        Self { entries, known: Vec::new() }
    }

    /// The entries in the file's order, for a table whose names the user chooses.
    pub fn into_entries(self) -> Vec<Entry<'a>> {
        self.entries
    }

    /// The first entry that is left, as a place for an error about the whole table.
    pub fn first(&self) -> Option<&Entry<'a>> {
        self.entries.first()
    }

    /// The first spelling of `name`, which stays in the table.
    pub fn peek(&self, name: &str) -> Option<&Entry<'a>> {
        self.entries.iter().find(|entry| entry.is(name))
    }

    /// Takes every spelling of `name`.
    pub fn take_all(&mut self, name: &'static str) -> Vec<Entry<'a>> {
        self.known.push(name);
        self.entries.extract_if(.., |entry| entry.is(name)).collect()
    }

    /// Takes the setting `name`, if it is there, and reads it with `read`.
    pub fn take<T>(
        &mut self,
        name: &'static str,
        read: impl FnOnce(&Entry<'a>) -> Result<T>,
    ) -> Result<Option<T>> {
        match self.take_all(name).as_slice() {
            [] => Ok(None),
            [entry] => read(entry).map(Some),
            [_, again, ..] => Err(again.error(format!("`{name}` is set twice; remove one"))),
        }
    }

    /// Like [`Table::take`], for a setting whose default is already in `place`.
    pub fn set<T>(
        &mut self,
        name: &'static str,
        place: &mut T,
        read: impl FnOnce(&Entry<'a>) -> Result<T>,
    ) -> Result<()> {
        if let Some(value) = self.take(name, read)? {
            *place = value;
        }
        Ok(())
    }

    /// Fails if any entry is left. `place` completes "unknown setting ... ".
    pub fn finish(self, place: &str) -> Result<()> {
        let Some(entry) = self.entries.first() else { return Ok(()) };
        let typed = entry.name.to_lowercase();
        let nearest = self.known.iter().map(|name| (strsim::osa_distance(name, &typed), name)).min();
        let fix = match nearest {
            Some((..=2, name)) => format!("did you mean `{name}`?"),
            _ => format!("the known ones are {}", self.known.join(", ")),
        };
        Err(entry.error(format!("unknown setting `{}` {place}; {fix}", entry.name.escape_debug())))
    }
}
