//! A host and a port, in canonical form, and the preamble that carries them.

use std::net::{IpAddr, SocketAddr};
use std::{fmt, io};

use tokio::io::{AsyncRead, AsyncReadExt};

use super::status::Refusal;
use crate::address::Address;

const VERSION: u8 = 1;
const MAX_NAME_LEN: usize = 253;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Host {
    Ip(IpAddr),
    /// In lower case, with no final dot.
    Name(String),
}

impl Host {
    /// Accepts only what is safe to compare, to log and to give to the resolver.
    pub(super) fn parse(bytes: &[u8]) -> Option<Self> {
        let text = str::from_utf8(bytes).ok()?;
        let bare = text.strip_prefix('[').and_then(|text| text.strip_suffix(']')).unwrap_or(text);
        if let Ok(ip) = bare.parse::<IpAddr>() {
            return Some(ip.into());
        }
        let name = text.strip_suffix('.').unwrap_or(text);
        let is_label = |label: &str| {
            !label.is_empty()
                && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        (name.len() <= MAX_NAME_LEN && name.split('.').all(is_label)).then(|| Self::Name(name.to_lowercase()))
    }
}

impl From<IpAddr> for Host {
    fn from(ip: IpAddr) -> Self {
        Self::Ip(ip.to_canonical())
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Destination {
    pub(super) host: Host,
    pub(super) port: u16,
}

impl Destination {
    /// Reads `HOST:PORT`, with an IPv6 address in brackets.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let (host, port) =
            text.rsplit_once(':').filter(|(host, _)| !host.contains(':') || host.starts_with('['))?;
        Some(Self { host: Host::parse(host.as_bytes())?, port: port.parse().ok().filter(|&port| port != 0)? })
    }

    pub(super) fn address(&self) -> Address {
        let host = match &self.host {
            Host::Ip(ip) => ip.to_string(),
            Host::Name(name) => name.clone(),
        };
        Address { host, port: self.port }
    }

    pub(super) fn preamble(&self) -> Vec<u8> {
        let host = self.address().host;
        let length = u8::try_from(host.len()).expect("no host is longer than MAX_NAME_LEN");
        [&[VERSION][..], &self.port.to_be_bytes(), &[length], host.as_bytes()].concat()
    }

    /// Reads a preamble, and not a byte more.
    pub(super) async fn read(mut flow: impl AsyncRead + Unpin) -> io::Result<Result<Self, Refusal>> {
        if flow.read_u8().await? != VERSION {
            return Ok(Err(Refusal::VERSION));
        }
        let port = flow.read_u16().await?;
        let host = Host::parse(&read_length_prefixed(flow).await?);
        Ok(host.map(|host| Self { host, port }).ok_or(Refusal::MALFORMED))
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.host {
            Host::Ip(ip) => SocketAddr::new(*ip, self.port).fmt(f),
            Host::Name(name) => write!(f, "{name}:{}", self.port),
        }
    }
}

/// Reads a length of one byte, and then that many bytes.
pub(super) async fn read_length_prefixed(mut source: impl AsyncRead + Unpin) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; source.read_u8().await?.into()];
    source.read_exact(&mut bytes).await?;
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_preamble_is_read_exactly_or_refused() {
        for host in ["example.com", "192.0.2.1", "2001:db8::1", &"a".repeat(MAX_NAME_LEN)] {
            let destination = Destination { host: Host::parse(host.as_bytes()).unwrap(), port: 443 };
            let preamble = destination.preamble();
            let mut flow = &[&preamble, &b"rest"[..]].concat()[..];
            assert_eq!(Destination::read(&mut flow).await.unwrap(), Ok(destination));
            assert_eq!(flow, b"rest");
            for cut in 0..preamble.len() {
                assert!(Destination::read(&preamble[..cut]).await.is_err());
            }
        }
        for (bytes, refusal) in [
            (&b"\x02\0\x50\x01a"[..], Refusal::VERSION),
            (b"\x01\0\x50\0", Refusal::MALFORMED),
            (b"\x01\0\x50\x03a\0b", Refusal::MALFORMED),
            (b"\x01\0\x50\x03a\nb", Refusal::MALFORMED),
            (b"\x01\0\x50\x04a..b", Refusal::MALFORMED),
            (b"\x01\0\x50\x02\xc3\xa9", Refusal::MALFORMED),
        ] {
            assert_eq!(Destination::read(bytes).await.unwrap(), Err(refusal));
        }
    }
}
