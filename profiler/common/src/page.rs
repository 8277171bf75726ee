//! A report: one HTML page that needs no other file, and runs no script.

use std::fmt::Write;

use crate::Plot;

const STYLE: &str = "body{font:16px/1.5 system-ui,sans-serif;color:#1c2330;max-width:48rem;margin:2rem auto;padding:0 1rem}\
h1{font-size:1.6rem}h2{font-size:1.2rem;margin-top:2rem}svg{max-width:100%;height:auto}div{overflow-x:auto;margin:1rem 0}\
table{border-collapse:collapse;font-variant-numeric:tabular-nums}caption{text-align:left;white-space:nowrap}\
th,td{padding:.25rem .7rem;text-align:right;border-bottom:1px solid #dde1e8}th:first-child,td:first-child{text-align:left}\
.matrix{font-size:.85rem}.matrix td{text-align:center}";

/// Text that stays text in HTML and SVG.
pub(crate) fn escape(text: &str) -> String {
    let text = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;");
    text.replace(|c: char| c.is_control() && !c.is_whitespace(), "\u{fffd}")
}

/// A page under construction. All text given to it is escaped.
#[derive(Clone, Debug)]
#[must_use]
pub struct Page {
    title: String,
    body: String,
}

impl Page {
    /// An empty page.
    pub fn new(title: impl AsRef<str>) -> Self {
        Self { title: escape(title.as_ref()), body: String::new() }
    }

    /// Adds a heading.
    pub fn heading(self, text: impl AsRef<str>) -> Self {
        self.add(&element("h2", text.as_ref()))
    }

    /// Adds a paragraph.
    pub fn paragraph(self, text: impl AsRef<str>) -> Self {
        self.add(&element("p", text.as_ref()))
    }

    /// Adds a table.
    pub fn table(self, head: &[impl AsRef<str>], rows: Vec<Vec<String>>) -> Self {
        let head: String = head.iter().map(|cell| element("th", cell.as_ref())).collect();
        let row = |row: Vec<String>| {
            format!("<tr>{}</tr>\n", row.iter().map(|cell| element("td", cell)).collect::<String>())
        };
        let rows: String = rows.into_iter().map(row).collect();
        self.add(&format!("<div><table><tr>{head}</tr>\n{rows}</table></div>"))
    }

    /// Adds a plot.
    pub fn plot(self, plot: &Plot) -> Self {
        self.add(&plot.svg())
    }

    /// Adds a square table of counts, each shaded by its share of its row. Columns go by their rows' numbers.
    pub fn matrix(self, caption: impl AsRef<str>, labels: &[impl AsRef<str>], counts: &[Vec<u64>]) -> Self {
        let head: String = (1..=labels.len()).map(|number| element("th", &number.to_string())).collect();
        let mut table = format!("{}<tr><th></th>{head}</tr>\n", element("caption", caption.as_ref()));
        for ((label, row), number) in labels.iter().zip(counts).zip(1..) {
            let total = row.iter().sum::<u64>().max(1) as f64;
            table += &format!("<tr>{}", element("th", &format!("{number}. {}", label.as_ref())));
            for &count in row {
                let share = count as f64 / total;
                let ink = if share > 0.55 { "#fff" } else { "inherit" };
                let _ = write!(
                    table,
                    "<td style=\"background:rgba(0,90,160,{share:.2});color:{ink}\">{count}</td>"
                );
            }
            table += "</tr>\n";
        }
        self.add(&format!("<div><table class=\"matrix\">{table}</table></div>"))
    }

    /// The whole document.
    pub fn html(&self) -> String {
        let Self { title, body } = self;
        format!(
            "<!doctype html>\n<html lang=\"en\"><meta charset=\"utf-8\">\n\
             <meta name=\"viewport\" content=\"width=device-width,initial-scale=1\">\n\
             <title>{title}</title>\n<style>{STYLE}</style>\n<h1>{title}</h1>\n{body}</html>\n"
        )
    }

    fn add(mut self, html: &str) -> Self {
        self.body.extend([html, "\n"]);
        self
    }
}

fn element(tag: &str, text: &str) -> String {
    format!("<{tag}>{}</{tag}>", escape(text))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_stays_text_everywhere() {
        let evil = "<script>\"&";
        let plot = Plot::new(evil, evil, evil).dots(evil, vec![(1.0, 2.0)]);
        let page = Page::new(evil).heading(evil).paragraph(evil).table(&[evil], vec![vec![evil.into()]]);
        let html = page.plot(&plot).matrix(evil, &[evil], &[vec![1]]).html();
        assert!(!html.contains("<script"));
        assert_eq!(html.matches("&lt;script&gt;&quot;&amp;").count(), 13);
    }
}
