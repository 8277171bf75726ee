//! Terminates TLS in the guest, so that an HTTPS site's paths and headers can be read.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use pacer_config::text::read_text;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};

pub(super) fn acceptor(certificate: &Path, key: &Path) -> Result<TlsAcceptor> {
    let chain = CertificateDer::pem_slice_iter(&read(certificate)?)
        .collect::<Result<Vec<_>, _>>()
        .with_context(|| format!("{} is not valid PEM", certificate.display()))?;
    ensure!(!chain.is_empty(), "{} holds no certificate; give --tls-cert a PEM file", certificate.display());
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
    Ok(Arc::new(config).into())
}

fn read(path: &Path) -> Result<Vec<u8>> {
    Ok(read_text(path).context("--tls-cert and --tls-key take PEM files")?.into())
}
