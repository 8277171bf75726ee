//! Carrying the user's changes over to newly fitted classes and their map.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use pacer_abi::{Class, Name};
use pacer_config::{ClassSet, Map};
use pacer_schedule::ClassesFile;

/// One run's classes, with its map if it has one.
#[derive(Clone, Copy)]
pub(crate) struct Fitted<'a> {
    pub(crate) classes: &'a ClassSet,
    pub(crate) map: Option<&'a Map>,
}

/// Brings the user's `file` from the `last` run's classes to the `new` ones, and returns what it kept of theirs.
///
/// A class is named after its cells, so it gets another name when its files grow. The new class then starts as a copy of
/// the one that most of its files had. An old class stays for as long as the merged `map` names it.
pub(crate) fn merge_classes(
    file: &mut ClassesFile,
    last: Fitted<'_>,
    new: Fitted<'_>,
    map: Option<&Map>,
) -> Result<Vec<String>> {
    let (own, in_use) = (file.classes()?, map.map(Map::classes).unwrap_or_default());
    let find = |set: &ClassSet, name: Name| set.iter().find(|(class, _)| class.name == name);
    let (mut before, mut succeeded) = (ClassSet::default(), BTreeSet::new());
    for (name, old) in last.map.zip(new.map).map(|(last, new)| predecessors(last, new)).unwrap_or_default() {
        if let (None, Some((class, options)), Some(_)) =
            (find(&own, name), find(last.classes, old), find(&own, old))
        {
            file.copy_class(old, name);
            before.push(Class { name, ..class }, options);
            succeeded.insert(old);
        }
    }
    for fitted @ (Class { name, .. }, _) in last.classes.iter() {
        let is_gone = find(new.classes, name).is_none();
        // An update removes a class only if `before` has it just as the file does.
        let version = match (is_gone && in_use.contains(&name), is_gone && succeeded.contains(&name)) {
            (true, _) => None,
            (false, true) => find(&own, name),
            (false, false) => Some(fitted),
        };
        version
            .into_iter()
            .filter(|_| find(&own, name).is_some())
            .for_each(|(class, options)| before.push(class, options));
    }
    file.update(&before, new.classes)
}

/// For each class of the `new` map, the one that most of its paths had in the `last`. A new path had the fallback.
fn predecessors(last: &Map, new: &Map) -> BTreeMap<Name, Name> {
    let (before, mut votes) =
        (last.lines().collect::<BTreeMap<_, _>>(), BTreeMap::<_, BTreeMap<_, usize>>::new());
    for (path, class) in new.lines() {
        let old = before.get(path).copied().or(last.fallback()).unwrap_or(Name::DEFAULT);
        *votes.entry(class).or_default().entry(old).or_default() += 1;
    }
    let most =
        |votes: BTreeMap<Name, usize>| votes.into_iter().max_by_key(|&(_, count)| count).map(|(old, _)| old);
    votes.into_iter().filter_map(|(class, votes)| Some((class, most(votes)?))).collect()
}

/// The map `new`, with the changes that lead from `last` to the user's `own`, and the comments of its `text`. Also returns
/// the paths that the user has added, changed or removed.
pub(crate) fn merge_maps((own, text): (&Map, &str), last: &Map, new: &Map) -> (String, Vec<String>) {
    let texts = [own, last, new].map(Map::text);
    let [own, last, mut new]: [BTreeMap<_, _>; 3] =
        texts.each_ref().map(|text| text.lines().filter_map(|line| line.split_once('\t')).collect());
    let edited: BTreeSet<_> =
        own.keys().chain(last.keys()).filter(|&path| own.get(path) != last.get(path)).collect();
    for &&path in &edited {
        match own.get(path) {
            Some(class) => new.insert(path, class),
            None => new.remove(path),
        };
    }
    let comments =
        text.lines().map(str::trim).filter(|line| line.starts_with('#') && !line.starts_with("# pacer-map"));
    let head = texts[2].lines().take(1).chain(comments).map(|line| format!("{line}\n"));
    let lines = head.chain(new.iter().map(|(path, class)| format!("{path}\t{class}\n")));
    (lines.collect(), edited.into_iter().map(|&path| path.into()).collect())
}
