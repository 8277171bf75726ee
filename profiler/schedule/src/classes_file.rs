//! Putting fitted schedules into a classes file, and leaving all else as its author wrote it.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use pacer_abi::Name;
use pacer_config::ClassSet;
use pacer_config::table::is_spelling;
use toml_edit::{DocumentMut, Item, Table, TableLike, Value};

/// A valid classes file, with its comments and its layout. It prints as its text.
#[derive(Clone, Debug)]
pub struct ClassesFile {
    document: DocumentMut,
    path: PathBuf,
}

/// A class's settings as Pacer writes them, so that those with the same meaning have the same text.
type Settings = Vec<(String, String)>;

impl ClassesFile {
    /// Reads the text of a file. Errors call it `path`.
    pub fn parse(text: &str, path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        ClassSet::parse(text, path)?;
        Ok(Self { document: text.parse().with_context(|| path.display().to_string())?, path: path.into() })
    }

    /// What it means.
    pub fn classes(&self) -> Result<ClassSet> {
        Ok(ClassSet::parse(&self.to_string(), &self.path)?)
    }

    /// Makes the changes that lead from the classes `before` to those `after`, except where the file differs from `before`
    /// already. Returns what it kept for that reason, as `CLASS.SETTING`, or as `CLASS` for a whole class.
    pub fn update(&mut self, before: &ClassSet, after: &ClassSet) -> Result<Vec<String>> {
        let (own, before) = (settings(&self.classes()?)?, settings(before)?);
        let (order, after) = (after.classes.iter().map(|class| class.name), settings(after)?);
        let mut kept = Vec::new();
        for name in order {
            let Some(own) = own.get(&name) else {
                self.add_class(name, &after[&name])?;
                continue;
            };
            let Some(before) = before.get(&name) else {
                kept.push(name.to_string());
                continue;
            };
            let versions = [own, before, &after[&name]];
            let table = self.class(name).context("a class has no table")?;
            let mut done = BTreeSet::new();
            for (key, _) in versions.into_iter().flatten().filter(|(key, _)| done.insert(key)) {
                let [own, before, after] =
                    versions.map(|all| all.iter().find(|(it, _)| it == key).map(|(_, value)| value));
                if own != before {
                    kept.push(format!("{name}.{key}"));
                } else if own != after {
                    set(table, key, after.map(|text| text.parse()).transpose()?);
                }
            }
        }
        for (name, own) in own.iter().filter(|(name, _)| !after.contains_key(name)) {
            if before.get(name) == Some(own) {
                self.tables("class").for_each(|group| drop(group.remove(name.as_str())));
            } else {
                kept.push(name.to_string());
            }
        }
        Ok(kept)
    }

    /// Adds a class with the settings and the comments of another, if the file has that.
    pub fn copy_class(&mut self, from: Name, to: Name) {
        for group in self.tables("class") {
            if let Some(class) = group.get(from.as_str()).cloned() {
                group.insert(to.as_str(), class);
            }
        }
    }

    /// Sets one value in a table such as `[queue]`, which is added if the file has none.
    pub fn set(&mut self, table: &str, key: &str, value: impl Into<Value>) {
        if self.tables(table).next().is_none() {
            self.document.insert(table, Item::Table(Table::new()));
        }
        let value = value.into();
        self.tables(table).for_each(|table| set(table, key, Some(value.clone())));
    }

    /// Whether a class spells a setting out.
    pub(crate) fn states(&mut self, class: Name, key: &str) -> bool {
        self.class(class).is_some_and(|table| table.iter().any(|(typed, _)| is_spelling(typed, key)))
    }

    fn add_class(&mut self, name: Name, settings: &Settings) -> Result<()> {
        let mut table = Table::new();
        for (key, value) in settings {
            set(&mut table, key, Some(value.parse()?));
        }
        self.tables("class")
            .next()
            .context("the file has no classes")?
            .insert(name.as_str(), Item::Table(table));
        Ok(())
    }

    fn class(&mut self, name: Name) -> Option<&mut dyn TableLike> {
        self.tables("class").find_map(|group| group.get_mut(name.as_str())?.as_table_like_mut())
    }

    /// The top-level tables with this name, however they are spelt.
    fn tables<'a>(&'a mut self, name: &str) -> impl Iterator<Item = &'a mut dyn TableLike> + use<'a> {
        let named = self.document.iter_mut().filter(|(typed, _)| is_spelling(typed, name));
        named.filter_map(|(_, item)| item.as_table_like_mut()).collect::<Vec<_>>().into_iter()
    }
}

impl fmt::Display for ClassesFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.document.fmt(f)
    }
}

/// Sets or removes a setting. One that exists keeps its spelling, its place and its comments.
fn set(table: &mut dyn TableLike, key: &str, value: Option<Value>) {
    let typed =
        table.iter().map(|(typed, _)| typed).find(|typed| is_spelling(typed, key)).unwrap_or(key).to_owned();
    match (table.get_mut(&typed), value) {
        (Some(Item::Value(old)), Some(mut new)) => {
            *new.decor_mut() = old.decor().clone();
            *old = new;
        }
        (_, Some(mut new)) => {
            new.decor_mut().clear();
            table.insert(&typed, Item::Value(new));
        }
        (_, None) => drop(table.remove(&typed)),
    }
}

fn settings(classes: &ClassSet) -> Result<BTreeMap<Name, Settings>> {
    let document: DocumentMut = classes.classes_toml().parse()?;
    let of = |name: Name| {
        let table = document["class"][name.as_str()].as_table().into_iter().flatten();
        (name, table.map(|(key, value)| (key.to_owned(), value.to_string().trim().to_owned())).collect())
    };
    Ok(classes.classes.iter().map(|class| of(class.name)).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn classes(list: &[(&str, u32)]) -> ClassSet {
        let table = |(name, cells): &(_, _)| {
            format!("[class.{name}]\ndelay = '9ms'\nspacing = '1ms'\ncells = {cells}\n")
        };
        ClassSet::parse(&list.iter().map(table).collect::<String>(), "test").unwrap()
    }

    #[test]
    fn only_what_was_fitted_changes() {
        let text = "# Mine.\n[Shaper]\nspin = false\n\n[CLASS.a]\nDelay = '0.009s' # slow\nspacing = '1ms'\nCells = 1  # few\n";
        let mut file = ClassesFile::parse(text, "test").unwrap();
        assert!(file.update(&classes(&[("a", 1)]), &classes(&[("a", 2)])).unwrap().is_empty());
        file.set("shaper", "spin", true);
        assert_eq!(file.to_string(), text.replace("= 1 ", "= 2 ").replace("false", "true"));
    }

    #[test]
    fn edits_outlast_an_update_in_any_layout() {
        let before = classes(&[("edited", 1), ("same", 1), ("gone", 1), ("gone_but_edited", 1)]);
        let own = classes(&[("edited", 7), ("same", 1), ("gone", 1), ("gone_but_edited", 7), ("own", 7)]);
        let after = classes(&[("edited", 2), ("same", 2), ("new", 2)]);
        let inline =
            own.classes_toml().replace("]\n", " = { ").replace("\n\n", " }, ").replace("[class.", "");
        let inline = format!("class = {{ {} }} }}", inline.trim().replace('\n', ", "));
        for text in [own.classes_toml(), inline] {
            let mut file = ClassesFile::parse(&text, "test").unwrap();
            assert_eq!(file.update(&before, &after).unwrap(), ["edited.cells", "gone_but_edited", "own"]);
            let expected =
                classes(&[("edited", 7), ("same", 2), ("gone_but_edited", 7), ("own", 7), ("new", 2)]);
            assert_eq!(file.classes().unwrap(), expected, "{file}");
        }
    }
}
