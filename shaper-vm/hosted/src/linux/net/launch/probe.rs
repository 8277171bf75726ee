//! Timing one datagram through an interface's queue.
//!
//! It is empty, and goes to the discard port of a multicast group that is reserved for experiments (RFC 4727). That needs
//! no route, neighbour or privilege, and no router forwards it.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4, UdpSocket};
use std::os::fd::AsFd;

use pacer_abi::{MILLIS, SECONDS};
use pacer_timing::{Clock, Nanos};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::net::sockopt::set_ip_multicast_if_with_ifindex;
use rustix::time::ClockId;

use super::launcher::enable;
use super::offset::Offset;
use super::qdisc::Discipline;
use crate::linux::clock::{Monotonic, timespec};
use crate::linux::net::sys::{Envelope, Receiver, Report, Route, Sender};

const DESTINATION: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::new(224, 0, 0, 254), 9));

/// How long the queue is asked to hold each probe. There is a next one only if a stall may have spoilt the last.
const HOLDS: [Nanos; 5] = [10 * MILLIS, 20 * MILLIS, 50 * MILLIS, 200 * MILLIS, SECONDS];

/// How long after a probe is due the kernel has to report on it.
const PATIENCE: Nanos = SECONDS / 2;

/// How early a timestamp may seem, for the error in converting it.
pub(super) const STAMP_ERROR: Nanos = 10_000;

/// What became of a probe.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Outcome {
    /// It reached the driver no sooner than it was due.
    Held,
    /// It reached the driver so much sooner.
    Early(Nanos),
    /// The queue dropped it.
    Dropped,
    /// Nothing shows when it left.
    Unknown,
}

pub(super) fn probe(interface: u32, discipline: Discipline) -> io::Result<Outcome> {
    let mut outcome = Outcome::Unknown;
    for hold in HOLDS {
        outcome = probe_once(interface, discipline, hold)?;
        if matches!(outcome, Outcome::Held | Outcome::Early(_)) {
            break;
        }
    }
    Ok(outcome)
}

fn probe_once(interface: u32, discipline: Discipline, hold: Nanos) -> io::Result<Outcome> {
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
    set_ip_multicast_if_with_ifindex(&socket, &Ipv4Addr::UNSPECIFIED, &Ipv4Addr::UNSPECIFIED, interface)?;
    socket.set_multicast_loop_v4(false)?;
    let (mut clock, mut wall) = (enable(socket.as_fd(), discipline)?, Offset::new(ClockId::Realtime));
    let (mut sender, mut receiver) = (Sender::new(1), Receiver::new(1));
    let route = Route { to: DESTINATION, source: None };
    let envelope = Envelope { route, has_launch_time: true, wants_timestamp: true };
    let mut messages = sender.stage([(envelope, std::iter::empty())].into_iter());

    clock.refresh();
    let due = Monotonic.now() + hold;
    messages.set_launch_time(0, clock.convert(due + discipline.delta));
    messages.send(socket.as_fd(), 0..1)?;
    // Had this taken until the probe was due, any queue would seem to hold it.
    let was_prompt = Monotonic.now() < due - hold / 2;

    let timeout = timespec(hold + PATIENCE);
    retry_on_intr(|| poll(&mut [PollFd::new(&socket, PollFlags::ERR)], Some(&timeout)))?;
    let stepped = wall.refresh();
    Ok(match receiver.reports(socket.as_fd()).1.next() {
        Some(Report::Dropped { .. }) => Outcome::Dropped,
        Some(Report::Sent { at }) if !stepped => match due.saturating_sub(wall.to_monotonic(at)) {
            early if early > STAMP_ERROR => Outcome::Early(early),
            _ if was_prompt => Outcome::Held,
            _ => Outcome::Unknown,
        },
        _ => Outcome::Unknown,
    })
}

#[cfg(test)]
mod tests {
    use super::super::qdisc::Kind;
    use super::*;

    #[test]
    fn a_probe_finds_a_queue_that_accepts_launch_times_and_ignores_them() {
        let loopback = nix::net::if_::if_nametoindex("lo").unwrap();
        let outcome = probe(loopback, Discipline { kind: Kind::Fq, delta: 0, offload: false }).unwrap();
        assert!(matches!(outcome, Outcome::Early(_)), "{outcome:?}");
    }
}
