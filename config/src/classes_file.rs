//! A classes file: `[class.NAME]` tables, and the tables `[queue]`, `[client]`, `[path]` and `[shaper]`.

use std::path::Path;

use pacer_abi::{Class, MAX_CLASSES, Policy};

use crate::table::{Entry, Result, Source};
use crate::text::read_text;
use crate::{class, policy};

/// Reads the classes of a file, for a program whose shaper runs elsewhere. Its `[shaper]` table is skipped.
pub fn load_classes(path: impl AsRef<Path>) -> Result<Vec<Class>> {
    let source = Source { path: path.as_ref(), text: &read_text(path.as_ref())? };
    require_class(source, parse(source, |_| Ok(()))?.0)
}

/// Reads the tables `[queue]`, `[client]` and `[path]` of a classes file.
pub fn load_policy(path: impl AsRef<Path>) -> Result<Policy> {
    let source = Source { path: path.as_ref(), text: &read_text(path.as_ref())? };
    Ok(parse(source, |_| Ok(()))?.1)
}

pub(crate) fn require_class(source: Source<'_>, classes: Vec<Class>) -> Result<Vec<Class>> {
    let fix = "defines no class; add [class.default] with a `delay`, a `spacing` and `cells`";
    if classes.is_empty() { Err(source.error(None, fix)) } else { Ok(classes) }
}

/// Returns the classes in the file's order and the policy, and gives `read_shaper` the `[shaper]` table if there is one.
pub(crate) fn parse(
    source: Source<'_>,
    read_shaper: impl FnOnce(&Entry<'_>) -> Result<()>,
) -> Result<(Vec<Class>, Policy)> {
    source.read(r#"[class.default], delay = "10ms" or cells = 400"#, |mut top| {
        top.take("shaper", read_shaper)?;
        let groups = top.take_all("class");
        let policy = policy::parse(&mut top)?;
        top.finish("outside [class.NAME], [queue], [client], [path] and [shaper]")?;

        let mut classes: Vec<Class> = Vec::new();
        for group in groups {
            for entry in group.table("[class.default]")?.into_entries() {
                let class = class::parse(&entry)?;
                if classes.iter().any(|other| other.name == class.name) {
                    return Err(entry.error(format!("class `{}` is defined twice; rename one", entry.name)));
                }
                if classes.len() == MAX_CLASSES {
                    let limit = format!("more than the limit of {MAX_CLASSES} classes; merge some");
                    return Err(entry.error(limit));
                }
                classes.push(class);
            }
        }
        Ok((classes, policy))
    })
}
