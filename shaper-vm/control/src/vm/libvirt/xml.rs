//! Writing XML in which a value is never markup.

use std::fmt::{self, Display, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};

pub(super) type Attributes<'a> = &'a [(&'static str, &'a dyn Display)];

pub(super) struct Element {
    name: &'static str,
    attributes: Vec<(&'static str, String)>,
    text: String,
    children: Vec<Self>,
}

impl Element {
    pub(super) fn new(name: &'static str, attributes: Attributes<'_>) -> Self {
        let attributes = attributes.iter().map(|&(name, value)| (name, value.to_string())).collect();
        Self { name, attributes, text: String::new(), children: Vec::new() }
    }

    /// Adds a child, and returns it.
    pub(super) fn add(&mut self, name: &'static str, attributes: Attributes<'_>) -> &mut Self {
        self.children.push_mut(Self::new(name, attributes))
    }

    pub(super) fn text(&mut self, text: impl Display) {
        self.text = text.to_string();
    }

    pub(super) fn render(&self) -> Result<String> {
        let mut xml = String::new();
        self.write(&mut xml, 0)?;
        Ok(xml)
    }

    fn write(&self, xml: &mut String, indent: usize) -> Result<()> {
        write!(xml, "{:indent$}<{}", "", self.name)?;
        for (name, value) in &self.attributes {
            write!(xml, " {name}='{}'", Escaped::new(value)?)?;
        }
        match (self.text.as_str(), &self.children[..]) {
            ("", []) => writeln!(xml, "/>")?,
            (text, []) => writeln!(xml, ">{}</{}>", Escaped::new(text)?, self.name)?,
            (_, children) => {
                writeln!(xml, ">")?;
                children.iter().try_for_each(|child| child.write(xml, indent + 2))?;
                writeln!(xml, "{:indent$}</{}>", "", self.name)?;
            }
        }
        Ok(())
    }
}

struct Escaped<'a>(&'a str);

impl<'a> Escaped<'a> {
    /// XML has no way to write most control characters, and libvirt drops or refuses the rest.
    fn new(text: &'a str) -> Result<Self> {
        ensure!(
            !text.contains(|c: char| c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}')),
            "libvirt's XML cannot hold the control character in {text:?}; choose another name"
        );
        Ok(Self(text))
    }
}

impl Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|c| match c {
            '&' => f.write_str("&amp;"),
            '<' => f.write_str("&lt;"),
            '>' => f.write_str("&gt;"),
            '\'' => f.write_str("&apos;"),
            c => f.write_char(c),
        })
    }
}

pub(super) fn utf8(path: &Path) -> Result<&str> {
    path.to_str().with_context(|| format!("libvirt needs paths in UTF-8; rename {}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_text_or_is_refused() {
        let mut top = Element::new("a", &[("b", &"'/><c d='&")]);
        top.add("e", &[]).text("</e>]]>");
        let expected = "<a b='&apos;/&gt;&lt;c d=&apos;&amp;'>\n  <e>&lt;/e&gt;]]&gt;</e>\n</a>\n";
        assert_eq!(top.render().unwrap(), expected);
        for text in ["\n", "\0", "\u{1b}", "\u{ffff}"] {
            assert!(Element::new("a", &[("b", &text)]).render().is_err());
        }
    }
}
