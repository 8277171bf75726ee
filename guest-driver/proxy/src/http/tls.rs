//! Terminates TLS in the guest, so that an HTTPS site's paths and headers can be read.

use std::io;
use std::path::Path;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll, ready};

use anyhow::{Context, Result, ensure};
use pacer_config::text::read_text;
use pacer_user::Stream;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};

/// Bounds all of a server's flight but its certificates, with a signature by an RSA key of 4,096 bits.
const HANDSHAKE_OVERHEAD: u64 = 1024;
/// What a record adds to its plaintext, in TLS 1.2 with AES-GCM. TLS 1.3 adds less.
const RECORD_OVERHEAD: u64 = 29;

/// The bytes that a response of `length` bytes takes in TLS. Each piece that the back end writes starts a record, so this
/// allows for one in every 4 KiB, a few short ones, and the closing alert.
pub(super) fn in_records(length: u64) -> u64 {
    length + RECORD_OVERHEAD * (length / 4096 + 8)
}

#[derive(Clone)]
pub(super) struct Tls {
    acceptor: TlsAcceptor,
    /// The most bytes that the server sends in one exchange of a handshake.
    pub(super) handshake_length: u64,
}

impl Tls {
    pub(super) fn load(certificate: &Path, key: &Path) -> Result<Self> {
        let (config, chain_length) = server_config(certificate, key)?;
        Ok(Self { acceptor: Arc::new(config).into(), handshake_length: chain_length + HANDSHAKE_OVERHEAD })
    }

    /// Runs the handshake, which takes one exchange or several. Whenever a part of it arrives, this calls
    /// `before_reply`.
    pub(super) async fn accept(
        &self,
        flow: &Stream,
        before_reply: impl Fn() + Unpin,
    ) -> io::Result<impl AsyncRead + AsyncWrite> {
        let reader = Watched { flow, on_input: Some(before_reply) };
        let mut stream = self.acceptor.accept(tokio::io::join(reader, flow)).await?;
        stream.get_mut().0.reader_mut().on_input = None;
        Ok(stream)
    }
}

/// Reads a flow, and says when it has got bytes.
struct Watched<'a, F> {
    flow: &'a Stream,
    on_input: Option<F>,
}

impl<F: Fn() + Unpin> AsyncRead for Watched<'_, F> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut task::Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let start = buffer.filled().len();
        ready!(Pin::new(&mut self.flow).poll_read(cx, buffer))?;
        if let Some(on_input) = self.on_input.as_ref().filter(|_| buffer.filled().len() > start) {
            on_input();
        }
        Poll::Ready(Ok(()))
    }
}

/// With it, the length of the certificate chain.
fn server_config(certificate: &Path, key: &Path) -> Result<(ServerConfig, u64)> {
    let chain = CertificateDer::pem_slice_iter(&read(certificate)?)
        .collect::<Result<Vec<_>, _>>()
        .with_context(|| format!("{} is not valid PEM", certificate.display()))?;
    ensure!(!chain.is_empty(), "{} holds no certificate; give --tls-cert a PEM file", certificate.display());
    let chain_length = chain.iter().map(|certificate| certificate.len() as u64).sum();
    let private = PrivateKeyDer::from_pem_slice(&read(key)?).ok().with_context(|| {
        format!("{} holds no private key; give --tls-key a PEM file without a passphrase", key.display())
    })?;
    #[expect(deprecated, reason = "ring lacks post-quantum key exchange, as the tunnel around it does")]
    let provider = ring::default_provider();
    let mut config = ServerConfig::builder_with_provider(Arc::new(provider))
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, private)
        .with_context(|| format!("cannot use {} with {}", certificate.display(), key.display()))?;
    config.alpn_protocols = vec![b"http/1.1".into(), b"http/1.0".into()];
    // Tickets would take room in the first response's slots, and resuming saves no exchange.
    config.send_tls13_tickets = 0;
    Ok((config, chain_length))
}

fn read(path: &Path) -> Result<Vec<u8>> {
    Ok(read_text(path).context("--tls-cert and --tls-key take PEM files")?.into())
}
