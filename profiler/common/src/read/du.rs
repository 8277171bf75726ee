//! What `du` and `find` add to a list of files: rows for folders, and sizes in blocks of disk.

use std::collections::{HashMap, HashSet};

use anyhow::{Result, bail};

use super::foreign::LIST_FILES;
use super::objects::Objects;

/// File systems allot space in steps of this many bytes. `du` counts a step as 4, or as 8 in blocks of 512 bytes.
const BLOCK: u64 = 4096;
const BLOCK_IN_KIB: u64 = 4;
/// Few files have so few bytes, but most lists in blocks have such a number.
const TINY: u64 = 32;
/// The most bytes of a small folder, on a file system that does not give it a block.
const SMALL_FOLDER: u64 = 255;

/// Removes the rows of folders, which hide nobody. Fails if the sizes are plainly not those of files in bytes.
pub(super) fn leave_out_folders(objects: &mut Objects) -> Result<()> {
    let (paths, sizes) = (&objects.paths, &objects.sizes);
    let folders = folders(paths, sizes);
    let folder_rows: HashSet<_> = folders.iter().map(|folder| folder.row).collect();
    let files = || (0..paths.len()).filter(|row| !folder_rows.contains(row));

    if might_be_blocks(&folders, &files().map(|row| sizes[row]).collect::<Vec<_>>())? {
        let doubt = "the sizes were taken as bytes, but look like blocks of disk, as from `du` or `ls -s`";
        objects.notes.push(format!("{doubt}; if they are, {LIST_FILES}"));
    }
    let Some(top) = folders.iter().map(|folder| name(&paths[folder.row])).min_by_key(|name| name.len())
    else {
        return Ok(());
    };
    let has_extension = |row: usize| paths[row].rsplit('/').next().is_some_and(|last| last.contains('.'));
    if are_sums(&folders) && !folders.iter().all(Folder::is_bare_sum) && !files().any(has_extension) {
        bail!("it looks like the output of `du` without -a, which lists only folders; {LIST_FILES}");
    }
    if top != "." && paths.iter().all(|path| path.starts_with(top)) {
        objects
            .notes
            .push(format!("a map keeps the {top:?} of each path; if that is the site's root, {LIST_FILES}"));
    }
    // An empty folder has nothing below it to be known by.
    let kept: HashSet<_> = files().filter(|&row| sizes[row] != BLOCK || has_extension(row)).collect();
    objects.notes.push(format!("rows left out as folders: {}, such as {top:?}", paths.len() - kept.len()));
    objects.retain(|row| kept.contains(&row));
    Ok(())
}

/// Whether there is some reason to doubt that the sizes are bytes. Fails if there is proof.
fn might_be_blocks(folders: &[Folder], files: &[u64]) -> Result<bool> {
    // Only rounding each file up can make a folder smaller than its contents, yet never smaller than one of them.
    let is_rounded =
        folders.iter().any(|folder| folder.own().is_none() && !folder.size.is_multiple_of(BLOCK))
            && folders.iter().all(|folder| folder.size >= folder.children.largest);
    let own_sizes = || folders.iter().filter_map(Folder::own).filter(|&own| own > 0);
    let sizes = || files.iter().copied().chain(own_sizes());
    let in_bytes = own_sizes().any(|own| own.is_multiple_of(BLOCK));
    let in_steps = !in_bytes && sizes().all(|size| size.is_multiple_of(BLOCK_IN_KIB));
    let has_tiny = sizes().any(|size| (1..=TINY).contains(&size));
    if is_rounded || are_sums(folders) && in_steps && has_tiny {
        bail!("it looks like the output of `du`, which counts blocks of disk and not bytes; {LIST_FILES}");
    }
    let mostly_small = 2 * files.iter().filter(|&&size| size <= SMALL_FOLDER).count() > files.len();
    Ok(if are_sums(folders) { in_steps || !in_bytes && mostly_small } else { in_steps && has_tiny })
}

/// A row whose path has other rows directly below it.
struct Folder {
    row: usize,
    size: u64,
    children: Children,
}

#[derive(Clone, Copy, Default)]
struct Children {
    sum: u64,
    largest: u64,
    last_row: usize,
}

impl Folder {
    /// What its size adds to those of its children, if it can be their sum.
    fn own(&self) -> Option<u64> {
        self.size.checked_sub(self.children.sum)
    }

    /// Whether its size is that of its children and of a folder itself.
    fn is_bare_sum(&self) -> bool {
        self.own().is_some_and(|own| own <= SMALL_FOLDER || own.is_multiple_of(BLOCK))
    }
}

fn are_sums(folders: &[Folder]) -> bool {
    !folders.is_empty() && folders.iter().all(|folder| folder.own().is_some())
}

/// On a site, `/docs` and `/docs/a` may both be pages. So such rows are folders only if one is `.`, or all have
/// the sizes of folders, or all are relative and in the order of `du`.
fn folders(paths: &[String], sizes: &[u64]) -> Vec<Folder> {
    let mut below = HashMap::<&str, Children>::new();
    for (row, path) in paths.iter().enumerate().filter(|(_, path)| !path.contains("://")) {
        if let Some((parent, _)) = name(path).rsplit_once('/').filter(|(parent, _)| !parent.is_empty()) {
            let children = below.entry(parent).or_default();
            let (sum, largest) = (children.sum.saturating_add(sizes[row]), children.largest.max(sizes[row]));
            *children = Children { sum, largest, last_row: row };
        }
    }
    let folder =
        |row: usize| Some(Folder { row, size: sizes[row], children: *below.get(name(&paths[row]))? });
    let found: Vec<_> = (0..paths.len()).filter_map(folder).collect();
    let ends_its_children = |folder: &Folder| {
        let Folder { row, size, children } = *folder;
        !paths[row].starts_with('/') && row == children.last_row + 1 && size >= children.largest
    };
    let are_folders = found.iter().any(|folder| name(&paths[folder.row]) == ".")
        || found.iter().all(|folder| folder.is_bare_sum() || folder.size.is_multiple_of(BLOCK))
        || found.iter().all(ends_its_children);
    if are_folders { found } else { Vec::new() }
}

fn name(path: &str) -> &str {
    path.trim_end_matches('/')
}
