//! The files under a web root.

use std::path::Path;

use anyhow::{Context, Result};
use indicatif::ProgressBar;
use walkdir::WalkDir;

/// What a server would offer of a directory.
#[derive(Debug, Default)]
pub struct WebRoot {
    /// Each file's path on the site, which is not percent-encoded, and its size.
    pub files: Vec<(String, u64)>,
    /// What was left out.
    pub notes: Vec<String>,
}

impl WebRoot {
    /// Follows links, as web servers do. Hidden files, such as `.git`, are seldom served, so they must not count towards a cluster.
    pub fn read(root: &Path) -> Result<Self> {
        let (mut found, mut hidden, mut broken) = (Self::default(), 0, 0);
        let bar = ProgressBar::new_spinner();
        let walk =
            WalkDir::new(root).follow_links(true).sort_by_file_name().into_iter().filter_entry(|entry| {
                let name = entry.file_name();
                let hide =
                    entry.depth() > 0 && name.as_encoded_bytes().starts_with(b".") && name != ".well-known";
                hidden += usize::from(hide);
                !hide
            });
        for entry in walk {
            bar.tick();
            let entry = match entry {
                Err(error) if error.loop_ancestor().is_some() || error.path().is_some_and(dangles) => {
                    broken += 1;
                    continue;
                }
                entry => entry?,
            };
            if entry.file_type().is_file() {
                let path = entry.path().strip_prefix(root)?;
                let path = path.to_str().with_context(|| format!("{path:?} is not UTF-8; rename it"))?;
                found.files.push((format!("/{path}"), entry.metadata()?.len()));
            }
        }
        bar.finish_and_clear();
        for (count, what) in [(hidden, "hidden files and folders"), (broken, "links that dangle or loop")] {
            found.notes.extend((count > 0).then(|| format!("{what} left out: {count}")));
        }
        Ok(found)
    }
}

fn dangles(path: &Path) -> bool {
    path.is_symlink() && !path.exists()
}
