//! `pacer cluster` on what other programs write: the right answer, or a refusal that says what to do.
//!
//! The files in `cases/` were once misread. Each test has one of them, and others of its kind.

mod lists;
mod logs;
mod spellings;
mod videos;

use std::collections::BTreeMap;
use std::fs;
use std::process::{Command, Output};

use serde_json::Value;
use tempfile::TempDir;

/// The objects of most cases.
const SITE: [(&str, u64); 4] =
    [("/index.html", 5200), ("/about.html", 6100), ("/report.pdf", 240_000), ("/photo.jpg", 310_000)];

/// A folder to run the command in. Its input is the file or folder `input`.
struct Folder(TempDir);

/// What a successful run gave.
struct Clustered {
    json: Value,
    stderr: String,
    /// The cells of each line's class.
    map: BTreeMap<String, u32>,
}

impl Folder {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn with_input(text: impl AsRef<[u8]>) -> Self {
        let folder = Self::new();
        folder.write("input", text);
        folder
    }

    fn write(&self, path: &str, contents: impl AsRef<[u8]>) {
        let path = self.0.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
    }

    fn run(&self, args: &str) -> Output {
        let mut command = Command::new(env!("CARGO_BIN_EXE_pacer"));
        command.current_dir(&self.0).args(["cluster", "input", "--json", "--map", "map"]);
        command.args(args.split_whitespace()).output().unwrap()
    }

    #[track_caller]
    fn cluster(&self, args: &str) -> Clustered {
        let Output { status, stdout, stderr } = self.run(args);
        let stderr = String::from_utf8(stderr).unwrap();
        assert!(status.success(), "{stderr}");
        let map = fs::read_to_string(self.0.path().join("map")).unwrap();
        let lines = map.lines().filter_map(|line| line.split_once("\tc"));
        let map = lines.map(|(path, cells)| (path.to_owned(), cells.parse().unwrap())).collect();
        Clustered { json: serde_json::from_slice(&stdout).unwrap(), stderr, map }
    }

    /// Checks that the command fails with all these words, and writes no map.
    #[track_caller]
    fn refuses(&self, args: &str, words: &[&str]) {
        let output = self.run(args);
        let stderr = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(1), "{words:?}: {stderr}");
        assert!(words.iter().all(|word| stderr.contains(word)), "{words:?}: {stderr}");
        assert!(!self.0.path().join("map").exists());
    }
}

impl Clustered {
    fn each<'a>(&'a self, field: &'a str) -> impl Iterator<Item = &'a Value> {
        self.json["clusters"].as_array().unwrap().iter().map(move |cluster| &cluster[field])
    }

    fn ceilings(&self) -> Vec<u64> {
        self.each("ceiling").map(|ceiling| ceiling.as_u64().unwrap()).collect()
    }

    #[track_caller]
    fn says(&self, words: &str) {
        assert!(self.stderr.contains(words), "{words}: {}", self.stderr);
    }
}

/// Checks that a text gives the objects of [`SITE`] and no others, also as Windows would save it.
#[track_caller]
fn gives_the_site(text: &str) -> Clustered {
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let utf16: Vec<_> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let [plain, others @ ..] = [text.as_bytes(), windows.as_bytes(), &utf16]
        .map(|bytes| Folder::with_input(bytes).cluster("--min-size 1"));
    assert_eq!(plain.ceilings(), SITE.map(|(_, size)| size), "{text}");
    assert_eq!(plain.json["objects"], SITE.len(), "{text}");
    for (path, size) in SITE {
        let cells =
            plain.map.iter().find(|(line, _)| line.ends_with(path)).map(|(_, &cells)| u64::from(cells));
        assert_eq!(cells, Some((size + 1024).div_ceil(1160)), "{path} in {:?}", plain.map);
    }
    assert!(others.iter().all(|other| other.json == plain.json && other.map == plain.map), "{text}");
    plain
}

#[track_caller]
fn is_refused(text: &str, words: &[&str]) {
    Folder::with_input(text).refuses("--min-size 2", words);
}

/// A line for each object of [`SITE`], in which `PATH` and `SIZE` stand for its own.
fn lines(template: &str) -> String {
    SITE.map(|(path, size)| template.replace("PATH", path).replace("SIZE", &size.to_string()) + "\n").concat()
}

#[test]
fn one_output_does_not_replace_another() {
    let folder = Folder::with_input(lines("SIZE PATH"));
    folder.refuses("--min-size 2 --classes ./map", &["two outputs"]);
    folder.refuses("--min-size 2 --report input", &["is an input"]);
}
