//! `pacer keygen` and `pacer issue`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use pacer_config::units::{duration, format_date};
use pacer_user::key::{self, KeyFile};
use pacer_user::{Claims, ClientName};

use crate::output::print;

#[derive(clap::Args)]
pub(crate) struct KeygenArgs {
    /// Make the server's own key, from which `pacer issue` makes any number of credentials
    #[arg(long)]
    server: bool,
    /// The file to create; an existing one is never replaced
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
}

#[derive(clap::Args)]
pub(crate) struct IssueArgs {
    /// The server's key, from `pacer keygen --server`
    #[arg(long, value_name = "FILE")]
    key: PathBuf,
    /// The client's name, by which the server knows it and can revoke it
    #[arg(long, value_parser = client_name)]
    name: ClientName,
    /// For how long the credential is good, such as 12h or 30d [default: for ever]
    #[arg(long, value_name = "TIME", value_parser = lifetime)]
    expires: Option<Duration>,
    /// The file to create; an existing one is never replaced
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
}

fn client_name(text: &str) -> Result<ClientName, &'static str> {
    ClientName::new(text).ok_or(key::NAME_RULE)
}

fn lifetime(text: &str) -> Result<Duration, &'static str> {
    if text.split(|c: char| !c.is_alphabetic()).any(|unit| unit == "M") {
        return Err("`M` could be minutes or months; write `min` or `months`");
    }
    let lifetime = duration(text).map(Duration::from_nanos).filter(|lifetime| lifetime.as_secs() > 0);
    lifetime.ok_or("give a time with its unit, such as 12h or 30d, from 1s to 500y")
}

pub(crate) fn keygen(KeygenArgs { server, out }: &KeygenArgs) -> Result<()> {
    let (key, advice) = if *server {
        (
            KeyFile::Server(key::generate_server()?),
            "give it to `pacer serve` and `pacer issue`, and to no client",
        )
    } else {
        (KeyFile::Shared(key::generate()?), "give it to one client and to its server, privately")
    };
    key::save_any(out, &key)?;
    print(&format!("wrote {}; {advice}\n", out.display()))
}

pub(crate) fn issue(IssueArgs { key, name, expires, out }: &IssueArgs) -> Result<()> {
    let credential = key::issue(&key::load_server(key)?, *name, *expires);
    key::save_any(out, &KeyFile::Credential(credential))?;
    let expiry = match credential.claims.expires {
        Claims::NEVER => "never expires".into(),
        date => format!("expires at {}", format_date(date)),
    };
    print(&format!("wrote {}, which {expiry}; give it to {name}, privately\n", out.display()))
}
