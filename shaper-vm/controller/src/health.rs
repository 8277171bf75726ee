//! The answers to a kubelet's probes.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};
use pacer_control::metrics::Page;
use pacer_control::metrics::http::{self, Monitored};
use tokio::net::TcpListener;
use tracing::info;

#[derive(Default)]
pub(crate) struct Readiness(AtomicBool);

impl Readiness {
    /// Not ready, until it is [set](Self::set).
    pub(crate) async fn serve(address: Option<SocketAddr>) -> Result<Arc<Self>> {
        let readiness = Arc::<Self>::default();
        if let Some(address) = address {
            let listener = (TcpListener::bind(address).await)
                .with_context(|| format!("cannot listen on TCP {address}; choose another --health"))?;
            info!("probes are answered at {}", listener.local_addr()?);
            let readiness = Arc::clone(&readiness);
            tokio::spawn(async { http::serve(listener, readiness).await });
        }
        Ok(readiness)
    }

    pub(crate) fn set(&self, is_ready: bool) {
        self.0.store(is_ready, Ordering::Relaxed);
    }
}

impl Monitored for Readiness {
    fn page(&self) -> String {
        let mut page = Page::default();
        page.single("pacer_controller_ready", "Whether /readyz succeeds.", u8::from(self.is_ready()));
        page.into()
    }

    /// The thread that answers is the one that does the work.
    fn is_live(&self) -> bool {
        true
    }

    fn is_ready(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}
