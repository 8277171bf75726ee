//! The objects that a browser fetches for a page or a style sheet.

use cssparser::{ParseError, Parser, ParserInput, Token as Css};
use html5gum::{DefaultEmitter, StartTag, Token, Tokenizer};
use url::Url;

use crate::http::normalise;

/// A browser asks for what these first bytes of a page name while the rest is still coming.
pub(crate) const HEAD_BYTES: usize = 16 << 10;
/// Blocks of CSS that are nested deeper are skipped.
const MAX_DEPTH: u32 = 32;
/// The kinds of `link` that a browser fetches with the page, beside its icon.
const FETCHED_LINKS: [&str; 5] = ["stylesheet", "preload", "modulepreload", "prefetch", "manifest"];

/// An object that a response names.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Reference {
    pub(crate) url: Url,
    pub(crate) role: Role,
}

/// What decides when a browser asks for an object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// It is where a redirect leads.
    Location,
    /// It is named in the first [`HEAD_BYTES`] of a page.
    Head,
    /// It is named later in a page.
    Body,
    /// A style sheet imports it.
    Import,
    /// Only the page's layout shows the need for it: a font, a background or a lazy image.
    Layout,
    /// It is the page's icon, which comes last.
    Icon,
}

struct Found {
    base: Url,
    references: Vec<Reference>,
    /// Whether the last `video` or `audio` element is fetched before it is played.
    preloads_media: bool,
}

impl Found {
    fn new(base: &Url) -> Self {
        Self { base: base.clone(), references: Vec::new(), preloads_media: false }
    }

    fn add(&mut self, reference: &str, role: Role) {
        let reference = Some(reference.trim()).filter(|text| !text.is_empty() && !text.starts_with('#'));
        let url = reference.and_then(|text| normalise(&self.base.join(text).ok()?));
        self.references.extend(url.map(|url| Reference { url, role }));
    }

    fn add_css(&mut self, text: &str) {
        self.add_block(&mut Parser::new(&mut ParserInput::new(text)), 0);
    }

    fn add_block(&mut self, parser: &mut Parser<'_, '_>, depth: u32) {
        let mut role = Role::Layout;
        // Where the references of a font's `src` begin, while one is being read.
        let mut font = None;
        while let Ok(token) = parser.next().cloned() {
            match token {
                Css::AtKeyword(rule) if rule.eq_ignore_ascii_case("import") => role = Role::Import,
                Css::Ident(property) if property.eq_ignore_ascii_case("src") => {
                    font = Some(self.references.len())
                }
                Css::Semicolon => {
                    role = Role::Layout;
                    self.keep_one_format(font.take());
                }
                Css::UnquotedUrl(url) => self.add(&url, role),
                Css::QuotedString(url) if role == Role::Import => self.add(&url, role),
                Css::Function(name) if name.eq_ignore_ascii_case("url") => {
                    let url = parser.parse_nested_block(|inner| {
                        Ok::<_, ParseError<'_, ()>>(inner.expect_string_cloned()?)
                    });
                    self.add(url.as_deref().unwrap_or_default(), role);
                }
                Css::CurlyBracketBlock | Css::Function(_) if depth < MAX_DEPTH => {
                    // It fails only if the block is not read to its end.
                    let _ = parser.parse_nested_block(|inner| {
                        self.add_block(inner, depth + 1);
                        Ok::<_, ParseError<'_, ()>>(())
                    });
                }
                _ => {}
            }
        }
        self.keep_one_format(font);
    }

    /// Of a font's formats, a browser takes the first that it knows.
    fn keep_one_format(&mut self, first: Option<usize>) {
        let formats = first.map(|first| self.references.split_off(first)).unwrap_or_default();
        self.references.extend(formats.into_iter().find(|format| !format.url.path().ends_with(".eot")));
    }

    /// Returns whether the tag names an icon.
    fn add_tag(&mut self, tag: &StartTag<usize>) -> bool {
        let has = |name: &str| tag.attributes.contains_key(name.as_bytes());
        let get = |name: &str| {
            tag.attributes
                .get(name.as_bytes())
                .map(|value| String::from_utf8_lossy(value))
                .unwrap_or_default()
        };
        let is = |name, word| get(name).split_ascii_whitespace().any(|it| it.eq_ignore_ascii_case(word));
        let role = match tag.span.start {
            _ if is("loading", "lazy") => Role::Layout,
            ..HEAD_BYTES => Role::Head,
            _ => Role::Body,
        };
        self.add_css(&get("style"));
        match tag.name.as_slice() {
            b"base" => self.base = self.base.join(&get("href")).unwrap_or_else(|_| self.base.clone()),
            b"link" if is("rel", "icon") => {
                self.add(&get("href"), Role::Icon);
                return true;
            }
            b"link" if FETCHED_LINKS.into_iter().any(|word| is("rel", word)) => {
                self.add(last_candidate(&get("imagesrcset")).unwrap_or(&get("href")), role);
            }
            b"img" => self.add(last_candidate(&get("srcset")).unwrap_or(&get("src")), role),
            // A browser takes one source of several. Which one depends on its screen, so all count.
            b"source" if has("srcset") => self.add(last_candidate(&get("srcset")).unwrap_or_default(), role),
            b"source" | b"track" if self.preloads_media => self.add(&get("src"), Role::Layout),
            b"image" | b"use" => self.add(&get(if has("href") { "href" } else { "xlink:href" }), role),
            b"body" | b"table" | b"td" | b"th" => self.add(&get("background"), Role::Layout),
            b"script" if !has("nomodule") => self.add(&get("src"), role),
            b"iframe" | b"frame" | b"embed" | b"input" => self.add(&get("src"), role),
            b"object" => self.add(&get("data"), role),
            b"video" | b"audio" => {
                self.add(&get("poster"), role);
                self.preloads_media = has("autoplay") || !is("preload", "none");
                if self.preloads_media {
                    self.add(&get("src"), Role::Layout);
                }
            }
            _ => {}
        }
        false
    }
}

/// The last URL of a `srcset`, which by custom is the largest. A URL may have commas in it, but not at its end.
fn last_candidate(mut srcset: &str) -> Option<&str> {
    let mut last = None;
    loop {
        srcset = srcset.trim_start_matches(|c: char| c == ',' || c.is_ascii_whitespace());
        let Some(url) = srcset.split_ascii_whitespace().next() else { return last };
        (last, srcset) = (Some(url.trim_end_matches(',')), &srcset[url.len()..]);
        if !url.ends_with(',') {
            srcset = srcset.split_once(',').map_or("", |(_descriptors, rest)| rest);
        }
    }
}

/// What the page at `url` names, in order. One that names no icon gets `/favicon.ico`.
pub(crate) fn in_html(url: &Url, html: &[u8]) -> Vec<Reference> {
    let mut found = Found::new(url);
    let mut emitter = DefaultEmitter::new_with_span();
    emitter.naively_switch_states(true);
    let (mut in_style, mut has_icon) = (false, false);
    for Ok(token) in Tokenizer::new_with_emitter(html, emitter) {
        match token {
            Token::StartTag(tag) => {
                in_style = tag.name.as_slice() == b"style";
                has_icon |= found.add_tag(&tag);
            }
            Token::String(css) if in_style => found.add_css(&String::from_utf8_lossy(&css)),
            Token::EndTag(_) => in_style = false,
            _ => {}
        }
    }
    if !has_icon {
        found.base = url.clone();
        found.add("/favicon.ico", Role::Icon);
    }
    found.references
}

/// What the style sheet at `url` names, whether or not a page uses the rule.
pub(crate) fn in_css(url: &Url, css: &[u8]) -> Vec<Reference> {
    let mut found = Found::new(url);
    found.add_css(String::from_utf8_lossy(css).trim_start_matches('\u{feff}'));
    found.references
}

/// Where a redirect from `url` leads.
pub(crate) fn in_location(url: &Url, location: &str) -> Vec<Reference> {
    let mut found = Found::new(url);
    found.add(location, Role::Location);
    found.references
}

#[cfg(test)]
mod tests {
    use super::Role::*;
    use super::*;

    fn assert_finds(read: fn(&Url, &[u8]) -> Vec<Reference>, text: &str, expected: &[(&str, Role)]) {
        let found = read(&Url::parse("http://site/docs/page").unwrap(), text.as_bytes());
        let found: Vec<_> =
            found.iter().map(|it| (it.url.as_str().trim_start_matches("http://site"), it.role)).collect();
        assert_eq!(found, expected);
    }

    #[test]
    fn a_page_names_what_a_browser_would_fetch() {
        let html = format!(
            "<LINK REL='Alternate Stylesheet' HREF=a.css?v=1&amp;x#top><link rel=next href=no><!-- <img src=no> -->\
             <script>document.write('<img src=no>')</script><script nomodule src=no></script><a href=no></a>\
             <style>@import 'b.css';</style><base href=/other/><img src=no srcset='no 1x, c.png 2x'>\
             <img src='data:,'><img src=''><p style='background: url(d.png)'>{}\
             <script src=https://cdn/e.js></script><img loading=lazy src='../f g.png'>",
            "x".repeat(HEAD_BYTES)
        );
        let expected = [
            ("/docs/a.css?v=1&x", Head),
            ("/docs/b.css", Import),
            ("/other/c.png", Head),
            ("/other/d.png", Layout),
            ("http://cdn/e.js", Body),
            ("/f%20g.png", Layout),
            ("/favicon.ico", Icon),
        ];
        assert_finds(in_html, &html, &expected);
        assert_finds(in_html, "<link rel='shortcut icon' href=data:,>", &[]);
    }

    #[test]
    fn pictures_and_media_count_in_every_form() {
        let html = "<link rel=icon href=data:,><picture><source srcset='no 1x,/a,b.webp 2x'><img src=/c.png></picture>\
                    <video preload=none src=no poster=/d.png><source src=no></video><audio><source src=/e.ogg></audio>\
                    <svg><use xlink:href='/f.svg#logo'/><use href=#no /></svg><link rel=prefetch href=/g.js>";
        let expected = [
            ("/a,b.webp", Head),
            ("/c.png", Head),
            ("/d.png", Head),
            ("/e.ogg", Layout),
            ("/f.svg", Head),
            ("/g.js", Head),
        ];
        assert_finds(in_html, html, &expected);
    }

    #[test]
    fn a_style_sheet_names_imports_images_and_one_format_of_each_font() {
        let css = "\u{feff}@import url(\"/a.css\") print; /* url(no) */ p::after { content: 'no'; mask: url(#no) }\
                   @media screen { p { background: image-set(URL( /b.png ) 1x) } }\
                   @font-face { src: url(no.eot); src: url(no.eot?#iefix), url('/c.woff2') format('woff2'), url(no.ttf) }";
        assert_finds(in_css, css, &[("/a.css", Import), ("/b.png", Layout), ("/c.woff2", Layout)]);
        assert_finds(in_css, &"{".repeat(100_000), &[]);
    }
}
