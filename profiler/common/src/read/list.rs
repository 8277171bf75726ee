//! A number on each line, alone or beside a path, as from `wc -c` or `find -printf`.

use anyhow::Result;
use pacer_config::text::{is_blank, lossy};

use super::input::Input;
use super::number;
use super::objects::{Objects, Role};
use super::table::is_total;

/// The most lines of title and header above the numbers.
const PREAMBLE: usize = 5;

pub(super) fn read(input: Input, role: Role) -> Result<Objects> {
    let mut objects = Objects::default();
    // Among bare numbers, `12 kB` is a mistake and not a file named `kB`.
    let lines = || input.head.lines().map(str::trim);
    let with_paths = lines().filter(|line| split(line).is_some()).count()
        > lines().filter(|line| number::is_numeric(line)).count();
    input.each_line(|line_number, line| {
        if let (Role::Sizes, Some(size)) = (role, number::plain(line)) {
            objects.sizes.push(size);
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
