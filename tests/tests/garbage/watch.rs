//! Counts what this thread allocates, and its panics, which an actor's supervisor would hide.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

use fanfold_tests::heap::Counting;

thread_local!(static PANICKED: Cell<bool> = const { Cell::new(false) });

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The most bytes that `work` held at once, or `None` if anything on this thread panicked meanwhile.
pub fn peak_bytes(work: impl FnOnce()) -> Option<usize> {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let usual = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            PANICKED.set(true);
            usual(panic);
        }));
    });
    let peak = ALLOCATOR.peak_bytes(|| drop(panic::catch_unwind(AssertUnwindSafe(work))));
    (!PANICKED.take()).then_some(peak)
}
