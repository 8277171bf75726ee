//! Carries packets both ways over one flow. Both ends run the same code.

use std::convert::Infallible;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};

use super::counters::{Counters, Fate};
use super::packet::Header;
use super::queue::FairQueue;
use super::slots::Slots;
use super::window::{Reporter, Window, timestamp};
use super::wire::{Frame, MAX_FRAME};

/// The bytes read from a flow, or written to it, at once.
const BATCH: usize = 16 * MAX_FRAME;
/// Packets are paced at just under the class's rate, so that what a stall has left in the flow drains.
const PACE: f64 = 0.99;
/// How much of a late wake-up the pacing makes up for.
const BURST: Duration = Duration::from_millis(5);

pub(super) struct Link {
    slots: Slots,
    queue: Mutex<FairQueue>,
    queued: Notify,
    closed: Notify,
    counters: Arc<Counters>,
}

impl Link {
    pub(super) fn new(slots: Slots, counters: &Arc<Counters>) -> Arc<Self> {
        let (queue, counters) = (Mutex::new(FairQueue::new(&slots)), Arc::clone(counters));
        Arc::new(Self { slots, queue, queued: Notify::new(), closed: Notify::new(), counters })
    }

    /// Queues a packet, or drops one. It never waits, so a slow client holds up no other.
    pub(super) fn send(&self, header: &Header, packet: &[u8]) {
        self.with_queue(|queue| queue.push(header, packet, Instant::now()));
        self.queued.notify_one();
    }

    /// Makes [`run`](Self::run) fail.
    pub(super) fn close(&self) {
        self.closed.notify_one();
    }

    /// Sends what is queued, and passes each packet that arrives to `deliver`, until the flow fails or ends.
    pub(super) async fn run(
        &self,
        mut reader: impl AsyncRead + Unpin,
        mut writer: impl AsyncWrite + Unpin,
        mut deliver: impl FnMut(&[u8]) -> Fate,
    ) -> io::Result<Infallible> {
        let mut state = State::new(self);
        let (mut input, mut filled, mut output) = (vec![0; BATCH], 0, Vec::new());
        loop {
            if output.is_empty() {
                state.fill(&mut output, Instant::now());
            }
            let due = state.next_due().filter(|_| output.is_empty());
            tokio::select! {
                read = reader.read(&mut input[filled..]) => {
                    filled += some_bytes(read?)?;
                    let mut rest = &input[..filled];
                    while let Some(frame) = Frame::decode(&mut rest)? {
                        state.receive(frame, &mut deliver, Instant::now())?;
                    }
                    let used = filled - rest.len();
                    input.copy_within(used..filled, 0);
                    filled -= used;
                }
                written = writer.write(&output), if !output.is_empty() => drop(output.drain(..some_bytes(written?)?)),
                () = sleep_until(due.unwrap_or(state.start)), if due.is_some() => {}
                () = self.queued.notified() => {}
                () = self.closed.notified() => return Err(io::Error::other("its device has a newer flow")),
            }
        }
    }

    fn with_queue<T>(&self, change: impl FnOnce(&mut FairQueue) -> T) -> T {
        let mut queue = lock(&self.queue);
        let result = change(&mut queue);
        self.counters.add(Fate::Queue, queue.take_dropped());
        result
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        let left = self.with_queue(|queue| std::iter::from_fn(|| queue.pop(Instant::now())).count());
        self.counters.add(Fate::Down, left as u64);
    }
}

/// An IP flow has no clean end.
fn some_bytes(count: usize) -> io::Result<usize> {
    if count == 0 {
        Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the other end closed it"))
    } else {
        Ok(count)
    }
}

/// Nothing here is left half done by a panic.
pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// What a running link sends next, and when.
struct State<'a> {
    link: &'a Link,
    start: Instant,
    window: Window,
    /// When the class will have had the slots for all that is in the flow.
    next_packet: Instant,
    reporter: Reporter,
    next_report: Instant,
}

impl<'a> State<'a> {
    fn new(link: &'a Link) -> Self {
        let (start, window, reporter) = (Instant::now(), Window::new(&link.slots), Reporter::default());
        Self { link, start, window, next_packet: start, reporter, next_report: start }
    }

    fn receive(&mut self, frame: Frame, deliver: impl FnOnce(&[u8]) -> Fate, now: Instant) -> io::Result<()> {
        match frame {
            Frame::Report(report) => self.window.on_report(report, now - self.start)?,
            Frame::Packet { sent_at, packet } => {
                self.reporter.on_packet(packet.len(), sent_at, now - self.start);
                self.link.counters.add(deliver(packet), 1);
            }
        }
        Ok(())
    }

    /// Appends the frames that are due. A report waits for neither the pacing nor the window: the peer's waits for it.
    fn fill(&mut self, output: &mut Vec<u8>, now: Instant) {
        if self.next_report <= now
            && let Some(report) = self.reporter.take_report()
        {
            self.next_report = now + self.link.slots.report_period();
            self.append(Frame::Report(report), output, now);
        }
        while output.len() < BATCH
            && self.window.is_open()
            && self.next_packet <= now
            && let Some(packet) = self.link.with_queue(|queue| queue.pop(now))
        {
            self.window.on_sent(packet.len());
            self.link.counters.add(Fate::Sent, 1);
            self.append(Frame::Packet { sent_at: timestamp(now - self.start), packet: &packet }, output, now);
        }
    }

    fn append(&mut self, frame: Frame, output: &mut Vec<u8>, now: Instant) {
        let before = output.len();
        frame.encode(output);
        // Only the shaper knows a lease's present rate, so that is left to the window.
        if !self.link.slots.is_leased {
            let earliest = now.checked_sub(BURST).unwrap_or(now);
            let time = self.link.slots.time_for(output.len() - before).div_f64(PACE);
            self.next_packet = self.next_packet.max(earliest) + time;
        }
    }

    /// When `fill` will have something, if no packet or frame comes first.
    fn next_due(&self) -> Option<Instant> {
        let has_packet = self.window.is_open() && !lock(&self.link.queue).is_empty();
        let times =
            [has_packet.then_some(self.next_packet), self.reporter.has_report().then_some(self.next_report)];
        times.into_iter().flatten().min()
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::collections::HashMap;

    use tokio::io::{duplex, sink, split};
    use tokio::time::{sleep, timeout};

    use super::*;
    use crate::tun::packet::tests::udp;
    use crate::tun::wire::{MTU, Report};

    /// It carries 1,160 kB in a second.
    fn link() -> Arc<Link> {
        Link::new(Slots::every(Duration::from_millis(1)), &Arc::default())
    }

    /// Offers three times the class's rate, for two seconds.
    async fn flood(link: &Link) {
        let packet = udp([10, 0, 0, 2].into(), [10, 0, 0, 1].into(), (1, 2), &[7; MTU - 28]);
        for _ in 0..1000 {
            (0..5).for_each(|_| link.send(&Header::parse(&packet).unwrap(), &packet));
            sleep(Duration::from_millis(2)).await;
        }
    }

    #[tokio::test(start_paused = true)]
    async fn packets_arrive_whole_at_the_class_s_rate_and_the_rest_are_counted() {
        // Each frame takes several reads.
        let (near, far) = duplex(700);
        let ((near_in, near_out), (far_in, far_out)) = (split(near), split(far));
        let (sender, receiver, arrived) = (link(), link(), Cell::new(0));
        let deliver = |packet: &[u8]| {
            assert!(Header::parse(packet).is_some() && packet.ends_with(&[7; MTU - 28]));
            arrived.set(arrived.get() + packet.len());
            Fate::Received
        };
        tokio::select! {
            result = sender.run(near_in, near_out, |_| unreachable!()) => panic!("{result:?}"),
            result = receiver.run(far_in, far_out, deliver) => panic!("{result:?}"),
            () = flood(&sender) => {}
        }
        assert!((2_250_000..2_320_000).contains(&arrived.get()), "{arrived:?}");
        let counters = Arc::clone(&sender.counters);
        drop(sender);
        assert_eq!(counters.read().iter().map(|(_, count)| count).sum::<u64>(), 5000);
    }

    #[tokio::test(start_paused = true)]
    async fn a_peer_that_reports_nothing_gets_one_window() {
        let (link, (silent, _peer)) = (link(), duplex(1));
        tokio::select! {
            result = link.run(silent, sink(), |_| unreachable!()) => panic!("{result:?}"),
            () = flood(&link) => {}
        }
        assert_eq!(HashMap::<_, _>::from_iter(link.counters.read())["sent"], 161);
    }

    #[tokio::test(start_paused = true)]
    async fn a_flow_that_ends_or_lies_fails_at_once() {
        let mut lie = Vec::new();
        Frame::Report(Report { received: 1, ..Report::default() }).encode(&mut lie);
        for (bytes, kind) in [
            (&[][..], io::ErrorKind::UnexpectedEof),
            (&[9], io::ErrorKind::InvalidData),
            (&lie, io::ErrorKind::InvalidData),
        ] {
            let result = timeout(Duration::ZERO, link().run(bytes, sink(), |_| unreachable!())).await;
            assert_eq!(result.unwrap().unwrap_err().kind(), kind);
        }
    }
}
