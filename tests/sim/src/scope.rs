//! Whose code is running: the shaper's, which ships, or the simulator's.

use std::cell::Cell;

thread_local!(static IN_LOOP: Cell<bool> = const { Cell::new(false) });

/// Whether this thread is in a shaper's epoch loop, and not in the simulated machine below it. An allocator can ask.
pub fn is_in_epoch_loop() -> bool {
    IN_LOOP.get()
}

/// Runs some code as a part of the loop, or as a part of the machine.
pub(crate) fn run<T>(in_loop: bool, code: impl FnOnce() -> T) -> T {
    let before = IN_LOOP.replace(in_loop);
    let result = code();
    IN_LOOP.set(before);
    result
}
