//! The flags of `serve` for HTTP and for holding responses.

use std::path::{Path, PathBuf};

use anyhow::Result;
use pacer_abi::{Class, Nanos};
use pacer_proxy::{Hold, HoldRule, Http};
use pacer_timing::mitigation::Penalty;

#[derive(clap::Args)]
#[group(id = "indicators", requires = "to")]
pub(crate) struct HttpArgs {
    /// Follow HTTP/1.x: take each response's class from its Pacer-Class header, and strip that
    #[arg(long)]
    http: bool,
    /// Take each response's class from its request's path, by a map from `pacer cluster`; implies --http
    #[arg(long, value_name = "FILE")]
    pub map: Option<PathBuf>,
    /// Put the client's name and address in each request, as Pacer-Client and X-Forwarded-For; implies --http
    #[arg(long)]
    pub client_header: bool,
    /// End TLS here with this certificate chain, in PEM, and relay plain HTTP; implies --http
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's private key, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
}

impl HttpArgs {
    pub(crate) fn is_http(&self) -> bool {
        self.http || self.client_header || self.map.is_some() || self.tls_cert.is_some()
    }

    /// The files that [`load`](Self::load) reads.
    pub(crate) fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        [&self.map, &self.tls_cert, &self.tls_key].into_iter().flatten()
    }

    /// `None` if flows are to be relayed without parsing.
    pub(crate) fn load(&self, classes: &[Class], classes_file: &Path) -> Result<Option<Http>> {
        let tls = self.tls_cert.as_deref().zip(self.tls_key.as_deref());
        self.is_http().then(|| Http::load(self.map.as_deref(), tls, classes, classes_file)).transpose()
    }
}

#[derive(clap::Args)]
#[group(id = "holding", requires = "hold", conflicts_with = "allow")]
pub(crate) struct HoldArgs {
    /// Hold each response for this long, then for the next step or twice as long once one has taken longer;
    /// with --http, repeat it for a class or a path prefix
    #[arg(long, value_name = "[CLASS=|/PREFIX=]TIME[,TIME...]")]
    hold: Vec<HoldRule>,
    /// Whom a misprediction slows: local, global or grace:N [default: grace:5]
    #[arg(long, value_name = "POLICY", value_parser = penalty)]
    hold_penalty: Option<Penalty>,
    /// Predictions stop growing once they reach this [default: 10s]
    #[arg(long, value_name = "TIME", value_parser = HoldRule::parse_time)]
    hold_limit: Option<Nanos>,
}

impl HoldArgs {
    /// `None` without `--hold`.
    pub(crate) fn build(&self, classes: &[Class], is_http: bool) -> Result<Option<Hold>> {
        let build = || Hold::new(&self.hold, self.hold_penalty, self.hold_limit, classes, is_http);
        (!self.hold.is_empty()).then(build).transpose()
    }
}

fn penalty(text: &str) -> Result<Penalty, &'static str> {
    match text {
        "local" => Ok(Penalty::Local),
        "global" => Ok(Penalty::Global),
        _ => (text.strip_prefix("grace:").and_then(|count| count.parse().ok()).map(Penalty::Grace))
            .ok_or("give local, global, or grace:N with a whole number N"),
    }
}
