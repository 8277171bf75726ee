//! A classes file: `[class.NAME]` tables, and the tables `[queue]`, `[client]`, `[path]` and `[shaper]`.

use std::path::Path;

use pacer_abi::{Class, ClassOptions, MAX_CLASSES, Schedule};

use crate::table::{Entry, Result, Source, Table};
use crate::{ClassSet, class, policy};

/// Reads the classes of a file, for a program whose shaper runs elsewhere. Its `[shaper]` table is skipped.
///
/// They come [without their options](ClassOptions::flatten). [`ClassSet::load`] keeps those.
pub fn load_classes(path: impl AsRef<Path>) -> Result<Vec<Class>> {
    Ok(ClassSet::load(path)?.flatten())
}

pub(crate) fn require_class(source: Source<'_>, set: ClassSet) -> Result<ClassSet> {
    let fix = "defines no class; add [class.default] with a `delay`, a `spacing` and `cells`";
    if set.classes.is_empty() { Err(source.error(None, fix)) } else { Ok(set) }
}

/// Reads all but the `[shaper]` table, which it gives to `read_shaper` if there is one.
pub(crate) fn parse(
    source: Source<'_>,
    read_shaper: impl FnOnce(&Entry<'_>) -> Result<()>,
) -> Result<ClassSet> {
    source.read(r#"[class.default], delay = "10ms" or cells = 400"#, |top| {
        read(top, "outside [class.NAME], [queue], [client], [path] and [shaper]", read_shaper)
    })
}

/// Like [`parse`], for what is left of a file. `place` completes "unknown setting ... ".
pub(crate) fn read(
    mut top: Table<'_>,
    place: &str,
    read_shaper: impl FnOnce(&Entry<'_>) -> Result<()>,
) -> Result<ClassSet> {
    top.take("shaper", read_shaper)?;
    let groups = top.take_all("class");
    let policy = policy::parse(&mut top)?;
    top.finish(place)?;

    let mut set = ClassSet { policy, ..ClassSet::default() };
    for group in groups {
        for entry in group.table("[class.default]")?.into_entries() {
            let (class, options) = class::parse(&entry)?;
            if set.classes.iter().any(|other| other.name == class.name) {
                return Err(entry.error(format!("class `{}` is defined twice; rename one", entry.name)));
            }
            if set.classes.len() == MAX_CLASSES {
                let limit = format!("more than the limit of {MAX_CLASSES} classes; merge some");
                return Err(entry.error(limit));
            }
            check_cell_size(&entry, &class, &options, &set)?;
            set.push(class, options);
        }
    }
    Ok(set)
}

/// A response in a named class has the cells of its tunnel, so that class must be sized for those.
fn check_cell_size(
    entry: &Entry<'_>,
    class: &Class,
    options: &ClassOptions,
    earlier: &ClassSet,
) -> Result<()> {
    // Most files have no options, and need no search for each of thousands of classes.
    if options.cell_size.is_none() && earlier.options.is_empty() {
        return Ok(());
    }
    let conflicts = |(other, other_options): &(Class, ClassOptions)| match (&class.schedule, &other.schedule)
    {
        (Schedule::Exchange(a), Schedule::Exchange(b)) => {
            options.cell_size != other_options.cell_size && (a.may_name(b) || b.may_name(a))
        }
        _ => false,
    };
    earlier.iter().find(conflicts).map_or(Ok(()), |(other, _)| {
        let pair = format!("classes `{}` and `{}`", other.name, class.name);
        Err(entry.error(format!("one of the {pair} may name the other; give both the same `cell_size`")))
    })
}
