//! What scripts depend on: subcommands, flags, and the keys of JSON output. The tests of stored files compare the
//! JSON of the commands that read them.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use pacer_build::command::CommandExt;
use pacer_rig::pacer::Pacer;
use pacer_rig::scratch::Scratch;
use serde_json::{Value, json};

use crate::Versions;
use crate::compare::{self, same_keys, same_values};
use crate::tunnel::Site;

pub(crate) fn flags(versions: &Versions<'_>) -> Result<()> {
    let released = describe(versions.released, &[])?;
    ensure!(
        released["tenant"]["add"]["--port"].is_object(),
        "the release's help was not understood: {released}"
    );
    same_values(&released, &describe(versions.today, &[])?)
}

/// The flags, arguments and subcommands of a subcommand, from its short help, in which each is one entry.
fn describe(pacer: &Pacer, path: &[&str]) -> Result<Value> {
    // An entry's text may start on the next line.
    let help = pacer.command().args(path).arg("-h").read()?.replace("\n          ", "  ");
    let (mut description, mut heading, mut position) = (json!({}), "", 0);
    for line in help.lines() {
        let Some(entry) = line.strip_prefix("  ").map(str::trim) else {
            heading = line;
            continue;
        };
        let (form, text) = entry.split_once("  ").unwrap_or((entry, ""));
        match heading {
            "Commands:" if form == "help" => {}
            "Commands:" => description[form] = describe(pacer, &[path, &[form]].concat())?,
            "Arguments:" => {
                position += 1;
                description[format!("argument {position}")] = notes(text);
            }
            _ => {
                for flag in form.split([',', ' ']).filter(|word| word.starts_with('-')) {
                    description[flag] = notes(text);
                    description[flag]["takes a value"] = form.contains('<').into();
                }
            }
        }
    }
    Ok(description)
}

/// The default, the aliases and the possible values that end an entry's text.
fn notes(text: &str) -> Value {
    let mut notes = json!({});
    for (label, list) in text.split('[').filter_map(|note| note.split_once(']')?.0.split_once(": ")) {
        match label {
            // A default with spaces is prose, which may be reworded.
            "default" if !list.contains(' ') => notes["default"] = list.into(),
            "alias" | "aliases" => list.split(", ").for_each(|alias| notes["aliases"][alias] = true.into()),
            "possible values" => list.split(", ").for_each(|value| notes["values"][value] = true.into()),
            _ => {}
        }
    }
    notes
}

pub(crate) fn json_keys(&Versions { released, today, scratch }: &Versions<'_>) -> Result<()> {
    same_keys(&status(scratch, released)?, &status(scratch, today)?).context("status --json")?;
    let captures = captures(scratch)?;
    let audit = |pacer: &Pacer| -> Result<Value> {
        let output = pacer.command().args(["audit", "--json"]).arg(&captures).output()?;
        ensure!(output.status.code() == Some(3), "the audit did not exit as for a leak: {output:?}");
        Ok(serde_json::from_slice(&output.stdout)?)
    };
    same_keys(&audit(released)?, &audit(today)?).context("audit --json")
}

/// The status of a server and of its client, after some traffic.
fn status(scratch: &Scratch, pacer: &Pacer) -> Result<Value> {
    let site = Site::new(scratch, pacer)?;
    let server = site.serve(pacer, &[])?;
    let client = site.connect(pacer, &server, &["--class", "steady"])?;
    site.transfer(&client)?;
    let no_processes =
        compare::json(pacer.command().arg("status").env("XDG_RUNTIME_DIR", scratch.path("empty")))?;
    Ok(json!({ "serve": server.status("")?, "connect": client.status("")?, "none": no_processes }))
}

/// A directory of captures with two labels, which differ in their number of packets.
fn captures(scratch: &Scratch) -> Result<PathBuf> {
    /// A pcap file's header, for raw IP.
    const HEADER: [u32; 6] = [0xa1b2_c3d4, 0x0004_0002, 0, 0, 65535, 101];
    /// The IPv4 and UDP headers of a datagram of 1,232 bytes from port 7443, and the first byte of a cell.
    const PACKET: [u8; 29] = [
        0x45, 0, 4, 236, 0, 0, 0, 0, 64, 17, 0, 0, 192, 0, 2, 1, 192, 0, 2, 2, 29, 19, 195, 80, 4, 216, 0, 0,
        3,
    ];
    let dir = scratch.path("captures");
    for second in 0..60 {
        let (label, packets) = if second % 2 == 0 { ("short", 5) } else { ("long", 9) };
        let mut pcap = HEADER.map(u32::to_le_bytes).concat();
        for packet in 0..packets {
            pcap.extend([second, packet * 500, 29, 1260].map(u32::to_le_bytes).concat());
            pcap.extend(PACKET);
        }
        fs::create_dir_all(dir.join(label))?;
        fs::write(dir.join(format!("{label}/{second}.pcap")), pcap)?;
    }
    Ok(dir)
}
