//! Checks that hold on any driver. They run on the stand-in, and on real hardware when asked.

pub mod arithmetic;
pub mod buffers;
pub mod cuda;
pub mod messages;
pub mod model;
pub mod streams;

use std::ops::Range;

use bytemuck::cast_slice;
use fanfold_actors::gpu::{Completion, DeviceRegion, DeviceStorage, GpuActor, Operand, Reduce};
use fanfold_core::{DataType, Element, ReduceOp, Result, Width};

/// Declares a test for every check, each with the attribute, and each starting with `$prepare`.
#[macro_export]
macro_rules! gpu_checks {
    (#[$attribute:meta] $prepare:expr) => {
        $crate::gpu_checks!(@each #[$attribute] $prepare;
            arithmetic::every_type_and_operator_matches_the_reference
            arithmetic::every_world_combines_in_tree_order
            arithmetic::narrow_types_match_on_every_value
            arithmetic::any_offset_and_count_works_in_place_or_not
            arithmetic::a_block_larger_than_the_grid_is_covered
            arithmetic::ranks_on_two_gpus_reduce
            arithmetic::bad_reductions_are_refused
            buffers::buffers_and_ranges_copy_both_ways
            buffers::bad_requests_are_errors
            buffers::a_token_lasts_as_long_as_its_loan
            buffers::a_buffer_moves_only_while_a_borrower_could_interfere
            cuda::cudarc_slices_and_views_are_reduced
            cuda::cudarc_graphs_replay_on_new_values
            cuda::cudarc_graphs_replay_between_processes_or_say_why_not
            cuda::cudarc_per_thread_streams_keep_their_order_across_threads
            cuda::cudarc_streams_must_differ_between_ranks
            cuda::cudarc_uses_device_buffers_directly
            messages::messages_go_round_a_ring_of_streams
            messages::messages_and_collectives_keep_out_of_each_others_way
            messages::a_send_and_a_receive_in_one_call_do_not_wait_for_each_other
            messages::a_pipeline_goes_on_when_its_first_stage_has_closed
            messages::ends_of_a_message_that_disagree_are_told_so
            messages::a_receive_ends_when_its_sender_gives_up_or_never_calls
            messages::parts_of_any_lengths_on_a_stream_match_the_model
            messages::a_collective_does_not_take_an_earlier_message_for_a_part
            messages::ranks_that_disagree_on_parts_on_a_stream_are_told_so
            streams::every_call_on_a_stream_matches_the_model
            streams::every_type_and_operator_on_a_stream_matches_the_reference
            streams::calls_on_a_stream_of_many_rounds_match_the_model
            streams::processes_call_on_their_streams
            streams::ranks_that_disagree_on_a_stream_are_told_so
            streams::a_rank_that_never_calls_on_its_stream_is_named
            streams::a_rank_that_gives_up_frees_every_stream
            streams::calls_on_a_stream_outlive_their_communicator
        );
    };
    (@each #[$attribute:meta] $prepare:expr; $($module:ident::$check:ident)*) => {$(
        #[test]
        #[$attribute]
        fn $check() {
            $prepare;
            gpu_checks::$module::$check();
        }
    )*};
}

/// Combines `elements` of every input into every output, on the actor of `outputs[rank]`.
pub fn reduce(
    dtype: DataType,
    op: ReduceOp,
    rank: usize,
    elements: Range<usize>,
    inputs: &[DeviceRegion],
    outputs: &[DeviceRegion],
) -> Result<Completion> {
    let rest =
        |region: &DeviceRegion| region.part(elements.start * dtype.size()..region.len_bytes()).unwrap();
    let sources: &Vec<_> = &inputs.iter().map(rest).map(Operand::from).collect();
    let (targets, world, count): (&Vec<_>, _, _) =
        (&outputs.iter().map(rest).collect(), inputs.len(), elements.len());
    outputs[rank].gpu().reduce(&Reduce { dtype, op, world, count, sources, targets, width: Width::Element })
}

pub fn upload<T: Element>(gpu: &GpuActor, values: &[T]) -> DeviceRegion {
    let bytes = cast_slice(values);
    DeviceStorage::from_bytes(gpu, bytes).unwrap().region_mut(0..bytes.len()).unwrap()
}

pub fn download<T: Element>(region: &DeviceRegion) -> Vec<T> {
    let mut values = vec![T::zeroed(); region.len_bytes() / size_of::<T>()];
    region.read(bytemuck::cast_slice_mut(&mut values)).unwrap();
    values
}
