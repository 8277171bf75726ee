//! The tests that every driver must pass, against a fake device that polls its rings.

pub(crate) mod flood;
pub(crate) mod machine;
pub(crate) mod queues;
pub(crate) mod stalls;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::{Device, Nic, TxQueue, probe};

/// A device that knows only what hardware would: its registers, and the memory that they point to.
pub(crate) trait Fake: Sized {
    type Driver: Nic;
    fn start() -> (Self::Driver, Self) {
        Self::start_with_queues(1)
    }
    fn start_with_queues(queues: u16) -> (Self::Driver, Self);
    fn tx_queues(nic: &mut Self::Driver) -> &mut [impl TxQueue];
    /// With an MTU of 9,000.
    fn start_jumbo() -> (Self::Driver, Self) {
        Self::start()
    }
    /// Sends every frame that is available on a queue, kicked or not.
    fn transmit_from(&mut self, queue: usize) -> Vec<Vec<u8>>;
    fn transmit(&mut self) -> Vec<Vec<u8>> {
        self.transmit_from(0)
    }
    /// Receives a frame, if it has a buffer.
    fn deliver(&mut self, frame: &[u8]) -> bool;
    /// All that tells the device which frames are available.
    fn signals(&self) -> Vec<u8>;
    fn set_link(&mut self, up: bool);
    /// Fails in the way that only a restart by the driver mends.
    fn demand_reset(&mut self);
    /// Writes nonsense where the driver expects a report.
    fn corrupt(&mut self, place: u16, value: u64);
}

/// Runs this module's tests on a [`Fake`].
macro_rules! driver_tests {
    ($fake:ty) => {
        crate::testing::driver_tests!(
            $fake, crate::testing: a_batch_is_invisible_until_its_release,
            an_early_release_is_caught,
            a_full_ring_refuses_and_recovers,
            frames_survive_the_wrap_of_rings_and_counters,
            receiving_keeps_to_its_limit_and_refills,
            sizes_up_to_the_mtu_pass_within_the_memory_budget,
            a_lying_device_causes_no_panic
        );
        crate::testing::driver_tests!(
            $fake, crate::testing::stalls: frames_queued_when_the_link_fails_never_leave,
            a_hung_ring_is_reset_after_a_second,
            a_reset_that_the_host_demands_is_noticed_at_once,
            a_slow_ring_and_a_paused_vm_are_left_alone
        );
        crate::testing::driver_tests!(
            $fake, crate::testing::queues: each_queue_is_released_alone,
            a_stall_of_either_queue_resets_both
        );
        crate::testing::driver_tests!(
            $fake, crate::testing::flood: a_flood_of_three_quarters_of_the_ring_costs_others_nothing,
            reading_in_order_loses_others_frames_to_the_same_flood,
            a_burst_of_half_the_ring_is_not_shed
        );
    };
    ($fake:ty, $module:path: $($name:ident),*) => {
        $(#[test] fn $name() { use $module as tests; tests::$name::<$fake>() })*
    };
}
pub(crate) use driver_tests;

pub(crate) fn frame(number: usize) -> Vec<u8> {
    number.to_le_bytes().into_iter().cycle().take(60 + number % 41).collect()
}

pub(crate) fn stage(nic: &mut impl Nic, frame: &[u8]) -> bool {
    nic.stage(frame.len(), |buffer| buffer.copy_from_slice(frame))
}

pub(crate) fn receive(nic: &mut impl Nic, limit: usize) -> Vec<Vec<u8>> {
    let mut frames = Vec::new();
    let count = nic.receive(limit, |frame| frames.push(frame.to_vec()));
    assert_eq!(count, frames.len());
    frames
}

/// Whether the device ever learns of a frame early, over several laps of the ring and with every
/// other call of the driver made in between.
fn leaks<F: Fake>(after_staging: impl Fn(&mut F::Driver)) -> bool {
    let (mut nic, mut device) = F::start();
    for round in 0..60 {
        let batch: Vec<_> = (0..=round).map(|n| frame(round * 100 + n)).collect();
        let before = device.signals();
        for frame in &batch {
            assert!(stage(&mut nic, frame));
            after_staging(&mut nic);
            assert!(device.deliver(frame) && receive(&mut nic, 1).len() == 1);
            nic.set_multicast(&[]);
            assert!(nic.link_up() && nic.room() > 0);
            if device.signals() != before || !device.transmit().is_empty() {
                return true;
            }
        }
        nic.release();
        assert_eq!(device.transmit(), batch);
    }
    false
}

pub(crate) fn a_batch_is_invisible_until_its_release<F: Fake>() {
    assert!(!leaks::<F>(|_| {}));
}

/// The control: a driver that publishes each frame as it is staged fails the test above.
pub(crate) fn an_early_release_is_caught<F: Fake>() {
    assert!(leaks::<F>(Nic::release));
}

pub(crate) fn a_full_ring_refuses_and_recovers<F: Fake>() {
    let (mut nic, mut device) = F::start();
    let room = nic.room();
    for lap in 0..3 {
        let batch: Vec<_> = (0..room).map(|n| frame(lap * room + n)).collect();
        assert!(batch.iter().all(|frame| stage(&mut nic, frame)));
        nic.release();
        assert_eq!(nic.room(), 0);
        assert_eq!(device.transmit(), batch);
        assert!(!nic.stage(60, |_| panic!("staging took back a buffer")));
        assert_eq!(nic.room(), room);
    }
}

pub(crate) fn frames_survive_the_wrap_of_rings_and_counters<F: Fake>() {
    let (mut nic, mut device) = F::start();
    for first in (0..70_000).step_by(37) {
        let batch: Vec<_> = (first..first + 37).map(frame).collect();
        assert!(batch.iter().all(|frame| stage(&mut nic, frame) && device.deliver(frame)));
        nic.release();
        assert_eq!(device.transmit(), batch);
        assert_eq!(receive(&mut nic, 64), batch);
    }
}

pub(crate) fn receiving_keeps_to_its_limit_and_refills<F: Fake>() {
    let (mut nic, mut device) = F::start();
    for _ in 0..3 {
        let frames: Vec<_> = (0..).map(frame).take_while(|frame| device.deliver(frame)).collect();
        assert!(frames.len() >= 1023);
        assert_eq!(receive(&mut nic, 10), frames[..10]);
        assert_eq!(receive(&mut nic, usize::MAX), frames[10..]);
    }
}

pub(crate) fn sizes_up_to_the_mtu_pass_within_the_memory_budget<F: Fake>() {
    let before = machine::allocated();
    let (mut nic, mut device) = F::start_jumbo();
    assert!(machine::allocated() - before < 8 << 20);
    let jumbo: Vec<_> = (0..20).map(|n| vec![n; 9014]).collect();
    assert!(jumbo.iter().all(|frame| stage(&mut nic, frame) && device.deliver(frame)));
    assert!([0, 13, 9015, usize::MAX].iter().all(|&len| !nic.stage(len, |_| panic!("{len} bytes fit"))));
    nic.release();
    assert_eq!(device.transmit(), jumbo);
    assert_eq!(receive(&mut nic, 64), jumbo);
}

/// A wild access would be a panic too, since `Mapping` checks every one.
pub(crate) fn a_lying_device_causes_no_panic<F: Fake>() {
    let config =
        Config { cases: 8, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    let plausible = (0..4_000u64, 0..1200u64).prop_map(|(high, low)| high << 32 | low);
    let reports = prop::collection::vec((any::<u16>(), prop_oneof![any::<u64>(), plausible]), 5000);
    let outcome = TestRunner::new(config).run(&reports, |reports| {
        let (mut nic, mut device) = F::start();
        let (room, mut received) = (nic.room(), 0);
        for (place, value) in reports {
            device.corrupt(place, value);
            stage(&mut nic, &frame(place.into()));
            if place % 3 == 0 {
                nic.release();
            }
            prop_assert!(nic.room() <= room);
            nic.peek(|head| assert!(head.len() <= 64));
            let frames = receive(&mut nic, 8);
            prop_assert!(frames.iter().all(|frame| (14..=9216).contains(&frame.len())));
            received += frames.len();
        }
        prop_assert!(received > 0, "no report was plausible enough to reach the buffers");
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn probing_names_what_it_found_and_what_it_supports() {
    fn sendable<T: Send>(value: T) -> T {
        value
    }
    let outcome: Result<Device, _> = sendable(probe::<machine::Machine>([0; 6]));
    let message = outcome.err().unwrap().to_string();
    assert!(message.starts_with("no supported NIC: found 8086:100e at 03:00.0;"), "{message}");
    assert!(["virtio-net", "8086:10ca", "8086:1520"].iter().all(|card| message.contains(card)));
}
