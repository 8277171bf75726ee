//! Prometheus's text format.

use std::fmt::Display;

/// A page that is being written. A metric is a counter if its name ends in `_total`, and otherwise a gauge.
#[derive(Default)]
pub struct Page(String);

impl Page {
    fn head(&mut self, name: &str, help: &str) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        self.0 += &format!("# HELP {name} {help}\n# TYPE {name} {kind}\n");
    }

    /// Adds a metric with one sample.
    pub fn single(&mut self, name: &str, help: &str, value: impl Display) {
        self.head(name, help);
        self.0 += &format!("{name} {value}\n");
    }

    /// Adds a metric with a sample for each value of a label.
    pub fn labelled(
        &mut self,
        name: &str,
        help: &str,
        label: &str,
        samples: impl Iterator<Item = (impl AsRef<str>, impl Display)>,
    ) {
        self.head(name, help);
        for (text, value) in samples {
            let text = text.as_ref().replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n");
            self.0 += &format!("{name}{{{label}=\"{text}\"}} {value}\n");
        }
    }
}

impl From<Page> for String {
    fn from(page: Page) -> Self {
        page.0
    }
}
