//! Holding today's output to a release's. Today's may have more keys, but never fewer.

use std::mem::discriminant;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use pacer_build::command::CommandExt;
use serde_json::Value;

/// Fails unless `today` has each value of `released`, at the same place.
pub(crate) fn same_values(released: &Value, today: &Value) -> Result<()> {
    walk("", released, today, |released, today| released == today)
}

/// Fails unless `today` has each key of `released`, with a value of the same type where that is not null.
pub(crate) fn same_keys(released: &Value, today: &Value) -> Result<()> {
    walk("", released, today, |released, today| {
        released.is_null() || discriminant(released) == discriminant(today)
    })
}

/// What a command prints with `--json`.
pub(crate) fn json(command: &mut Command) -> Result<Value> {
    let text = command.arg("--json").read()?;
    serde_json::from_str(&text).with_context(|| format!("this is not JSON: {text}"))
}

fn walk(place: &str, released: &Value, today: &Value, agree: fn(&Value, &Value) -> bool) -> Result<()> {
    match (released, today) {
        (Value::Object(released), Value::Object(today)) => released.iter().try_for_each(|(key, released)| {
            let place = format!("{place}/{key}");
            walk(
                &place,
                released,
                today.get(key).with_context(|| format!("the release has {place}, which is gone today"))?,
                agree,
            )
        }),
        (Value::Array(released), Value::Array(today)) if released.len() == today.len() => {
            (released.iter().zip(today).enumerate()).try_for_each(|(index, (released, today))| {
                walk(&format!("{place}/{index}"), released, today, agree)
            })
        }
        _ => {
            ensure!(
                !released.is_array() && agree(released, today),
                "{place} is {released} in the release, and {today} today"
            );
            Ok(())
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_additions_pass() {
        let released = json!({ "list": [{ "count": 1 }], "unset": null });
        let verdicts = |today| [same_keys, same_values].map(|compare| compare(&released, &today).is_ok());
        assert_eq!(verdicts(json!({ "list": [{ "count": 1, "new": 2 }], "unset": null })), [true, true]);
        assert_eq!(verdicts(json!({ "list": [{ "count": 2 }], "unset": null })), [true, false]);
        assert_eq!(verdicts(json!({ "list": [{ "count": 1 }], "unset": 3 })), [true, false]);
        assert_eq!(verdicts(json!({ "list": [{ "count": "1" }], "unset": null })), [false, false]);
        assert_eq!(verdicts(json!({ "list": [], "unset": null })), [false, false]);
        assert_eq!(verdicts(json!({ "list": [{ "count": 1 }] })), [false, false]);
    }
}
