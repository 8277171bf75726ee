//! The commands of the provider's guide, taken from its text so that the two cannot drift apart.

use anyhow::{Context, Result};

const GUIDE: &str = include_str!("../../../../docs/operate/provider.md");

/// The first code block that has `text`, as one line of shell. Each line that has the first text of a change gets the
/// second in its place, and an empty one leaves the line out.
pub(super) fn block(text: &str, changes: &[(&str, &str)]) -> Result<String> {
    let block = GUIDE.split("```").skip(1).step_by(2).find(|block| block.contains(text));
    let block = block.with_context(|| format!("the guide has no code with {text:?}"))?;
    let mut lines: Vec<_> =
        block.lines().skip(1).filter_map(|line| Some(line.split(" #").next()?.trim().to_owned())).collect();
    for (old, new) in changes {
        let line = lines.iter_mut().find(|line| line.contains(old));
        let line = line.with_context(|| format!("the guide's code with {text:?} has no {old:?}"))?;
        *line = if new.is_empty() { String::new() } else { line.replace(old, new) };
    }
    lines.retain(|line| !line.is_empty());
    Ok(lines.join(" && "))
}
