//! Where a server's flows go: a TCP address, or a Unix socket.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;
use std::{fmt, io};

use itertools::Itertools;

use crate::address::Address;
use crate::connection::Connection;
use crate::resolved::Resolved;
use crate::scope::OwnAddresses;
use crate::unix::UnixConnection;

/// A back end as people type it: `HOST:PORT`, or `unix:PATH`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Backend {
    /// A TCP server.
    Tcp(Address),
    /// A Unix socket of the stream type.
    Unix(PathBuf),
}

impl FromStr for Backend {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        // `unix:80` is a port of the host called `unix`.
        match (text.parse(), text.strip_prefix("unix:")) {
            (Err(_), Some("")) => Err("expected a path after `unix:`, as in unix:/run/app.sock"),
            (Err(_), Some(path)) => match std::os::unix::net::SocketAddr::from_pathname(path) {
                Ok(_) => Ok(Self::Unix(path.into())),
                Err(_) => {
                    Err("the path of a Unix socket has at most 107 bytes; move the socket, or link to it")
                }
            },
            (Err(_), None) if text.starts_with(['/', '.']) => Err("write a Unix socket as unix:PATH"),
            (address, _) => address.map(Self::Tcp),
        }
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => address.fmt(f),
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
        }
    }
}

/// A [`Backend`] that can be connected to without a lookup.
#[derive(Clone, Debug)]
pub(crate) enum Upstream {
    Tcp(Arc<Resolved>),
    Unix(PathBuf),
}

impl Upstream {
    /// A name has no address until its [`name`](Self::name) is refreshed.
    pub(crate) fn new(backend: Backend) -> Self {
        match backend {
            Backend::Tcp(address) => Self::Tcp(Arc::new(Resolved::new(address))),
            Backend::Unix(path) => Self::Unix(path),
        }
    }

    pub(crate) fn name(&self) -> Option<&Arc<Resolved>> {
        if let Self::Tcp(name) = self { Some(name) } else { None }
    }

    pub(crate) async fn connect(&self) -> io::Result<Connection> {
        match self {
            Self::Tcp(name) => name.connect().await.map(Connection::Tcp),
            Self::Unix(path) => UnixConnection::connect(path).await.map(Connection::Unix),
        }
    }

    /// Whether one listener could be behind both. It may listen on all of this host's addresses.
    pub(crate) fn may_share_listener(&self, other: &Self) -> io::Result<bool> {
        match (self, other) {
            (Self::Tcp(one), Self::Tcp(other)) => {
                let (one, other) = (one.addresses(), other.addresses());
                for (a, b) in one.iter().cartesian_product(&*other).filter(|(a, b)| a.port() == b.port()) {
                    let (a, b, own) = (a.ip().to_canonical(), b.ip().to_canonical(), OwnAddresses::list()?);
                    if a == b || own.contains(a) && own.contains(b) {
                        return Ok(true);
                    }
                }
                Ok(false)
            }
            (Self::Unix(one), Self::Unix(other)) => {
                let file = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
                Ok(one == other || file(one).is_some_and(|one| Some(one) == file(other)))
            }
            _ => Ok(false),
        }
    }
}

impl fmt::Display for Upstream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(name) => name.fmt(f),
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unix_is_a_prefix_only_before_a_path() {
        assert_eq!("unix:/run/a:80".parse(), Ok(Backend::Unix("/run/a:80".into())));
        assert_eq!("unix:a.sock".parse(), Ok(Backend::Unix("a.sock".into())));
        assert_eq!("unix:80".parse(), Ok(Backend::Tcp("unix:80".parse().unwrap())));
        for (text, complaint) in
            [("unix:", "a path"), ("/run/a.sock", "unix:PATH"), (&format!("unix:{}", "a".repeat(108)), "107")]
        {
            assert!(text.parse::<Backend>().unwrap_err().contains(complaint), "{text}");
        }
    }

    #[tokio::test]
    async fn a_listener_is_recognised_under_its_other_addresses() {
        let dir = tempfile::tempdir().unwrap();
        let [socket, link, other] = ["socket", "link", "other"].map(|name| dir.path().join(name));
        let _listener = std::os::unix::net::UnixListener::bind(&socket).unwrap();
        std::os::unix::fs::symlink(&socket, &link).unwrap();
        let [socket, link, other] = [socket, link, other].map(|path| Backend::Unix(path).to_string());
        for (one, other, is_shared) in [
            ("127.0.0.1:80", "127.0.0.2:80", true),
            ("localhost:80", "[::ffff:0.0.0.0]:80", true),
            ("198.51.100.1:80", "[::ffff:198.51.100.1]:80", true),
            ("127.0.0.1:80", "127.0.0.1:81", false),
            ("127.0.0.1:80", "198.51.100.1:80", false),
            (&socket, &link, true),
            (&socket, &other, false),
            (&socket, "127.0.0.1:80", false),
        ] {
            let pair = [one, other].map(|text| Upstream::new(text.parse().unwrap()));
            for name in pair.iter().filter_map(Upstream::name) {
                name.refresh().await;
            }
            assert_eq!(pair[0].may_share_listener(&pair[1]).unwrap(), is_shared, "{one} and {other}");
        }
    }
}
