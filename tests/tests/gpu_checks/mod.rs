//! Checks that hold on any driver. They run on the stand-in, and on real hardware when asked.

pub mod arithmetic;
pub mod buffers;

use bytemuck::cast_slice;
use fanfold_actors::gpu::{DeviceRegion, DeviceStorage, GpuActor};
use fanfold_core::Element;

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

pub fn upload<T: Element>(gpu: &GpuActor, values: &[T]) -> DeviceRegion {
    let bytes = cast_slice(values);
    DeviceStorage::from_bytes(gpu, bytes).unwrap().region_mut(0..bytes.len()).unwrap()
}

pub fn download<T: Element>(region: &DeviceRegion) -> Vec<T> {
    let mut values = vec![T::zeroed(); region.len_bytes() / size_of::<T>()];
    region.read(bytemuck::cast_slice_mut(&mut values)).unwrap();
    values
}

#[track_caller]
pub fn assert_fails<T>(outcome: fanfold_core::Result<T>, words: &str) {
    let message = outcome.err().expect("it should fail").to_string();
    assert!(message.contains(words), "{message:?} does not mention {words:?}");
}
