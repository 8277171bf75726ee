//! Writes the results into `shaper.toml`, and leaves all else in it as it was.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::Path;

use anyhow::{Context, Result};
use pacer_abi::MICROS;
use pacer_config::table::is_spelling;
use pacer_control::config::Config;
use pacer_user::table::read_text;
use tempfile::NamedTempFile;
use toml_edit::{DocumentMut, Item, TableLike, Value};

use super::derive::Tuned;

const BOM: &str = "\u{feff}";

pub(super) fn settings(tuned: Tuned) -> [(&'static str, Value); 3] {
    let time = |nanos| Value::from(format!("{}us", nanos / MICROS));
    let cells = i64::try_from(tuned.batch_limit).unwrap_or(i64::MAX);
    [("margin", time(tuned.margin)), ("max_margin", time(tuned.max_margin)), ("batch_limit", cells.into())]
}

/// A crash leaves the old file or the new one. Its owner, its mode and any link to it stay.
pub(super) fn write(path: &Path, tuned: Tuned) -> Result<()> {
    let mut text =
        edit(&read_text(path)?, tuned).with_context(|| format!("cannot edit {}", path.display()))?;
    Config::parse(&text, path)?;
    let mut replace = || {
        let path = fs::canonicalize(path)?;
        let (old, metadata) = (fs::read(&path)?, fs::metadata(&path)?);
        if old.windows(2).any(|pair| pair == b"\r\n") {
            text = text.replace('\n', "\r\n");
        }
        if old.starts_with(BOM.as_bytes()) {
            text.insert_str(0, BOM);
        }
        let dir = path.parent().unwrap_or(&path);
        let mut new = NamedTempFile::new_in(dir)?;
        fchown(&new, Some(metadata.uid()), Some(metadata.gid()))?;
        new.as_file().set_permissions(metadata.permissions())?;
        new.write_all(text.as_bytes())?;
        new.as_file().sync_all()?;
        new.persist(&path)?;
        File::open(dir)?.sync_all()
    };
    replace().with_context(|| format!("cannot replace {}; copy the settings into it by hand", path.display()))
}

fn edit(text: &str, tuned: Tuned) -> Result<String> {
    let mut document: DocumentMut = text.parse()?;
    let shaper = entry(document.as_table_mut(), "shaper", toml_edit::table());
    let shaper = shaper.as_table_like_mut().context("`shaper` is not a table")?;
    for (name, mut value) in settings(tuned) {
        let item = entry(shaper, name, value.clone().into());
        // The spaces around the old value, and the comment after it.
        *value.decor_mut() = item.as_value().map(Value::decor).cloned().unwrap_or_default();
        *item = value.into();
    }
    Ok(document.to_string())
}

/// A setting, in whichever of its spellings the file has.
fn entry<'a>(table: &'a mut dyn TableLike, name: &str, default: Item) -> &'a mut Item {
    let spelt = table.iter().map(|(key, _)| key).find(|key| is_spelling(key, name));
    let key = spelt.unwrap_or(name).to_owned();
    table.entry(&key).or_insert(default)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    const TUNED: Tuned = Tuned { margin: 20_000, max_margin: 90_000, batch_limit: 115 };

    #[test]
    fn only_the_three_values_change() {
        let dir = tempfile::tempdir().unwrap();
        let (file, link) = (dir.path().join("real.toml"), dir.path().join("shaper.toml"));
        symlink(&file, &link).unwrap();
        let text = |margin, max_margin, more| {
            let tenant = "\n# Ours\n[tenant.a]\naddress = '127.0.0.1'\n";
            format!(
                "# Top\n[Shaper]\n# Why\nMARGIN =  {margin} # Old\nmax-margin = {max_margin}\n{more}{tenant}"
            )
        };
        let (before, after) =
            (text("'1ms'", "'2ms'", ""), text("\"20us\"", "\"90us\"", "batch_limit = 115\n"));
        for dress in [|text: &str| text.to_owned(), |text: &str| BOM.to_owned() + &text.replace('\n', "\r\n")]
        {
            fs::write(&file, dress(&before)).unwrap();
            fs::set_permissions(&file, fs::Permissions::from_mode(0o640)).unwrap();
            write(&link, TUNED).unwrap();
            assert_eq!(fs::read_to_string(&file).unwrap(), dress(&after));
            assert_eq!(file.metadata().unwrap().mode() & 0o777, 0o640);
            assert!(link.is_symlink() && dir.path().read_dir().unwrap().count() == 2);
        }
    }

    #[test]
    fn the_table_may_be_missing_inline_or_dotted() {
        for text in ["", "# Empty", "run_dir = 'x'", "shaper = { margin = '1us' }", "shaper.spin = false"] {
            let edited = edit(text, TUNED).unwrap();
            let settings = Config::parse(&edited, Path::new("shaper.toml")).unwrap().shaper.settings;
            assert_eq!(
                (settings.margin, settings.max_margin, settings.engine.batch_limit),
                (20_000, 90_000, 115)
            );
            assert_eq!(edit(&edited, TUNED).unwrap(), edited);
        }
    }
}
