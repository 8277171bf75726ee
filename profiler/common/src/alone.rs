//! The last check of a map: whatever the clusters were, a class that holds one thing names it.

use std::collections::BTreeMap;

use pacer_config::{Map, text};

/// A warning about the paths that are alone in their class, if there are any.
///
/// `secret` says what a path must not give away: the path itself, or the video that it is part of. Paths with
/// the same secret do not hide each other.
pub fn warn_if_alone<'a, S: PartialEq>(map: &'a Map, secret: impl Fn(&'a [u8]) -> S) -> Option<String> {
    let mut classes = BTreeMap::<_, Vec<_>>::new();
    for (path, class) in map.lines() {
        classes.entry(class).or_default().push(path);
    }
    classes.retain(|_, paths| paths.iter().all(|path| secret(path) == secret(paths[0])));
    let (class, paths) = classes.first_key_value()?;
    Some(format!(
        "paths that are alone in their class, which tells an observer what was fetched: {}, such as {:?} in {class}",
        classes.values().map(Vec::len).sum::<usize>(),
        text::lossy(paths[0]),
    ))
}
