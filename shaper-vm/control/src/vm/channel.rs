//! The supervisor's end of the control channel.

use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};
use pacer_admin::{DecodeError, Decoder, Message, Ready, Reply, Request, encode};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::time::timeout;

use crate::Failure;

/// A `Hello` that comes before the VM has set up its serial port is lost.
const HELLO_PERIOD: Duration = Duration::from_millis(200);
/// A VM that takes this long to answer has hung.
pub(super) const TIMEOUT: Duration = Duration::from_secs(10);
/// An emulator stops for seconds to translate code that runs for the first time, above all when it is nested.
const EMULATED_TIMEOUT: Duration = Duration::from_secs(60);
const CLOSED: &str = "the VM closed its control channel";

pub(super) struct Channel {
    stream: BufReader<UnixStream>,
    decoder: Decoder,
    /// The last request's. Replies with another are late, and are skipped.
    id: u64,
    time_limit: Duration,
}

impl Channel {
    pub(super) fn new(stream: UnixStream) -> Self {
        Self { stream: BufReader::new(stream), decoder: Decoder::default(), id: 0, time_limit: TIMEOUT }
    }

    pub(super) fn allow_for_emulation(&mut self) {
        self.time_limit = EMULATED_TIMEOUT;
    }

    /// Sends `Hello` until the VM has booted.
    pub(super) async fn greet(&mut self) -> Result<Ready, Failure> {
        self.id += 1;
        let start = Instant::now();
        loop {
            self.send(&Request::Hello).await;
            // The VM answers every queued `Hello`, so a slow boot must not pile them up.
            if let Ok(reply) = timeout(HELLO_PERIOD.max(start.elapsed() / 2), self.reply()).await {
                return match reply? {
                    Reply::Ready(ready) => Ok(ready),
                    _ => Err(anyhow!("the VM did not return the greeting").into()),
                };
            }
        }
    }

    pub(super) async fn ask(&mut self, request: &Request) -> Result<Reply, Failure> {
        self.id += 1;
        let time_limit = self.time_limit;
        let exchange = async {
            self.send(request).await;
            self.reply().await
        };
        timeout(time_limit, exchange).await.map_err(|_| anyhow!("the VM stopped answering"))?
    }

    async fn send(&mut self, request: &Request) {
        // If the VM has gone, the read fails too, after returning any fatal error that it sent.
        let _ = self.stream.write_all(&encode(self.id, request)).await;
    }

    /// This is safe to cancel.
    async fn reply(&mut self) -> Result<Reply, Failure> {
        loop {
            match self.decoder.push(self.stream.read_u8().await.ok().context(CLOSED)?) {
                Some(Ok(Message { body: Reply::Fatal(reason), .. })) => return Err(Failure::Refused(reason)),
                Some(Ok(Message { id, body })) if id == self.id => {
                    return match body {
                        Reply::Refused(reason) => Err(Failure::Refused(reason)),
                        reply => Ok(reply),
                    };
                }
                None | Some(Ok(_) | Err(DecodeError::Noise)) => {}
                Some(Err(error)) => return Err(Failure::Refused(error.to_string())),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use pacer_admin::UNASKED;

    use super::*;

    async fn ask_with_replies(lines: &[&[u8]]) -> Result<Reply, Failure> {
        let (near, mut far) = UnixStream::pair().unwrap();
        far.write_all(&lines.concat()).await.unwrap();
        drop(far);
        Channel::new(near).ask(&Request::Status).await
    }

    #[tokio::test]
    async fn noise_and_late_replies_are_skipped() {
        let late = encode(9, &Reply::Refused("late".into()));
        assert_eq!(
            ask_with_replies(&[b"\xff{\"ver", &late, &encode(1, &Reply::Done)]).await.unwrap(),
            Reply::Done
        );
    }

    #[tokio::test]
    async fn a_refusal_is_told_from_a_death() {
        let fatal = encode(UNASKED, &Reply::Fatal("no NIC".into()));
        assert!(
            matches!(ask_with_replies(&[&fatal]).await, Err(Failure::Refused(reason)) if reason == "no NIC")
        );
        let newer = ask_with_replies(&[b"{\"version\":2,\"id\":1}\n"]).await;
        assert!(matches!(newer, Err(Failure::Refused(reason)) if reason.contains("version 2")));
        assert!(matches!(ask_with_replies(&[]).await, Err(Failure::Lost(_))));
    }
}
