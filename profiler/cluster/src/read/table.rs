//! CSV and its relatives, with or without a header.

use std::io::Read;

use anyhow::{Context, Result, bail, ensure};
use csv::{ByteRecord, Reader, ReaderBuilder};

use super::number::{self, is_numeric, quoted};
use super::text::{Text, decode};
use super::{Options, Role, Rows, is_total};

/// Names of columns, the likeliest first, in lower case and without punctuation.
const SIZES: &[&str] =
    &["bytes", "sizebytes", "sizeinbytes", "size", "filesize", "contentlength", "bodybytessent", "length"];
const WEIGHTS: &[&str] =
    &["weight", "weights", "views", "pageviews", "hits", "requests", "popularity", "downloads", "count"];
const PATHS: &[&str] =
    &["path", "url", "uri", "filepath", "file", "filename", "page", "object", "key", "name"];
const OTHER_UNITS: &[&str] = &["kb", "kib", "mb", "mib", "gb", "gib", "bits"];

/// How many rows show the layout.
const SAMPLE: usize = 50;

type Row = Vec<String>;

/// The delimiter that parts the most of the first rows into cells with a number, if it does so for at
/// least as many rows as are a number alone.
pub(super) fn delimiter(head: &str) -> Option<u8> {
    let filled = |row: &Row| row.iter().filter(|cell| !cell.is_empty()).count();
    let parted = |delimiter| {
        let rows = sample(head, delimiter);
        rows.iter().filter(|row| filled(row) > 1 && row.iter().any(|cell| is_numeric(cell))).count()
    };
    let lines = || head.lines().map(str::trim).filter(|line| !line.is_empty()).take(SAMPLE);
    // `1,234` could be either. It is a number if another line shows that there is only one column.
    let whole = lines().filter(|line| is_numeric(line)).count();
    let one_column = lines().any(|line| number::plain(line.as_bytes()).is_some());
    let (rows, delimiter) =
        b",|;\t".iter().map(|&byte| (parted(byte), byte)).max_by_key(|&(rows, _)| rows)?;
    (rows > 0 && 3 * rows >= lines().count().saturating_sub(3) && !(one_column && whole > rows))
        .then_some(delimiter)
}

pub(super) fn read(text: Text, delimiter: u8, role: Role, options: &Options) -> Result<Rows> {
    let sample = sample(text.head(), delimiter);
    let layout = Layout::find(&sample, role, options)?;
    let mut rows = Rows::default();
    let titles = sample.iter().take(layout.skip - usize::from(!layout.header.is_empty()));
    rows.notes.extend(titles.map(|row| format!("left out the line {}", quoted(&row.join(" ")))));

    let mut reader = reader(text.into_reader(), delimiter);
    let (mut record, mut seen) = (ByteRecord::new(), 0);
    while reader.read_byte_record(&mut record)? {
        let Some(row) = cells(&record) else { continue };
        seen += 1;
        if seen > layout.skip && row != layout.header {
            let place = || format!("row {seen}, which starts with {}", quoted(&row[0]));
            layout.take(&row, &mut rows).with_context(place)?;
        }
    }
    if rows.unweighted > 0 {
        rows.notes.push(format!("weights that are empty or -1, taken as never fetched: {}", rows.unweighted));
    }
    Ok(rows)
}

fn reader<R: Read>(stream: R, delimiter: u8) -> Reader<R> {
    ReaderBuilder::new().has_headers(false).flexible(true).delimiter(delimiter).from_reader(stream)
}

fn sample(head: &str, delimiter: u8) -> Vec<Row> {
    let records = reader(head.as_bytes(), delimiter).into_byte_records();
    records.map_while(Result::ok).filter_map(|record| cells(&record)).take(SAMPLE).collect()
}

/// A record's cells, without empty ones at its end, unless it is blank or a comment.
fn cells(record: &ByteRecord) -> Option<Row> {
    let clean =
        |cell| decode(cell).trim_matches(|c: char| c.is_whitespace() || c == '"' || c == '\u{1a}').into();
    let mut row: Row = record.iter().map(clean).collect();
    while row.pop_if(|cell| cell.is_empty()).is_some() {}
    let first = row.first()?;
    let comment = first.starts_with('#') && (first.len() > 1 || row.len() == 1);
    (!comment && !first.starts_with("```")).then_some(row)
}

/// Which column is which.
struct Layout {
    /// The rows above the data, with the header.
    skip: usize,
    /// Empty if there is none.
    header: Row,
    width: usize,
    size: Option<usize>,
    weight: Option<usize>,
    path: Option<usize>,
}

impl Layout {
    fn find(sample: &[Row], role: Role, options: &Options) -> Result<Self> {
        let skip = data_start(sample).context("found no row with a size; write sizes as numbers of bytes")?;
        let first = &sample[skip];
        let above = skip.checked_sub(1).map(|row| &sample[row]);
        let header = above.filter(|row| row.len() > 1 || first.len() == 1).cloned().unwrap_or_default();
        let width = first.len().max(header.len());
        let column = |chosen: Option<&String>, names: &[&str]| -> Result<Option<usize>> {
            let named = |name: &str| header.iter().position(|cell| simple(cell) == name);
            let Some(chosen) = chosen else { return Ok(names.iter().find_map(|name| named(name))) };
            let numbered = chosen.parse::<usize>().ok().filter(|n| (1..=width).contains(n)).map(|n| n - 1);
            let found = numbered.or_else(|| named(&simple(chosen)));
            found
                .map(Some)
                .with_context(|| format!("there is no column {chosen:?}; the header is {header:?}"))
        };
        let unnamed = |i: usize| header.get(i).is_none_or(|name| name.is_empty() || is_numeric(name));

        let (sizes, here) = (role == Role::Sizes, role == Role::Weights || options.weights.is_none());
        let mut size = column(options.size_column.as_ref().filter(|_| sizes), SIZES)?;
        let mut weight = column(options.weight_column.as_ref().filter(|_| here), WEIGHTS)?;
        let path = column(options.path_column.as_ref().filter(|_| sizes), PATHS)?.or_else(|| {
            (0..first.len()).find(|&i| {
                let cell = &first[i];
                let text = !cell.is_empty() && !is_numeric(cell);
                cell.starts_with('/') || cell.contains("://") || text && unnamed(i) && first.len() <= 3
            })
        });

        // A numeric column under an empty name is an index, as pandas and R write it.
        let free: Vec<usize> = (0..first.len())
            .filter(|&i| is_numeric(&first[i]) && ![size, weight, path].contains(&Some(i)))
            .filter(|&i| header.get(i).is_none_or(|name| !name.is_empty()))
            .collect();
        match (role, size, weight, &free[..]) {
            (Role::Sizes, Some(_), ..) | (Role::Weights, _, Some(_), _) => {}
            (Role::Sizes, _, _, &[only]) => size = Some(only),
            (Role::Sizes, _, None, &[a, b]) if path == Some(0) && unnamed(a) && unnamed(b) => {
                (size, weight) = (Some(a), Some(b));
            }
            (Role::Sizes, ..) => bail!(
                "cannot tell which cell of {} is the size; name its column `bytes` or pass --size-column, \
                 and write sizes as digits alone",
                quoted(&first.join(","))
            ),
            (Role::Weights, _, _, &[only]) => weight = Some(only),
            (Role::Weights, ..) => bail!("cannot tell which column has the weights; pass --weight-column"),
        }
        let size = size.filter(|_| sizes);
        if let Some(name) = size.and_then(|i| header.get(i)) {
            let other = OTHER_UNITS.iter().any(|unit| simple(name).ends_with(unit));
            ensure!(!other, "the column {name:?} is not in bytes; convert it, and name it `bytes`");
        }
        Ok(Self { skip, header, width, size, weight: weight.filter(|_| here), path })
    }

    fn take(&self, row: &Row, rows: &mut Rows) -> Result<()> {
        let cell = |i: usize| row.get(i).map_or("", String::as_str);
        if row.iter().find(|cell| !cell.is_empty()).is_some_and(|label| is_total(label)) {
            rows.notes.push(format!("left out the line {}", quoted(&row.join(" "))));
            return Ok(());
        }
        ensure!(row.len() <= self.width, "it has too many cells; put quotes around any that holds a comma");
        if let Some(i) = self.size {
            rows.sizes.push(number::size(cell(i))?);
        }
        if let Some(i) = self.weight {
            // Exports mark a count that they lack in either way.
            let unknown = matches!(cell(i), "" | "-1");
            rows.unweighted += usize::from(unknown);
            rows.weights.push(if unknown { 0.0 } else { number::weight(cell(i))? });
        }
        if let Some(i) = self.path {
            ensure!(!cell(i).is_empty(), "it has no path; add one, or remove the row");
            rows.paths.push(cell(i).to_owned());
        }
        Ok(())
    }
}

/// The first row of data: after a header that we know, or else the first with a number.
fn data_start(sample: &[Row]) -> Option<usize> {
    let has_number = |row: &Row| row.iter().any(|cell| is_numeric(cell));
    let known = |cell: &String| [SIZES, WEIGHTS, PATHS].iter().any(|names| names.contains(&&*simple(cell)));
    // pandas numbers the columns that have no name: `,0` or `,0,1`.
    let numbered = |row: &Row| {
        let names = row.iter().skip_while(|cell| cell.is_empty());
        row[0].is_empty() && names.zip(0..).all(|(cell, i)| number::size(cell).is_ok_and(|n| n == i))
    };
    let is_header = |row: &Row| numbered(row) || row.len() > 1 && !has_number(row) && row.iter().any(known);
    let start = match sample.iter().take(6).position(is_header) {
        Some(header) => header + 1,
        None => sample.iter().position(has_number)?,
    };
    (start < sample.len()).then_some(start)
}

fn simple(name: &str) -> String {
    name.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}
