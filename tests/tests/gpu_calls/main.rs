//! Collectives and messages on device memory.
//!
//! Each check runs on the stand-in driver, and as an ignored test on the machine's own:
//! `cargo test --test gpu_calls -- --ignored`. Those in `faults` and `paths` need the stand-in's controls.

mod abandoned;
mod collectives;
mod faults;
mod messages;
mod paths;
mod processes;

use fanfold::Gpu;
use fanfold_tests::held::Memory;

macro_rules! on_any_driver {
    ($($module:ident::$check:ident)*) => {
        mod stand_in {$(
            #[test]
            fn $check() {
                fanfold_tests::driver::load();
                crate::$module::$check();
            }
        )*}

        mod hardware {$(
            #[test]
            #[ignore = "needs a GPU"]
            fn $check() {
                fanfold::Gpu::open(0).unwrap();
                crate::$module::$check();
            }
        )*}
    };
}

on_any_driver! {
    collectives::drawn_cases_match_the_model_on_devices
    collectives::drawn_cases_match_the_model_with_host_and_device_mixed
    collectives::every_type_and_operator_matches_the_model_on_every_path
    collectives::calls_of_many_chunks_match_the_model
    collectives::all_parts_may_be_empty_or_all_but_one
    collectives::ranks_that_disagree_are_told_so
    collectives::lanes_may_be_called_in_any_order
    messages::messages_of_every_size_go_between_all_kinds_of_memory
    messages::a_small_send_needs_no_receive_and_frees_its_buffer
    messages::a_message_that_does_not_fit_stays_to_be_received
    abandoned::an_abandoned_collective_gives_nobody_a_wrong_result
    abandoned::an_abandoned_send_delivers_all_or_nothing
    abandoned::an_abandoned_receive_loses_nothing
    abandoned::receives_that_are_all_dropped_after_one_poll_still_get_the_message
    processes::every_call_works_between_processes
    processes::processes_that_drop_calls_never_cause_a_wrong_result
    processes::a_killed_peer_is_named_and_the_gpu_goes_on
}

/// Memory on the first two GPUs in turn, or on the only one.
fn device(turn: usize, margin: usize) -> Memory {
    Memory::Device { gpu: turn % Gpu::count().min(2), margin }
}
