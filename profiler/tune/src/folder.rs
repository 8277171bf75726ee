//! The output folder. Its record of what the last run wrote shows what the user has changed since, and that is kept.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{MetadataExt, chown};
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use pacer_config::text::{self, read_text};
use pacer_config::{ClassSet, Map, ShaperConfig};
use pacer_profiler::write_file;
use pacer_schedule::ClassesFile;
use serde::{Deserialize, Serialize};

use crate::edits::{Fitted, merge_classes, merge_maps};

pub(crate) const CLASSES: &str = "classes.toml";
pub(crate) const MAP: &str = "site.map";
pub(crate) const REPORT: &str = "report.html";
const RECORD: &str = "tune.json";
const VERSION: u32 = 1;
const MAX_MEBIBYTES: u32 = 256;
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
    /// The folder itself or else the nearest one above it that exists, without links.
    pub(crate) nearest: PathBuf,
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
        let nearest = nearest.unwrap_or_default().canonicalize()?;
        tempfile::tempfile_in(&nearest).with_context(|| format!("cannot write to {}", dir.display()))?;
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
            nearest,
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
        let (record, map_file) = (self.path(RECORD), self.path(MAP));
        let last_text = self.last.as_ref().and_then(|last| last.map.clone());
        let last_map = last_text.as_ref().map(|text| Map::parse(text, &record)).transpose()?;
        let (merged, kept_paths) = match map.zip(last_map.as_ref()).filter(|_| map_file.exists()) {
            Some((new, last)) => {
                let own =
                    text::lossy(&text::read_file(&map_file, MAX_MEBIBYTES, "is this a map?")?).into_owned();
                let (merged, paths) = merge_maps((&Map::load(&map_file)?, &own), last, new);
                (Some(merged), paths)
            }
            None => (map.map(Map::text), Vec::new()),
        };

        let mut file =
            ClassesFile::parse(&(INTRODUCTION.to_owned() + &classes.classes_toml()), self.path(CLASSES))?;
        let mut kept = Vec::new();
        if let (Some(own), Some(last)) = (&self.file, &self.last) {
            file = own.clone();
            let last = Fitted { classes: &ClassSet::parse(&last.classes, &record)?, map: last_map.as_ref() };
            let merged = merged.as_ref().map(|text| Map::parse(text, &map_file)).transpose()?;
            kept = merge_classes(&mut file, last, Fitted { classes, map }, merged.as_ref())?;
            file.classes().with_context(|| {
                format!(
                    "your changes ({}) do not suit the new classes; undo them, or give another --out",
                    kept.join(", ")
                )
            })?;
        }
        kept.extend(kept_paths);
        // A map that this run has no use for stays where it is, and stays ours.
        let fitted = Record {
            version: VERSION,
            classes: classes.classes_toml(),
            map: map.map(Map::text).or(last_text),
            ..Record::default()
        };
        Ok(Draft { classes: file, map: merged, kept, fitted })
    }

    pub(crate) fn write(&self, draft: Draft, urls: Entries, report: &str) -> Result<()> {
        ensure!(
            contents(&self.dir) == self.contents,
            "the classes or the map in {} changed during this run, so nothing was written; run it again",
            self.dir.display()
        );
        fs::create_dir_all(&self.dir).with_context(|| format!("cannot create {}", self.dir.display()))?;
        write_for_server(&self.path(CLASSES), draft.classes.to_string().as_bytes())?;
        draft.map.map_or(Ok(()), |map| write_for_server(&self.path(MAP), map.as_bytes()))?;
        write_file(&self.path(RECORD), &serde_json::to_vec_pretty(&Record { urls, ..draft.fitted })?)?;
        write_file(&self.path(REPORT), report.as_bytes())
    }
}

/// Replaces a file and keeps its owner and mode, which the user may have set so that the server can read it.
fn write_for_server(path: &Path, contents: &[u8]) -> Result<()> {
    let old = fs::metadata(path).ok();
    write_file(path, contents)?;
    let restore = |old: fs::Metadata| {
        chown(path, Some(old.uid()), Some(old.gid()))
            .and_then(|()| fs::set_permissions(path, old.permissions()))
    };
    if let Some(Err(error)) = old.map(restore) {
        eprintln!(
            "warning: only you can now read {}, since its owner could not be kept: {error}",
            path.display()
        );
    }
    Ok(())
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

    let text = text::strict(path, text::read_file(path, MAX_MEBIBYTES, "is this the right folder?")?)?;
    let damaged = || format!("{} is damaged; give another --out", path.display());
    let Versioned { version } = serde_json::from_str(&text).with_context(damaged)?;
    ensure!(version == VERSION, "{} has version {version}; use a newer pacer", path.display());
    serde_json::from_str(&text).with_context(damaged)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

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
        fs::set_permissions(dir.path().join(MAP), fs::Permissions::from_mode(0o640)).unwrap();
        for cells in [2, 3] {
            assert_eq!(run(dir.path(), cells, &["/a", "/c"]).unwrap(), ["default.delay", "/a"]);
        }
        let [classes, map] = [CLASSES, MAP].map(|name| fs::read_to_string(dir.path().join(name)).unwrap());
        assert!(classes.contains("delay = \"1s\" # slow") && classes.contains("cells = 3"), "{classes}");
        assert!(map.ends_with("\n/a\tmine\n/c\tdefault\n") && !map.contains("/b"), "{map}");
        assert_eq!(fs::metadata(dir.path().join(MAP)).unwrap().mode() & 0o777, 0o640);
    }

    #[test]
    fn changes_follow_a_class_that_is_renamed_and_one_that_the_map_names_stays() {
        let dir = tempfile::tempdir().unwrap();
        let run = |[small, large]: [u32; 2]| {
            let table =
                |cells| format!("[class.c{cells}]\ndelay = '9ms'\nspacing = '1ms'\ncells = {cells}\n");
            let (classes, mut map) =
                (ClassSet::parse(&(table(small) + &table(large)), "test").unwrap(), Map::default());
            for (path, class) in [("/a", 0), ("/b", 0), ("/c", 0), ("/d", 1)] {
                map.insert(path, classes.classes[class].name);
            }
            let folder = Folder::open(dir.path()).unwrap();
            folder.write(folder.draft(&classes, Some(&map)).unwrap(), Entries::new(), "").unwrap();
            [CLASSES, MAP].map(|name| fs::read_to_string(dir.path().join(name)).unwrap())
        };
        let [classes, map] = run([10, 50]);
        let classes = classes.replace("[class.c10]\ndelay = \"9ms\"", "# Slow.\n[class.c10]\ndelay = '1s'");
        fs::write(dir.path().join(CLASSES), classes).unwrap();
        fs::write(dir.path().join(MAP), map.replace("/a\tc10\n/b\tc10", "# Secret.\n/a c50")).unwrap();

        run([11, 55]);
        let [classes, map] = run([12, 60]);
        assert_eq!(map, "# pacer-map 1\n# Secret.\n/a\tc50\n/c\tc12\n/d\tc60\n");
        assert!(
            classes.contains("# Slow.\n[class.c12]\ndelay = '1s'\nspacing = \"1ms\"\ncells = 12\n"),
            "{classes}"
        );
        let mut names: Vec<_> = classes.lines().filter(|line| line.starts_with("[class.")).collect();
        names.sort_unstable();
        assert_eq!(names, ["[class.c12]", "[class.c50]", "[class.c60]"]);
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
