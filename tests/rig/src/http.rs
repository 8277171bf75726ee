//! A small generated web site, and a client that checks its pages.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::tcp::{self, ANY_PORT, Server};

/// A page whose body is generated from its path and size.
#[derive(Clone, Copy)]
pub struct Page {
    /// The path of its URL.
    pub path: &'static str,
    /// The length of its body, in bytes.
    pub size: usize,
    /// How long the server works on it before it answers.
    pub work: Duration,
}

impl Page {
    /// A page that takes the server `work_ms` milliseconds.
    pub const fn new(path: &'static str, size: usize, work_ms: u64) -> Self {
        Self { path, size, work: Duration::from_millis(work_ms) }
    }

    /// Text that follows from the path and does not repeat, so that a misplaced cell shows.
    pub fn body(&self) -> Vec<u8> {
        let seed = self.path.bytes().fold(0u64, |seed, byte| seed.rotate_left(7) ^ u64::from(byte));
        let mut random = fastrand::Rng::with_seed(seed);
        (0..self.size).map(|_| random.u8(b'a'..=b'z')).collect()
    }

    /// Fails unless `body` is this page, to the byte.
    pub fn check(&self, body: &[u8]) -> Result<()> {
        ensure!(body.len() == self.size, "{} has {} bytes, not {}", self.path, body.len(), self.size);
        ensure!(body == self.body(), "{} arrived with the wrong bytes", self.path);
        Ok(())
    }

    /// Requests the page over `stream` and checks the answer.
    pub fn fetch(&self, stream: TcpStream) -> Result<()> {
        self.fetch_at(self.path, stream)
    }

    /// Like [`Self::fetch`], at another path that should lead to the page.
    pub fn fetch_at(&self, path: &str, stream: TcpStream) -> Result<()> {
        let mut stream = tcp::prepare(stream)?;
        stream.write_all(
            format!("GET {path} HTTP/1.1\r\nHost: site\r\nConnection: close\r\n\r\n").as_bytes(),
        )?;
        let mut reader = BufReader::new(stream);
        let mut body = Vec::new();
        let status = read_head(&mut reader)
            .and_then(|status| reader.read_to_end(&mut body).and(Ok(status)))
            .with_context(|| format!("cannot fetch {}", self.path))?;
        ensure!(status.starts_with("HTTP/1.1 200 "), "{} drew the answer {status:?}", self.path);
        self.check(&body)
    }
}

/// Serves `pages`, one request a connection.
pub fn serve(listener: TcpListener, pages: &[Page]) -> Result<Server> {
    let pages: Vec<_> = pages.iter().map(|page| (*page, page.body())).collect();
    Server::start(listener, move |mut stream| {
        let request = read_head(&mut BufReader::new(&stream))?;
        let Some((page, body)) = pages.iter().find(|(page, _)| request.split(' ').nth(1) == Some(page.path))
        else {
            return stream.write_all(b"HTTP/1.1 404 Not Found\r\nConnection: close\r\n\r\n");
        };
        thread::sleep(page.work);
        let head = format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\nConnection: close\r\n\r\n", page.size);
        stream.write_all(&[head.as_bytes(), body].concat())
    })
}

/// Like [`serve`], on a free loopback port.
pub fn serve_locally(pages: &[Page]) -> Result<Server> {
    serve(TcpListener::bind(ANY_PORT)?, pages)
}

/// Reads up to the empty line, and returns the first one.
fn read_head(reader: &mut impl BufRead) -> io::Result<String> {
    let mut lines = reader.lines();
    let mut next = || lines.next().unwrap_or_else(|| Err(io::ErrorKind::UnexpectedEof.into()));
    let first = next()?;
    while !next()?.is_empty() {}
    Ok(first)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_right_page_passes() -> Result<()> {
        let page = Page::new("/a", 70_000, 0);
        let site = serve_locally(&[page])?;
        page.fetch(TcpStream::connect(site.address)?)?;
        assert!(Page::new("/b", 0, 0).fetch(TcpStream::connect(site.address)?).is_err());
        assert!(Page::new("/a", 70_001, 0).fetch(TcpStream::connect(site.address)?).is_err());
        assert!(page.check(&Page::new("/b", 70_000, 0).body()).is_err());
        Ok(())
    }
}
