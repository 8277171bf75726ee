//! What must hold of rewritten requests, whatever the client sent. The property tests and the fuzz target share this.

use super::parser::Parser;

pub(super) const IDENTITY: &str = "Pacer-Client: alice\r\n";

/// What a back end gets of `input`, which arrives in pieces of `step` bytes, and whether all of it was accepted. The back
/// end declines any upgrade.
pub(super) fn rewrite(input: &[u8], step: usize) -> (Vec<u8>, bool) {
    let mut parser = Parser::new(Some(IDENTITY.into()));
    let mut result = input.chunks(step).try_for_each(|piece| parser.handle_request(piece, &mut |_| {}));
    while result.is_ok() && parser.poll_request_end().is_pending() {
        result = parser.handle_response(b"HTTP/1.1 204 No\r\n\r\n", &mut Vec::new(), &mut |_| {});
    }
    (parser.rewritten().unwrap().drain(..).collect(), result.is_ok())
}

/// Returns how many requests the back end found.
pub(super) fn check(input: &[u8], step: usize) -> usize {
    let (output, is_accepted) = rewrite(input, step);
    assert_eq!(rewrite(input, usize::MAX), (output.clone(), is_accepted), "the split matters");
    let mut backend = StrictBackend(&output);
    std::iter::from_fn(|| backend.request()).count()
}

/// Shares no code with the parser, and panics at anything that two parsers could read differently. Each method returns
/// `None` at the end of the stream.
struct StrictBackend<'a>(&'a [u8]);

impl StrictBackend<'_> {
    fn request(&mut self) -> Option<()> {
        let start = self.line()?;
        assert!(
            matches!(start.split(' ').collect::<Vec<_>>()[..], [_, _, "HTTP/1.0" | "HTTP/1.1"]),
            "{start}"
        );
        assert_eq!(self.line().unwrap(), IDENTITY.trim_end());
        let (mut length, mut is_chunked) = (0, false);
        let mut line = self.line().unwrap();
        if let Some(digits) = line.strip_prefix("Content-Length: ") {
            length = digits.parse().unwrap();
            line = self.line().unwrap();
        } else if line == "Transfer-Encoding: chunked" {
            is_chunked = true;
            line = self.line().unwrap();
        }
        self.fields(line);
        self.0.split_off(..length)?;
        while is_chunked {
            let size = usize::from_str_radix(&self.line()?, 16).unwrap();
            self.0.split_off(..size)?;
            let line = self.line()?;
            assert!(size == 0 || line.is_empty());
            self.fields(line);
            is_chunked = size > 0;
        }
        Some(())
    }

    /// Reads from `line` on to the empty one.
    fn fields(&mut self, mut line: String) {
        while !line.is_empty() {
            let lower = line.to_ascii_lowercase().replace(['_', '.'], "-");
            let (name, value) = lower.split_once(": ").unwrap();
            assert!(name.bytes().all(|byte| byte.is_ascii_graphic() && byte != b':'), "{line}");
            let names = if name == "connection" { value } else { name };
            for name in names.split(", ") {
                let reserved =
                    ["pacer-client", "x-forwarded-for", "forwarded", "content-length", "transfer-encoding"];
                assert!(!reserved.contains(&name), "{line}");
            }
            assert!(name != "upgrade" || value == "websocket", "{line}");
            line = self.line().unwrap();
        }
    }

    fn line(&mut self) -> Option<String> {
        let end = self.0.iter().position(|&byte| byte == b'\n')?;
        let line = self.0.split_off(..=end)?.strip_suffix(b"\r\n").unwrap();
        assert!(line.iter().all(|&byte| byte == b'\t' || !byte.is_ascii_control()));
        Some(String::from_utf8_lossy(line).into())
    }
}
