//! A number on each line, alone or beside a path, as from `wc -c` or `find -printf`.

use anyhow::Result;

use super::text::{Text, decode};
use super::{Role, Rows, is_total, number};

/// The most lines of title and header above the numbers.
const PREAMBLE: usize = 5;

pub(super) fn read(text: Text, role: Role) -> Result<Rows> {
    let mut rows = Rows::default();
    // Among bare numbers, `12 kB` is a mistake and not a file named `kB`.
    let lines = || text.head().lines().map(str::trim);
    let with_paths = lines().filter(|line| split(line).is_some()).count()
        > lines().filter(|line| number::is_numeric(line)).count();
    text.each_line(|line| {
        if let (Role::Sizes, Some(size)) = (role, number::plain(line)) {
            rows.sizes.push(size);
            return Ok(());
        }
        let line = decode(line);
        let line = line.trim_matches(|c: char| c.is_whitespace() || "\",;\u{feff}\u{1a}".contains(c));
        let (value, path) = match split(line) {
            Some((value, path)) if with_paths || is_total(path) => (value, Some(path)),
            _ => (line, None),
        };
        let above = rows.sizes.is_empty() && rows.weights.is_empty() && rows.notes.len() < PREAMBLE;
        if line.is_empty() {
            return Ok(());
        }
        if above && value.starts_with(char::is_alphabetic) || path.is_some_and(is_total) {
            rows.notes.push(format!("left out the line {}", number::quoted(line)));
            return Ok(());
        }
        match role {
            Role::Sizes => rows.sizes.push(number::size(value)?),
            Role::Weights => rows.weights.push(number::weight(value)?),
        }
        rows.paths.extend(path.map(str::to_owned));
        Ok(())
    })?;
    Ok(rows)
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
