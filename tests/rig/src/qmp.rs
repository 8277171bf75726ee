//! QEMU's monitor.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};

use crate::process::TIMEOUT;

/// The value of `-qmp` that makes QEMU listen at `socket`.
pub fn server(socket: &Path) -> String {
    format!("unix:{},server=on,wait=off", socket.display())
}

/// Runs one command, and returns its result.
pub fn execute(socket: &Path, command: &str, arguments: &Value) -> Result<Value> {
    let mut monitor = UnixStream::connect(socket)?;
    monitor.set_read_timeout(Some(TIMEOUT))?;
    writeln!(monitor, "{}", json!({ "execute": "qmp_capabilities" }))?;
    writeln!(monitor, "{}", json!({ "execute": command, "arguments": arguments, "id": 1 }))?;
    for line in BufReader::new(monitor).lines() {
        let mut reply: Value = serde_json::from_str(&line?)?;
        if reply["id"] == 1 {
            ensure!(reply["error"].is_null(), "QEMU refused {command}: {reply}");
            return Ok(reply["return"].take());
        }
    }
    bail!("QEMU closed its monitor")
}
