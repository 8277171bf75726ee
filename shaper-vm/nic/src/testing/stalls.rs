//! A transmit ring that stops. The fake device sends only when told to, and then sends all that it still can.

use super::{Fake, frame, receive, stage};
use crate::{Nic, Reset, ResetCause};

const EPOCH: u64 = 250_000;
const SECOND: u64 = 1_000_000_000;

/// Releases a frame in each epoch until the driver resets the device. Returns why, and how long that took.
fn until_reset(nic: &mut impl Nic) -> (ResetCause, u64) {
    let mut queued = 0;
    for now in (0..5 * SECOND / EPOCH).map(|epoch| epoch * EPOCH) {
        if let Some(Reset { cause, dropped }) = nic.watch(now) {
            assert_eq!(dropped, queued);
            return (cause, now);
        }
        queued += usize::from(stage(nic, &frame(queued)));
        nic.release();
    }
    panic!("the ring stayed stalled")
}

/// No old frame leaves, before the restart or after it, and new ones pass both ways.
fn assert_recovers<F: Fake>(nic: &mut F::Driver, device: &mut F) {
    assert!(device.transmit().is_empty());
    assert!(nic.link_up() && device.transmit().is_empty());
    for n in 1000..3000 {
        assert!(stage(nic, &frame(n)) && device.deliver(&frame(n + 1)));
        nic.release();
        assert_eq!((device.transmit(), receive(nic, 8)), (vec![frame(n)], vec![frame(n + 1)]));
    }
    assert_eq!(nic.watch(10 * SECOND), None);
}

pub(crate) fn frames_queued_when_the_link_fails_never_leave<F: Fake>() {
    let (mut nic, mut device) = F::start();
    for _ in 0..2 {
        device.set_link(false);
        assert_eq!(until_reset(&mut nic), (ResetCause::LinkLost, 5 * EPOCH));
        assert!(!nic.link_up() && nic.room() == 0 && !stage(&mut nic, &frame(0)));
        nic.release();
        device.set_link(true);
        assert_recovers(&mut nic, &mut device);
    }
}

pub(crate) fn a_hung_ring_is_reset_after_a_second<F: Fake>() {
    let (mut nic, mut device) = F::start();
    assert_eq!(until_reset(&mut nic), (ResetCause::Hung, SECOND + EPOCH));
    assert_recovers(&mut nic, &mut device);
}

pub(crate) fn a_reset_that_the_host_demands_is_noticed_at_once<F: Fake>() {
    let (mut nic, mut device) = F::start();
    device.demand_reset();
    assert_eq!(until_reset(&mut nic), (ResetCause::Host, 5 * EPOCH));
    assert_recovers(&mut nic, &mut device);
}

pub(crate) fn a_slow_ring_and_a_paused_vm_are_left_alone<F: Fake>() {
    let (mut nic, mut device) = F::start();
    let slow = (0..9).map(|tenth| tenth * SECOND / 10).collect();
    let (mut start, paused) = (0, vec![0, 60 * SECOND, 60 * SECOND + EPOCH]);
    for checks in [slow, paused].iter().cycle().take(6) {
        assert!(stage(&mut nic, &frame(0)));
        nic.release();
        assert!(checks.iter().all(|time| nic.watch(start + time).is_none()));
        assert_eq!(device.transmit(), [frame(0)]);
        start += checks.last().unwrap();
    }
}
