//! The kernel against the reference, bit for bit.

use bytemuck::cast_slice;
use fanfold_actors::gpu::{DeviceRegion, DeviceStorage, GpuActor};
use fanfold_core::reduce::reference;
use fanfold_core::{DataType, Element, F8E4M3, F8E5M2, ReduceOp, bf16, f16, with_element};
use fanfold_gpu::kernel::MAX_OPERANDS;
use fanfold_tests::assert_fails;
use fanfold_tests::values::{draw, from_bits, operators};
use futures::executor::block_on;

use super::{download, reduce, upload};

/// Every rank reduces its own block, as in an all-reduce.
fn run<T: Element>(op: ReduceOp, inputs: &[DeviceRegion], outputs: &[DeviceRegion]) {
    let (world, count) = (inputs.len(), inputs[0].len_bytes() / size_of::<T>());
    let block = |rank| count * rank / world..count * (rank + 1) / world;
    let launch = |rank| reduce(T::TYPE, op, rank, block(rank), inputs, outputs).unwrap();
    block_on(futures::future::try_join_all((0..world).map(launch))).unwrap();
}

fn assert_reduced<T: Element>(op: ReduceOp, values: &[Vec<T>], outputs: &[DeviceRegion]) {
    let results: Vec<Vec<T>> = outputs.iter().map(download).collect();
    for (position, &got) in results[0].iter().enumerate() {
        let column: Vec<T> = values.iter().map(|rank| rank[position]).collect();
        let expected = reference::reduce(op, &column);
        assert!(
            reference::same_bits(got, expected),
            "{} {op:?} of {column:?}: {got:?}, not {expected:?}",
            T::TYPE
        );
    }
    assert!(results.iter().all(|result| cast_slice::<T, u8>(result) == cast_slice::<T, u8>(&results[0])));
}

/// Deals the ranks out over `gpus`, and reduces in place.
fn check<T: Element>(gpus: &[GpuActor], op: ReduceOp, values: &[Vec<T>]) {
    let regions: Vec<_> = values.iter().zip(gpus.iter().cycle()).map(|(own, gpu)| upload(gpu, own)).collect();
    run::<T>(op, &regions, &regions);
    assert_reduced(op, values, &regions);
}

fn streams(ordinals: [usize; 2]) -> [GpuActor; 2] {
    ordinals.map(|ordinal| GpuActor::open(ordinal).unwrap())
}

pub fn every_type_and_operator_matches_the_reference() {
    let gpus = streams([0, 0]);
    for &dtype in DataType::ALL {
        for world in [1, 2, 3, 4, 7, 13] {
            with_element!(dtype, T => {
                let values = draw::<T>(world, 523);
                operators(dtype).for_each(|op| check(&gpus, op, &values));
            });
        }
    }
}

pub fn every_world_combines_in_tree_order() {
    let gpus = streams([0, 0]);
    for world in 1..=MAX_OPERANDS {
        check(&gpus, ReduceOp::Sum, &draw::<f32>(world, 100 + 6 * world));
    }
    for &dtype in DataType::ALL {
        with_element!(dtype, T => check(&gpus, ReduceOp::Avg, &draw::<T>(MAX_OPERANDS, 17 * MAX_OPERANDS)));
    }
}

pub fn narrow_types_match_on_every_value() {
    fn sweep<T: Element>(ops: &[ReduceOp], partner: fn(u64) -> u64) {
        let values = [(|bits| bits) as fn(u64) -> u64, partner]
            .map(|bits| (0..1 << 16).map(|position| from_bits(bits(position))).collect::<Vec<T>>());
        let gpus = streams([0, 0]);
        ops.iter().for_each(|&op| check(&gpus, op, &values));
    }
    // Every pair of 8-bit floats, and every 16-bit float with a value near it.
    let ops = [ReduceOp::Sum, ReduceOp::Prod, ReduceOp::Avg, ReduceOp::Min, ReduceOp::Max];
    sweep::<F8E4M3>(&ops, |bits| bits >> 8);
    sweep::<F8E5M2>(&ops, |bits| bits >> 8);
    sweep::<f16>(&ops[..3], |bits| bits + bits % 2039);
    sweep::<bf16>(&ops[..3], |bits| bits + bits % 251);
}

pub fn any_offset_and_count_works_in_place_or_not() {
    fn sweep<T: Element>() {
        const GUARD: u8 = 0x5a;
        let (gpu, size) = (GpuActor::open(0).unwrap(), size_of::<T>());
        // The offsets of two inputs and two outputs, in elements.
        let placements = [[0; 4], [1; 4], [15; 4], [3, 19, 35, 3], [0, 1, 0, 0], [2, 2, 2, 5]];
        for (offsets, count) in placements.into_iter().flat_map(|at| [0, 1, 2, 16, 33, 101].map(|n| (at, n)))
        {
            let values = draw::<T>(2, count);
            let len = (count + 64) * size;
            let bytes = offsets.map(|offset| offset * size..(offset + count) * size);
            let mut storage = offsets.map(|_| DeviceStorage::from_bytes(&gpu, &vec![GUARD; len]).unwrap());
            let regions = [0, 1, 2, 3].map(|i| storage[i].region_mut(bytes[i].clone()).unwrap());
            let (inputs, outputs) = regions.split_at(2);
            inputs.iter().zip(&values).for_each(|(input, own)| input.write(cast_slice(own)).unwrap());

            // The second round is right only if the first left the inputs alone.
            for outputs in [outputs, inputs] {
                run::<T>(ReduceOp::Sum, inputs, outputs);
                assert_reduced(ReduceOp::Sum, &values, outputs);
            }
            for (storage, bytes) in storage.iter().zip(bytes) {
                let mut around = download::<u8>(&storage.region(0..len).unwrap());
                around.drain(bytes);
                assert!(around.iter().all(|&byte| byte == GUARD), "{offsets:?}, {count}");
            }
        }
    }
    sweep::<u8>();
    sweep::<bf16>();
    sweep::<f32>();
    sweep::<i64>();
}

pub fn a_block_larger_than_the_grid_is_covered() {
    let gpu = GpuActor::open(0).unwrap();
    // A grid has 8192 threads for each multiprocessor, and a thread takes two of these at a time.
    let count = if gpu.device().name().starts_with("Stand-in") { 400_001 } else { 8_000_001 };
    let values: Vec<u64> = (0..count as u64).collect();
    let regions = [upload(&gpu, &values), upload(&gpu, &values)];
    block_on(reduce(DataType::U64, ReduceOp::Sum, 0, 0..count, &regions, &regions).unwrap()).unwrap();
    assert!(download::<u64>(&regions[1]).into_iter().eq(values.iter().map(|value| 2 * value)));
}

pub fn ranks_on_two_gpus_reduce() {
    check(&streams([0, 1]), ReduceOp::Sum, &draw::<bf16>(5, 1001));
}

pub fn bad_reductions_are_refused() {
    let gpu = GpuActor::open(0).unwrap();
    let mut storage = DeviceStorage::zeroed(&gpu, 16).unwrap();
    let whole = [storage.region_mut(0..16).unwrap()];
    let sum = |rank, elements, inputs: &[_], outputs: &[_]| {
        reduce(DataType::F32, ReduceOp::Sum, rank, elements, inputs, outputs)
    };
    assert_fails(sum(0, 2..5, &whole, &whole), "0..3 is not inside");
    assert_fails(sum(0, 0..usize::MAX, &whole, &whole), "is not inside");
    assert_fails(sum(0, 0..4, &[], &whole), "1 to 64 sources");
    assert_fails(sum(0, 0..4, &whole, &[storage.region(0..16).unwrap()]), "writable");
    assert_fails(sum(0, 0..1, &[storage.region(1..16).unwrap()], &whole), "not aligned for f32");
    let crowd = vec![whole[0].clone(); MAX_OPERANDS + 1];
    assert_fails(sum(0, 0..4, &crowd, &crowd), "1 to 64 sources and targets");
    assert_fails(reduce(DataType::F32, ReduceOp::BitOr, 0, 0..4, &whole, &whole), "bitwise");
}
