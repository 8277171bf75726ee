//! The map from paths to classes.

use anyhow::Result;
use pacer_abi::Name;
use pacer_config::Map;

fn load(text: impl AsRef<[u8]>) -> Result<Map> {
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(file.path(), text)?;
    Map::load(file.path())
}

#[test]
fn targets_find_their_files() {
    let [a, b] = ["a", "b"].map(|name| Name::new(name).unwrap());
    let mut map = Map::default();
    map.insert("/caf\u{e9} 100%\n.html", a);
    map.insert("/docs/index.html", a);
    map.insert("/docs/index.html?page=2", b);
    assert_eq!(load(format!("\u{feff}{}", map.text().replace('\n', "\r\n"))).unwrap(), map);
    assert_eq!(map.get(b"/caf%C3%A9%20100%25%0a.html?x=1"), Some(a));
    assert_eq!(
        [&b"/docs/"[..], b"/docs/index.html?page=2", b"/docs"].map(|t| map.get(t)),
        [Some(a), Some(b), None]
    );
}

#[test]
fn only_a_map_with_a_fallback_needs_version_2() {
    let [small, large] = ["small", "large"].map(|name| Name::new(name).unwrap());
    let mut map = Map::default();
    map.insert("/*", small);
    assert_eq!(map.text(), "# pacer-map 1\n/*\tsmall\n");
    map.set_fallback(large);
    assert_eq!(map.text(), "# pacer-map 2\n*\tlarge\n/*\tsmall\n");
    assert_eq!(load("/* small\r\n *   large \r\n").unwrap(), map);
    assert_eq!((map.get(b"/other"), map.classes()), (None, [small, large].into()));
}

#[test]
fn a_bad_line_is_named() {
    for (text, complaint) in [
        ("/a x\n/a y", "line 2"),
        ("* x\n* y", "line 2"),
        ("a x", "a path and a class"),
        ("*.css x", "a path and a class"),
        ("# pacer-map 3", "version 3"),
    ] {
        assert!(format!("{:#}", load(text).unwrap_err()).contains(complaint), "{text}");
    }
}

#[test]
fn a_path_that_cannot_be_decoded_is_refused_with_its_line() {
    let utf16 = |units: &[u16]| {
        let text =
            "\u{feff}/a x\r/caf".encode_utf16().chain(units.iter().copied()).chain(" x".encode_utf16());
        text.flat_map(u16::to_le_bytes).collect::<Vec<_>>()
    };
    assert_eq!(load(utf16(&[0xe9])).unwrap().get(b"/caf%C3%A9"), Name::new("x"));
    for (bytes, place) in [(b"/a x\r/caf\xe9 x".to_vec(), ":2: "), (utf16(&[0xd800]), "line 2: ")] {
        let error = format!("{:#}", load(bytes).unwrap_err());
        assert!(error.contains(place) && error.contains("as UTF-8"), "{error}");
    }
}
