//! A card with two transmit queues.

use super::{Fake, frame, receive};
use crate::{Nic, Reset, ResetCause, TxQueue};

const MILLISECOND: u64 = 1_000_000;

fn stage<F: Fake>(nic: &mut F::Driver, queue: usize, frame: &[u8]) -> bool {
    let (head, tail) = frame.split_at(frame.len() / 3);
    F::tx_queues(nic)[queue].stage_parts(&[head, &[], tail])
}

/// Over several laps of the rings.
fn assert_independent<F: Fake>(nic: &mut F::Driver, device: &mut F) {
    for round in 0..60 {
        let batches =
            [0, 1].map(|queue| (0..round + queue).map(|n| frame(2 * n + queue)).collect::<Vec<_>>());
        for (queue, batch) in batches.iter().enumerate() {
            assert!(F::tx_queues(nic)[queue].room() >= 256);
            assert!(batch.iter().all(|frame| stage::<F>(nic, queue, frame)));
        }
        for queue in [round % 2, 1 - round % 2] {
            F::tx_queues(nic)[queue].release();
            assert!(device.transmit_from(1 - queue).is_empty());
            assert_eq!(device.transmit_from(queue), batches[queue]);
        }
        assert!(device.deliver(&frame(round)) && receive(nic, 8) == [frame(round)]);
    }
}

pub(crate) fn each_queue_is_released_alone<F: Fake>() {
    let (mut nic, mut device) = F::start_with_queues(2);
    assert_independent(&mut nic, &mut device);
}

/// The other queue keeps moving, and holds one frame whenever the driver looks.
pub(crate) fn a_stall_of_either_queue_resets_both<F: Fake>() {
    let (mut nic, mut device) = F::start_with_queues(2);
    for (stalled, cause) in
        [0, 1].into_iter().flat_map(|n| [(n, ResetCause::Hung), (n, ResetCause::LinkLost)])
    {
        device.set_link(cause != ResetCause::LinkLost);
        let (epochs, reset) = (1..200)
            .find_map(|epoch| {
                device.transmit_from(1 - stalled);
                for queue in [0, 1] {
                    assert!(stage::<F>(&mut nic, queue, &frame(0)));
                    F::tx_queues(&mut nic)[queue].release();
                }
                Some(epoch).zip(nic.watch(epoch as u64 * 10 * MILLISECOND))
            })
            .expect("the ring stayed stalled");
        assert_eq!(reset, Reset { cause, dropped: epochs + 1 });
        assert!([0, 1].into_iter().all(|queue| !stage::<F>(&mut nic, queue, &frame(0))));

        device.set_link(true);
        let is_silent =
            |device: &mut F| device.transmit_from(0).is_empty() && device.transmit_from(1).is_empty();
        assert!(is_silent(&mut device) && nic.link_up() && is_silent(&mut device));
        assert_independent(&mut nic, &mut device);
    }
}
