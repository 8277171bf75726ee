//! QEMU's monitor, through which user networking gains and loses forwarded ports.

use std::net::{SocketAddr, SocketAddrV4};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::time::timeout;

use super::channel::TIMEOUT;
use super::libvirt::monitor_command;
use crate::Failure;
use crate::config::Libvirt;

pub(super) enum Monitor {
    Direct(Qmp),
    /// A confined QEMU has no monitor but libvirt's.
    Libvirt(Libvirt),
}

impl Monitor {
    pub(super) fn new(stream: UnixStream) -> Self {
        Self::Direct(Qmp { stream: BufReader::new(stream), negotiated: false })
    }

    pub(super) async fn forward(&mut self, host: SocketAddrV4, guest: SocketAddr) -> Result<(), Failure> {
        if self.command(&format!("hostfwd_add net udp:{host}-{guest}")).await?.is_empty() {
            return Ok(());
        }
        Err(Failure::Refused(format!("QEMU cannot listen on UDP {host}; choose a `forward` that is free")))
    }

    pub(super) async fn unforward(&mut self, host: SocketAddrV4) -> Result<(), Failure> {
        self.command(&format!("hostfwd_remove net udp:{host}")).await?;
        Ok(())
    }

    /// Runs a command of the human monitor (HMP), for which QMP has no equivalent, and returns what it printed.
    async fn command(&mut self, line: &str) -> Result<String> {
        let exchange = async {
            match self {
                Self::Direct(qmp) => qmp.command(line).await,
                Self::Libvirt(libvirt) => monitor_command(libvirt, line).await,
            }
        };
        timeout(TIMEOUT, exchange).await.context("QEMU stopped answering")?
    }
}

/// A connection in the QEMU Machine Protocol.
pub(super) struct Qmp {
    stream: BufReader<UnixStream>,
    negotiated: bool,
}

impl Qmp {
    async fn command(&mut self, line: &str) -> Result<String> {
        if !std::mem::replace(&mut self.negotiated, true) {
            self.execute("qmp_capabilities", json!({})).await?;
        }
        let output = self.execute("human-monitor-command", json!({ "command-line": line })).await?;
        Ok(output.as_str().unwrap_or_default().into())
    }

    async fn execute(&mut self, command: &str, arguments: Value) -> Result<Value> {
        let request = json!({ "execute": command, "arguments": arguments });
        self.stream.write_all(format!("{request}\n").as_bytes()).await?;
        // The greeting and any events come first.
        loop {
            let mut line = String::new();
            ensure!(self.stream.read_line(&mut line).await? > 0, "QEMU closed its monitor");
            let mut message: Value = serde_json::from_str(&line)?;
            if let Some(error) = message.get("error") {
                bail!("QEMU refused {command}: {error}");
            } else if let Some(result) = message.get_mut("return") {
                return Ok(result.take());
            }
        }
    }
}
