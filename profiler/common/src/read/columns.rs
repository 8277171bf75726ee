//! A table of objects, with or without a header: finds its delimiter, and which column is which.

use anyhow::{Context, Result, bail, ensure};
use chrono::NaiveDate;
use pacer_config::text::is_blank;

use super::input::Input;
use super::number::{self, is_numeric, quoted};
use super::objects::{Objects, Options, Role};
use super::table::{self, DELIMITERS, column_name, is_total, names_other_unit};

/// Names of columns, the likeliest first, in lower case and without punctuation.
const SIZES: &[&str] =
    &["bytes", "sizebytes", "sizeinbytes", "size", "filesize", "contentlength", "bodybytessent", "length"];
const WEIGHTS: &[&str] =
    &["weight", "weights", "views", "pageviews", "hits", "requests", "popularity", "downloads", "count"];
const PATHS: &[&str] =
    &["path", "url", "uri", "filepath", "file", "filename", "page", "object", "key", "name"];
const STATUSES: &[&str] = &["status", "statuscode", "httpstatus", "scstatus", "responsecode"];
/// Words that show a column of numbers to be no size.
const OTHER_MEASURES: &[&str] = &[
    "id",
    "inode",
    "rank",
    "line",
    "lines",
    "words",
    "year",
    "date",
    "time",
    "timestamp",
    "mtime",
    "duration",
    "latency",
    "ms",
    "seconds",
];

/// How many rows show the layout.
const SAMPLE: usize = 50;

type Row = Vec<String>;

/// The delimiter that splits the most of the first rows into cells with a number, if it does so for at
/// least as many rows as are a number alone.
pub(super) fn delimiter(head: &str) -> Option<u8> {
    let filled = |row: &Row| row.iter().filter(|cell| !cell.is_empty()).count();
    let split_rows = |delimiter| {
        let rows = sample(head, delimiter);
        rows.iter().filter(|row| filled(row) > 1 && row.iter().any(|cell| is_numeric(cell))).count()
    };
    let lines = || head.lines().map(str::trim).filter(|line| !line.is_empty()).take(SAMPLE);
    // `1,234` could be either. It is a number if another line shows that there is only one column.
    let whole = lines().filter(|line| is_numeric(line)).count();
    let one_column = lines().any(|line| number::plain(line.as_bytes()).is_some());
    let (rows, delimiter) =
        DELIMITERS.into_iter().map(|byte| (split_rows(byte), byte)).max_by_key(|&(rows, _)| rows)?;
    (rows > 0 && 3 * rows >= lines().count().saturating_sub(3) && !(one_column && whole > rows))
        .then_some(delimiter)
}

pub(super) fn read(input: Input, delimiter: u8, role: Role, options: &Options) -> Result<Objects> {
    let sample = sample(&input.head, delimiter);
    let layout = Layout::find(&sample, role, options)?;
    let mut objects = Objects::default();
    let titles = sample.iter().take(layout.skip - usize::from(!layout.header.is_empty()));
    objects.notes.extend(titles.map(|row| format!("left out the line {}", quoted(&row.join(" ")))));

    objects.notes.extend(layout.assumed_size.iter().map(|name| format!("took the column {name:?} as bytes")));

    let (mut seen, mut unweighted, mut failed) = (0, 0, 0);
    for row in table::rows(input.stream, delimiter) {
        let table::Row { line, cells } = row?;
        let Some(row) = clean(cells) else { continue };
        seen += 1;
        if seen <= layout.skip || row == layout.header {
            continue;
        }
        if layout.has_other_status(&row) {
            failed += 1;
        } else {
            let place = || format!("row {seen}, which starts with {}", quoted(&row[0]));
            layout.take(line, &row, &mut objects, &mut unweighted).with_context(place)?;
        }
    }
    if failed > 0 {
        objects.notes.push(format!("rows left out for a status other than 200: {failed}"));
    }
    if unweighted > 0 {
        objects.notes.push(format!("weights that are empty or -1, taken as never fetched: {unweighted}"));
    }
    Ok(objects)
}

fn sample(head: &str, delimiter: u8) -> Vec<Row> {
    table::rows(head.as_bytes(), delimiter)
        .flatten()
        .filter_map(|row| clean(row.cells))
        .take(SAMPLE)
        .collect()
}

/// Drops the quotes of cells that had a space before them. `None` for a comment or a Markdown fence.
fn clean(mut row: Row) -> Option<Row> {
    for cell in row.iter_mut().filter(|cell| cell.contains('"')) {
        *cell = cell.trim_matches(|c| is_blank(c) || c == '"').into();
    }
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
    status: Option<usize>,
    /// The name of the column of sizes, if it was chosen only for being the one with numbers.
    assumed_size: Option<String>,
}

impl Layout {
    fn find(sample: &[Row], role: Role, options: &Options) -> Result<Self> {
        let skip = data_start(sample).context("found no row with a size; write sizes as numbers of bytes")?;
        let first = &sample[skip];
        let above = skip.checked_sub(1).map(|row| &sample[row]);
        let header = above.filter(|row| row.len() > 1 || first.len() == 1).cloned().unwrap_or_default();
        let width = first.len().max(header.len());
        let column = |chosen: Option<&String>, names: &[&str]| -> Result<Option<usize>> {
            let named = |name: &str| header.iter().position(|cell| column_name(cell) == name);
            let Some(chosen) = chosen else { return Ok(names.iter().find_map(|name| named(name))) };
            let numbered = chosen.parse::<usize>().ok().filter(|n| (1..=width).contains(n)).map(|n| n - 1);
            let found = numbered.or_else(|| named(&column_name(chosen)));
            found
                .map(Some)
                .with_context(|| format!("there is no column {chosen:?}; the header is {header:?}"))
        };
        let unnamed = |i: usize| header.get(i).is_none_or(|name| name.is_empty() || is_numeric(name));

        let (sizes, weights) = (role == Role::Sizes, role == Role::Weights || options.weights.is_none());
        let mut size = column(options.size_column.as_ref().filter(|_| sizes), SIZES)?;
        let mut weight = column(options.weight_column.as_ref().filter(|_| weights), WEIGHTS)?;
        let path = column(options.path_column.as_ref().filter(|_| sizes), PATHS)?.or_else(|| {
            (0..first.len()).find(|&i| {
                let cell = &first[i];
                let text = !cell.is_empty() && !is_numeric(cell) && !is_date(cell);
                cell.starts_with('/') || cell.contains("://") || text && unnamed(i) && first.len() <= 3
            })
        });

        let is_path = |cell: &&String| cell.starts_with('/') || cell.starts_with("./");
        if let Some(path) = path.and_then(|i| header.get(i)).filter(is_path) {
            bail!("the row of {} has no size; write a whole number of bytes, or remove it", quoted(path));
        }
        let status = column(None, STATUSES)?.filter(|&i| ![size, weight].contains(&Some(i)));
        let mut assumed_size = None;

        // A numeric column under an empty name is an index, as pandas and R write it.
        let free: Vec<usize> = (0..first.len())
            .filter(|&i| is_numeric(&first[i]) && ![size, weight, path, status].contains(&Some(i)))
            .filter(|&i| header.get(i).is_none_or(|name| !name.is_empty()))
            .collect();
        match (role, size, weight, &free[..]) {
            (Role::Sizes, Some(_), ..) | (Role::Weights, _, Some(_), _) => {}
            (Role::Sizes, _, _, &[only]) if !header.get(only).is_some_and(|name| is_other_measure(name)) => {
                size = Some(only);
                assumed_size = (!unnamed(only)).then(|| header[only].clone());
            }
            (Role::Sizes, _, None, &[a, b]) if path == Some(0) && unnamed(a) && unnamed(b) => {
                ensure!(
                    !sample[skip..].iter().all(|row| row.get(a).is_some_and(|cell| is_status(cell))),
                    "the second column looks like HTTP statuses, as from `curl -w`; add a header such as \
                     `url,status,bytes`, or pass --size-column"
                );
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
            ensure!(
                !names_other_unit(name),
                "the column {name:?} is not in bytes; convert it, and name it `bytes`"
            );
        }
        let unit = column(None, &["unit", "units", "sizeunit"])?.filter(|_| size.is_some());
        if let Some(unit) = unit.and_then(|i| {
            sample[skip..].iter().filter_map(|row| row.get(i)).find(|cell| names_other_unit(cell))
        }) {
            bail!(
                "a row gives its size in {}; convert the sizes to bytes, and remove the column of units",
                quoted(unit)
            );
        }
        Ok(Self { skip, header, width, size, weight: weight.filter(|_| weights), path, status, assumed_size })
    }

    /// A crawler's export lists redirects and errors too, which are not the site's objects.
    fn has_other_status(&self, row: &Row) -> bool {
        let status = self.status.and_then(|i| row.get(i)?.parse::<u16>().ok());
        status.is_some_and(|status| (100..600).contains(&status) && status != 200)
    }

    fn take(&self, line: u64, row: &Row, objects: &mut Objects, unweighted: &mut usize) -> Result<()> {
        let cell = |i: usize| row.get(i).map_or("", String::as_str);
        let label = row.iter().find(|cell| !cell.is_empty()).map(String::as_str);
        if label.into_iter().chain(self.path.map(cell)).any(is_total) {
            objects.notes.push(format!("left out the line {}", quoted(&row.join(" "))));
            return Ok(());
        }
        ensure!(row.len() <= self.width, "it has too many cells; put quotes around any that holds a comma");
        if let Some(i) = self.size {
            objects.sizes.push(number::size(cell(i))?);
        }
        if let Some(i) = self.weight {
            // Exports write an unknown count as an empty cell or as -1.
            let unknown = matches!(cell(i), "" | "-1");
            *unweighted += usize::from(unknown);
            objects.weights.push(if unknown { 0.0 } else { number::weight(cell(i))? });
        }
        if let Some(i) = self.path {
            ensure!(!cell(i).is_empty(), "it has no path; add one, or remove the row");
            objects.push_path(line, cell(i));
        }
        Ok(())
    }
}

fn is_status(cell: &str) -> bool {
    ["200", "204", "206", "301", "302", "304", "307", "308", "401", "403", "404", "500", "502", "503"]
        .contains(&cell)
}

/// Such as `2026-03-01 09:00`, which `du --time` puts before the path.
fn is_date(cell: &str) -> bool {
    NaiveDate::parse_and_remainder(cell, "%Y-%m-%d").is_ok_and(|(_, rest)| !rest.contains(['/', '.', '-']))
}

fn is_other_measure(name: &str) -> bool {
    let name = name.to_lowercase();
    name.split(|c: char| !c.is_alphanumeric()).any(|word| OTHER_MEASURES.contains(&word))
        && !["size", "byte"].iter().any(|word| name.contains(word))
}

/// The first row of data: after a header that we know, or else the first with a number.
fn data_start(sample: &[Row]) -> Option<usize> {
    let has_number = |row: &Row| row.iter().any(|cell| is_numeric(cell));
    let known =
        |cell: &String| [SIZES, WEIGHTS, PATHS].iter().any(|names| names.contains(&&*column_name(cell)));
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
