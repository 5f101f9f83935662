//! The GPU checks on the machine's own driver: `cargo test --test gpu_hardware -- --ignored`.
//! Add `--test-threads=1`, with a single GPU `--skip two_gpus`, and on AMD `--skip cuda`.

mod gpu_checks;

use fanfold::{DeviceBuffer, ReduceOp};

gpu_checks!(
    #[ignore = "needs a GPU"]
    fanfold::Gpu::open(0).unwrap()
);

#[test]
#[ignore = "needs a GPU with 9 GiB free"]
fn kernels_count_past_32_bits() {
    const FAR: usize = 1 << 32;
    let ranks = gpu_checks::streams::ranks(2, gpu_checks::streams::Route::OneGpu);
    // An offset of 1 between the ranks rules vectors out.
    for offset in [0, 1] {
        let mut buffers = [0, 1].map(|rank| DeviceBuffer::<u8>::zeroed(&ranks[rank].gpu, FAR + 64).unwrap());
        let starts = [0, offset];
        for (x, start) in buffers.iter_mut().zip(starts) {
            x.range_mut(start + FAR..=start + FAR).unwrap().copy_from_slice(&[3]).unwrap();
        }
        for ((rank, x), start) in ranks.iter().zip(&mut buffers).zip(starts) {
            rank.ordered
                .all_reduce(&mut x.range_mut(start..start + FAR + 32).unwrap(), ReduceOp::Sum)
                .unwrap();
        }
        assert_eq!(buffers[0].range(FAR - 1..FAR + 2).unwrap().to_vec().unwrap(), [0, 6, 0]);
    }
}
