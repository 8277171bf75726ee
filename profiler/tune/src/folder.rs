//! The output folder. Its record of what the last run wrote shows what the user has changed since, and that is kept.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use pacer_config::text::{self, read_text};
use pacer_config::{ClassSet, Map, ShaperConfig};
use pacer_profiler::write_file;
use pacer_schedule::ClassesFile;
use serde::{Deserialize, Serialize};

pub(crate) const CLASSES: &str = "classes.toml";
pub(crate) const MAP: &str = "site.map";
pub(crate) const REPORT: &str = "report.html";
const RECORD: &str = "tune.json";
const VERSION: u32 = 1;
const MAX_RECORD_MEBIBYTES: u32 = 256;
const INTRODUCTION: &str =
    "# From `pacer tune`. Its next run keeps whatever you add or change here.\nversion = 1\n\n";

/// What a run fitted and found, without the user's changes.
#[derive(Debug, Default, Serialize, Deserialize)]
struct Record {
    version: u32,
    classes: String,
    map: Option<String>,
    urls: Entries,
}

/// What is known of each page or file, by its name.
pub(crate) type Entries = BTreeMap<String, Entry>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub(crate) bytes: u64,
    pub(crate) group: String,
}

pub(crate) struct Folder {
    dir: PathBuf,
    last: Option<Record>,
    /// The classes file as the user left it.
    file: Option<ClassesFile>,
    pub(crate) own_classes: ClassSet,
    pub(crate) cell_size: usize,
    /// What [`contents`] gave at the start.
    contents: [Option<Vec<u8>>; 2],
}

/// The files that are to be served: what was fitted, with the user's changes.
pub(crate) struct Draft {
    pub(crate) classes: ClassesFile,
    pub(crate) map: Option<String>,
    /// The user's changes.
    pub(crate) kept: Vec<String>,
    fitted: Record,
}

impl Folder {
    /// Reads what is there, and writes nothing. It fails if a run would replace a file that no run wrote.
    pub(crate) fn open(dir: &Path) -> Result<Self> {
        ensure!(dir.is_dir() || !dir.exists(), "{} is not a directory; give another --out", dir.display());
        let nearest = path::absolute(dir)?.ancestors().find(|folder| folder.exists()).map(PathBuf::from);
        tempfile::tempfile_in(nearest.unwrap_or_default())
            .with_context(|| format!("cannot write to {}", dir.display()))?;
        let contents = contents(dir);
        let exists = |name| dir.join(name).symlink_metadata().is_ok();
        let last = exists(RECORD).then(|| read_record(&dir.join(RECORD))).transpose()?;
        let has_map = last.as_ref().is_some_and(|last| last.map.is_some());
        for (name, is_ours) in [(CLASSES, last.is_some()), (REPORT, last.is_some()), (MAP, has_map)] {
            ensure!(
                is_ours || !exists(name),
                "{} is not from `pacer tune`; move it away, or give another --out",
                dir.join(name).display()
            );
        }
        let (mut own_classes, mut shaper, mut file) = (ClassSet::default(), ShaperConfig::server(), None);
        if exists(CLASSES) {
            let (text, path) = (read_text(&dir.join(CLASSES))?, dir.join(CLASSES));
            (own_classes, shaper) = ShaperConfig::parse_server(&text, &path)?;
            file = Some(ClassesFile::parse(&text, &path)?);
        }
        if exists(MAP) {
            Map::load(&dir.join(MAP))?;
        }
        Ok(Self {
            dir: dir.into(),
            last,
            file,
            own_classes,
            cell_size: shaper.settings.engine.cell_size,
            contents,
        })
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.dir.join(name)
    }

    /// The last run's pages and files, if there was one.
    pub(crate) fn last_entries(&self) -> Option<&Entries> {
        self.last.as_ref().map(|last| &last.urls)
    }

    /// Applies the user's changes to newly fitted classes and their map.
    pub(crate) fn draft(&self, classes: &ClassSet, map: Option<&Map>) -> Result<Draft> {
        let fitted_map = map.map(Map::text);
        let mut file =
            ClassesFile::parse(&(INTRODUCTION.to_owned() + &classes.classes_toml()), self.path(CLASSES))?;
        let mut kept = Vec::new();
        if let (Some(own), Some(last)) = (&self.file, &self.last) {
            file = own.clone();
            kept = file.update(&ClassSet::parse(&last.classes, self.path(RECORD))?, classes)?;
            file.classes().with_context(|| {
                format!(
                    "your changes ({}) do not suit the new classes; undo them, or give another --out",
                    kept.join(", ")
                )
            })?;
        }
        let last_map = self.last.as_ref().and_then(|last| last.map.clone());
        let mut map = fitted_map.clone();
        if let (Some(text), Some(last)) = (&mut map, &last_map)
            && self.path(MAP).exists()
        {
            let own = Map::load(&self.path(MAP))?.text();
            let (merged, paths) = merge_maps(&own, last, text);
            *text = merged;
            kept.extend(paths);
        }
        // A map that this run has no use for stays where it is, and stays ours.
        let fitted = Record {
            version: VERSION,
            classes: classes.classes_toml(),
            map: fitted_map.or(last_map),
            ..Record::default()
        };
        Ok(Draft { classes: file, map, kept, fitted })
    }

    pub(crate) fn write(&self, draft: Draft, urls: Entries, report: &str) -> Result<()> {
        ensure!(
            contents(&self.dir) == self.contents,
            "the classes or the map in {} changed during this run, so nothing was written; run it again",
            self.dir.display()
        );
        fs::create_dir_all(&self.dir).with_context(|| format!("cannot create {}", self.dir.display()))?;
        write_file(&self.path(CLASSES), draft.classes.to_string().as_bytes())?;
        draft.map.map_or(Ok(()), |map| write_file(&self.path(MAP), map.as_bytes()))?;
        write_file(&self.path(RECORD), &serde_json::to_vec_pretty(&Record { urls, ..draft.fitted })?)?;
        write_file(&self.path(REPORT), report.as_bytes())
    }
}

/// The files that a user may edit, as far as they exist.
fn contents(dir: &Path) -> [Option<Vec<u8>>; 2] {
    [CLASSES, MAP].map(|name| fs::read(dir.join(name)).ok())
}

fn read_record(path: &Path) -> Result<Record> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }

    let text = text::strict(path, text::read_file(path, MAX_RECORD_MEBIBYTES, "is this the right folder?")?)?;
    let damaged = || format!("{} is damaged; give another --out", path.display());
    let Versioned { version } = serde_json::from_str(&text).with_context(damaged)?;
    ensure!(version == VERSION, "{} has version {version}; use a newer pacer", path.display());
    serde_json::from_str(&text).with_context(damaged)
}

/// The map `new`, with each line that the user's map has and the `last` one lacked. Also returns the paths of those lines.
/// All three are as [`Map::text`] writes them.
fn merge_maps(own: &str, last: &str, new: &str) -> (String, Vec<String>) {
    let last: BTreeSet<_> = last.lines().collect();
    let edits: BTreeMap<_, _> =
        own.lines().filter(|line| !last.contains(line)).filter_map(|line| line.split_once('\t')).collect();
    let unedited =
        new.lines().filter(|line| line.split_once('\t').is_none_or(|(path, _)| !edits.contains_key(path)));
    let lines = unedited
        .map(|line| format!("{line}\n"))
        .chain(edits.iter().map(|(path, class)| format!("{path}\t{class}\n")));
    (lines.collect(), edits.into_keys().map(String::from).collect())
}

#[cfg(test)]
mod tests {
    use pacer_abi::Name;

    use super::*;

    fn run(dir: &Path, cells: u32, paths: &[&str]) -> Result<Vec<String>> {
        let classes = ClassSet::parse(
            &format!("[class.default]\ndelay = '9ms'\nspacing = '1ms'\ncells = {cells}"),
            "test",
        )?;
        let (folder, mut map) = (Folder::open(dir)?, Map::default());
        paths.iter().for_each(|path| map.insert(path, Name::DEFAULT));
        let draft = folder.draft(&classes, Some(&map))?;
        let kept = draft.kept.clone();
        folder.write(draft, Entries::new(), "").and(Ok(kept))
    }

    #[test]
    fn the_users_changes_outlast_any_number_of_runs() {
        let dir = tempfile::tempdir().unwrap();
        let edit = |name, from, to| {
            let path = dir.path().join(name);
            fs::write(&path, fs::read_to_string(&path).unwrap().replace(from, to)).unwrap();
        };
        run(dir.path(), 1, &["/a", "/b"]).unwrap();
        edit(CLASSES, "\"9ms\"", "\"1s\" # slow");
        edit(MAP, "/a\tdefault", "/a  mine");
        for cells in [2, 3] {
            assert_eq!(run(dir.path(), cells, &["/a", "/c"]).unwrap(), ["default.delay", "/a"]);
        }
        let [classes, map] = [CLASSES, MAP].map(|name| fs::read_to_string(dir.path().join(name)).unwrap());
        assert!(classes.contains("delay = \"1s\" # slow") && classes.contains("cells = 3"), "{classes}");
        assert!(map.ends_with("\n/c\tdefault\n/a\tmine\n") && !map.contains("/b"), "{map}");
    }

    #[test]
    fn an_edit_during_a_run_is_not_lost() {
        let dir = tempfile::tempdir().unwrap();
        run(dir.path(), 1, &["/a"]).unwrap();
        let folder = Folder::open(dir.path()).unwrap();
        let draft = folder.draft(&folder.own_classes, None).unwrap();
        fs::write(folder.path(CLASSES), "mine").unwrap();
        assert!(
            folder
                .write(draft, Entries::new(), "")
                .unwrap_err()
                .to_string()
                .contains("changed during this run")
        );
        assert_eq!(fs::read_to_string(folder.path(CLASSES)).unwrap(), "mine");
    }

    #[test]
    fn a_file_that_no_run_wrote_is_never_replaced() {
        for name in [CLASSES, MAP, REPORT, RECORD] {
            let dir = tempfile::tempdir().unwrap();
            fs::write(dir.path().join(name), "mine").unwrap();
            let error = format!("{:#}", run(dir.path(), 1, &["/a"]).unwrap_err());
            assert!(error.contains(name) && error.contains("another --out"), "{error}");
            assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 1);
        }
    }
}
