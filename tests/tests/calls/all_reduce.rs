//! All-reduce against the scalar reference, bit for bit, and the barrier.

use std::sync::atomic::{AtomicUsize, Ordering};

use fanfold::{DataType, HostBuffer, ReduceOp, bf16};
use fanfold_tests::held::Memory::{self, Buffer, Range, Slice};
use fanfold_tests::model::{Case, Form};
use fanfold_tests::ranks::{each, in_worlds, transports, world, worlds};
use fanfold_tests::values::{PERIOD, cycle, numbers, operators};

const FORMS: [Form; 2] = [Form::AllReduce, Form::AllReduceInto];

#[test]
fn every_type_and_operator_matches_the_reference() {
    for comms in worlds([1, 2, 5]) {
        for &dtype in DataType::ALL {
            for op in operators(dtype) {
                for (form, count, memory) in [(FORMS[0], 70, Slice(0)), (FORMS[1], 5000, Buffer)] {
                    Case { dtype, op, ..Case::new(form, comms.len(), count, memory) }.check(&comms);
                }
            }
        }
    }
}

/// The inputs repeat, so every size and offset must also give the same bits as every other.
#[test]
fn every_world_combines_in_tree_order_at_every_size() {
    for comms in worlds((1..=9).chain([12, 16, 17, 20])) {
        let world = comms.len();
        let counts = [0, 1, world - 1, world + 1, 1000, 20_011, 1_000_003 / world.max(4)];
        for (turn, count) in counts.into_iter().enumerate() {
            for (dtype, op) in [(DataType::F32, ReduceOp::Sum), (DataType::Bf16, ReduceOp::Avg)] {
                let memory = [Slice(1), Buffer, Range(3)][(turn + world + dtype.size()) % 3];
                Case { dtype, op, ..Case::new(FORMS[turn % 2], world, count, memory) }.check(&comms);
            }
        }
    }
}

/// Inline payloads, zero-copy, slots, chunks and budgets all change over at a power of two.
#[test]
fn sizes_around_every_power_of_two_are_right() {
    for comms in worlds([2, 3]) {
        for power in 3..=if comms.len() == 2 { 23 } else { 21 } {
            for (turn, bytes) in [(1 << power) - 1, 1 << power, (1 << power) + 1].into_iter().enumerate() {
                for memory in [Slice(0), Buffer] {
                    let case = Case::new(FORMS[(turn + power) % 2], comms.len(), bytes, memory);
                    Case { dtype: DataType::U8, ..case }.check(&comms);
                }
            }
        }
    }
}

/// A small or mapped call scales where the data lies, in several polls if it is large.
#[test]
fn a_rank_scales_each_element_once_at_any_size() {
    for comms in worlds([2, 3]) {
        for count in [3, 5000, 200_003] {
            for memory in [[Slice(1); 2], [Buffer; 2], [Range(3), Slice(0)], [Slice(0), Buffer]] {
                let case = Case::new(Form::AllReduce, comms.len(), count, Buffer);
                Case { scaled: true, memory: memory.map(|own| [own; 2]).into(), ..case }.check(&comms);
            }
        }
    }
}

#[test]
fn a_refused_call_does_not_scale_its_data() {
    in_worlds([2], async |comm| {
        let mut x = [1.5f32];
        comm.all_reduce(&mut x).scale(2.0).op(ReduceOp::BitAnd).await.unwrap_err();
        assert_eq!(x, [1.5]);
    });
}

#[test]
fn ranks_may_mix_kinds_of_memory_at_any_offset() {
    const KINDS: [Memory; 5] = [Slice(0), Slice(7), Buffer, Range(1), Range(33)];
    for comms in worlds([2, 3]) {
        for (first, second) in KINDS.into_iter().flat_map(|first| KINDS.map(|second| (first, second))) {
            for (dtype, count) in [(DataType::F8E4M3, 3001), (DataType::F64, 20_001)] {
                for (form, memory) in
                    FORMS.into_iter().zip([[[first; 2], [second; 2]], [[first, second], [second; 2]]])
                {
                    Case { dtype, memory: memory.into(), ..Case::new(form, comms.len(), count, first) }
                        .check(&comms);
                }
            }
        }
    }
}

#[test]
fn results_known_by_hand() {
    in_worlds([5], async |comm| {
        // In rank order as a tree this is 1. From left to right it would be 2.
        let mut x = [[1e8f32, 1.0, -1e8, 1.0, 1.0][comm.rank()]];
        comm.all_reduce(&mut x).await.unwrap();
        assert_eq!(x, [1.0]);

        // Each 1 would be lost if sums were rounded on the way.
        let mut x = vec![bf16::from_f32([256.0, 1.0, 0.0, 1.0, 0.0][comm.rank()])];
        comm.all_reduce(&mut x).await.unwrap();
        assert_eq!(x[0].to_f32(), 258.0);

        let mut x =
            HostBuffer::from_slice(&[100i8, -(comm.rank() as i8) - 3 / (comm.rank() as i8 + 1)]).unwrap();
        comm.all_reduce(&mut x).op(ReduceOp::Avg).await.unwrap();
        assert_eq!(x[..], [-12 / 5, -15 / 5]);

        let mut x = [2.0f64];
        comm.all_reduce(&mut x).scale(comm.rank() as f64).await.unwrap();
        assert_eq!(x, [20.0]);
    });
}

#[test]
fn a_buffer_stays_where_it_is_through_calls_that_finish() {
    in_worlds([2, 3], async |comm| {
        let mut x = HostBuffer::from_slice(&numbers(comm.rank(), 100_000)).unwrap();
        let address = x.as_ptr();
        for root in 0..comm.world_size() {
            comm.all_reduce(&mut x).await.unwrap();
            assert_eq!(x.as_mut_ptr().cast_const(), address);
            comm.broadcast(&mut x, root).await.unwrap();
            assert_eq!(x.as_mut_ptr().cast_const(), address);
        }
    });
}

#[test]
fn nobody_leaves_a_barrier_before_all_have_entered() {
    for comms in worlds([1, 2, 3, 8, 9, 13, 20]) {
        let entered = AtomicUsize::new(0);
        each(comms, async |comm| {
            let world = comm.world_size();
            for round in 0..world {
                if comm.rank() == round {
                    std::thread::sleep(std::time::Duration::from_millis(2));
                }
                entered.fetch_add(1, Ordering::SeqCst);
                comm.barrier().await.unwrap();
                assert!(entered.load(Ordering::SeqCst) >= (round + 1) * world);
            }
        });
    }
}

#[test]
#[ignore = "needs 9 GB of memory"]
fn more_elements_than_32_bits_count() {
    const COUNT: usize = (1 << 32) + 1001;
    let block =
        |factor: usize| cycle(&(0..PERIOD).map(|at| (at * factor) as u8).collect::<Vec<_>>(), PERIOD << 12);
    let reduce = |comm: &fanfold::Communicator, x: &mut dyn Both| {
        let (own, sum) = (block(comm.rank() + 1), block(3));
        x.chunks_mut(own.len()).for_each(|chunk| chunk.copy_from_slice(&own[..chunk.len()]));
        comm.with_timeout(std::time::Duration::from_secs(600)).all_reduce(x).wait().unwrap();
        assert!(x.len() == COUNT && x.chunks(sum.len()).all(|chunk| *chunk == sum[..chunk.len()]));
    };
    for transport in transports() {
        each(world(2, transport), async |comm| reduce(&comm, &mut vec![0; COUNT]));
        each(world(2, transport), async |comm| reduce(&comm, &mut HostBuffer::zeroed(COUNT).unwrap()));
    }

    trait Both: fanfold::DataMut<u8> + std::ops::DerefMut<Target = [u8]> {}
    impl Both for Vec<u8> {}
    impl Both for HostBuffer<u8> {}
}
