//! One tcpdump for a whole audit, read while it runs.

use std::io::{self, BufRead, BufReader, Read};
use std::process::{Child, ChildStderr, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use pcap_parser::Linktype;
use rustix::process::{Pid, Signal, kill_process};

use crate::frame::Frame;

const FILE_HEADER: usize = 24;
const RECORD_HEADER: usize = 16;
/// Enough for the headers and the first byte of a payload.
const SNAPLEN: u32 = 160;
/// Records that may wait during one fetch. Past it tcpdump drops packets, which fails the audit.
const BACKLOG: usize = 1 << 18;

pub(crate) struct Tcpdump {
    child: KillOnDrop,
    log: BufReader<ChildStderr>,
    /// What a pcap file of its records starts with.
    pub(crate) header: [u8; FILE_HEADER],
    records: Receiver<Vec<u8>>,
}

struct KillOnDrop(Child);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        // Both fail only if it has gone already.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl Tcpdump {
    /// Returns when it is listening.
    pub(crate) fn start(interface: &str, port: u16) -> Result<Self> {
        let child = Command::new("tcpdump")
            .arg(format!("--interface={interface}"))
            .args(["-p", "-n", "-U", "--immediate-mode", "--time-stamp-precision=nano", "-B", "32768"])
            .args(["-s", &SNAPLEN.to_string(), "-w", "-", "port", &port.to_string()])
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn();
        let mut child = KillOnDrop(child.context("cannot run tcpdump; install it, and put it on the PATH")?);
        let (output, log) =
            child.0.stdout.take().zip(child.0.stderr.take()).context("tcpdump has no pipes")?;
        let (mut output, mut log, mut said) = (BufReader::new(output), BufReader::new(log), String::new());
        while !said.contains("listening on") {
            let more = log.read_line(&mut said)? > 0;
            ensure!(more, "cannot capture on {interface}, which must exist and needs root: {}", said.trim());
        }
        // The file's header stays in tcpdump's buffer until the first packet, so it comes as the first record.
        let (sender, records) = mpsc::sync_channel(BACKLOG);
        thread::spawn(move || -> io::Result<()> {
            let mut record = vec![0; FILE_HEADER];
            output.read_exact(&mut record)?;
            while sender.send(record).is_ok() {
                record = vec![0; RECORD_HEADER];
                output.read_exact(&mut record)?;
                record.resize(RECORD_HEADER + word(&record, 2).min(SNAPLEN) as usize, 0);
                output.read_exact(&mut record[RECORD_HEADER..])?;
            }
            Ok(())
        });
        Ok(Self { child, log, header: [0; FILE_HEADER], records })
    }

    /// The next record, unless none comes by `deadline`.
    pub(crate) fn next(&mut self, deadline: Instant) -> Result<Option<Vec<u8>>> {
        match self.records.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
            Ok(header) if self.header == [0; FILE_HEADER] => {
                self.header.copy_from_slice(&header);
                self.next(deadline)
            }
            Ok(record) => Ok(Some(record)),
            Err(RecvTimeoutError::Timeout) => Ok(None),
            Err(RecvTimeoutError::Disconnected) => {
                bail!("tcpdump ended: {}", io::read_to_string(&mut self.log)?.trim())
            }
        }
    }

    pub(crate) fn frame<'a>(&self, record: &'a [u8]) -> Frame<'a> {
        Frame {
            link: Linktype(word(&self.header, 5).cast_signed()),
            at: i64::from(word(record, 0)) * 1_000_000_000 + i64::from(word(record, 1)),
            length: word(record, 3),
            bytes: &record[RECORD_HEADER..],
        }
    }

    /// Fails if it missed a packet.
    pub(crate) fn finish(mut self) -> Result<()> {
        kill_process(Pid::from_child(&self.child.0), Signal::TERM)?;
        let log = io::read_to_string(&mut self.log)?;
        let whole = log.lines().any(|line| line == "0 packets dropped by kernel");
        ensure!(
            whole,
            "tcpdump missed packets; audit on a quieter machine: {}",
            log.trim().replace('\n', ", ")
        );
        Ok(())
    }
}

/// tcpdump writes in this machine's byte order.
fn word(header: &[u8], index: usize) -> u32 {
    u32::from_ne_bytes(header.as_chunks().0[index])
}
