//! A number on each line, alone or beside a path, as from `wc -c` or `find -printf`.

use anyhow::{Result, ensure};
use pacer_config::text::{is_blank, lossy};

use super::foreign::LIST_FILES;
use super::input::Input;
use super::number;
use super::objects::{Objects, Role};
use super::table::{is_total, names_other_unit};

/// The most lines of title and header above the numbers.
const PREAMBLE: usize = 5;

pub(super) fn read(input: Input, role: Role) -> Result<Objects> {
    let mut objects = Objects::default();
    // Among bare numbers, `12 kB` is a mistake and not a file named `kB`.
    let lines = || input.head.lines().map(str::trim);
    let with_paths = lines().filter(|line| split(line).is_some()).count()
        > lines().filter(|line| number::is_numeric(line)).count();
    if with_paths {
        refuse_more_columns(lines())?;
    }
    input.each_line(|line_number, line| {
        if let (Role::Sizes, Some(size)) = (role, number::plain(line)) {
            objects.sizes.push(size);
            return Ok(());
        }
        if line.starts_with(b"#") {
            return Ok(());
        }
        let line = lossy(line);
        let line = line.trim_matches(|c| is_blank(c) || "\",;".contains(c));
        let (value, path) = match split(line) {
            Some((value, path)) if with_paths || is_total(path) => (value, Some(path)),
            _ => (line, None),
        };
        let in_preamble =
            objects.sizes.is_empty() && objects.weights.is_empty() && objects.notes.len() < PREAMBLE;
        if line.is_empty() {
            return Ok(());
        }
        if in_preamble && value.starts_with(char::is_alphabetic) || path.is_some_and(is_total) {
            ensure!(
                role == Role::Weights || !names_other_unit(line),
                "{} says that the sizes are not in bytes; convert them",
                number::quoted(line)
            );
            objects.notes.push(format!("left out the line {}", number::quoted(line)));
            return Ok(());
        }
        match role {
            Role::Sizes => objects.sizes.push(number::size(value)?),
            Role::Weights => objects.weights.push(number::weight(value)?),
        }
        if let Some(path) = path {
            objects.push_path(line_number, path);
        }
        Ok(())
    })?;
    Ok(objects)
}

/// A path may have spaces in it. But if every path seems to hold another column, it is unknown which is the size.
fn refuse_more_columns<'a>(lines: impl Iterator<Item = &'a str>) -> Result<()> {
    let rows = lines.filter(|line| !line.starts_with('#')).filter_map(|line| Some((line, split(line)?.1)));
    let mut rows: Vec<_> = rows.filter(|(_, path)| !is_total(path)).collect();
    // A title that ends with a number passes for a row.
    if rows.len() > 2 && rows[0].0.starts_with(char::is_alphabetic) {
        rows.remove(0);
    }
    if let Some((line, _)) = rows.first() {
        ensure!(
            !rows.iter().all(|(_, path)| holds_a_column(path)),
            "lines such as {} have more than a size and a path, as from `wc` without -c, `cksum` or a log; \
             make a CSV with the columns `path` and `bytes`, or {LIST_FILES}",
            number::quoted(line)
        );
    }
    Ok(())
}

/// Whether a number, a date or a time stands apart at either end, or the path itself starts further on.
fn holds_a_column(path: &str) -> bool {
    let is_figure = |word: &str| word.bytes().all(|byte| byte.is_ascii_digit() || b".:-".contains(&byte));
    let starts_path = |word: &str| word.starts_with('/') || word.starts_with("./") || word.contains("://");
    match path.split_whitespace().collect::<Vec<_>>()[..] {
        // `01 Intro.mp3` is a name.
        [first, ..] if first.len() > 1 && first.starts_with('0') && number::is_numeric(first) => false,
        [first, ref middle @ .., last] => {
            is_figure(first) || is_figure(last) || middle.iter().copied().chain([last]).any(starts_path)
        }
        _ => false,
    }
}

/// The number and the path of a line that has both, in either order.
fn split(line: &str) -> Option<(&str, &str)> {
    let is_unit = |word: &str| word.len() <= 3 && word.trim_end_matches(['b', 'B', 'i']).len() <= 1;
    let first = line.split_once(char::is_whitespace);
    let last = line.rsplit_once(char::is_whitespace).map(|(path, value)| (value, path));
    first.into_iter().chain(last).map(|(value, path)| (value, path.trim())).find(|&(value, path)| {
        let unit = is_unit(path) && path.starts_with(['k', 'K', 'M', 'G', 'T']);
        number::is_numeric(value) && !number::is_numeric(line) && !number::is_numeric(path) && !unit
    })
}
