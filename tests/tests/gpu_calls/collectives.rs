//! Every collective against the scalar model.

use fanfold::{DataType, Error};
use fanfold_tests::held::Held;
use fanfold_tests::held::Memory::{Buffer, Slice};
use fanfold_tests::model::{Case, FORMS, Form};
use fanfold_tests::ranks::{in_worlds, world, worlds};
use fanfold_tests::trials::{check_drawn_cases, host_memory};
use fanfold_tests::values::{assert_same, numbers, operators, sum_of_numbers};
use futures::future::try_join_all;
use proptest::prelude::*;

use crate::device;

fn device_memory() -> BoxedStrategy<fanfold_tests::held::Memory> {
    (0..2usize, prop_oneof![Just(0), 1..20usize]).prop_map(|(turn, margin)| device(turn, margin)).boxed()
}

pub fn drawn_cases_match_the_model_on_devices() {
    check_drawn_cases([1, 2, 3, 8, 9, 17], 1, 1 << 16, device_memory());
}

pub fn drawn_cases_match_the_model_with_host_and_device_mixed() {
    check_drawn_cases(
        [1, 2, 4, 5, 10],
        2,
        1 << 16,
        prop_oneof![2 => device_memory(), 1 => host_memory()].boxed(),
    );
}

/// Shares, mapped blocks, pinned chunks, and partial sums that go from a GPU to a host rank and back.
pub fn every_type_and_operator_matches_the_model_on_every_path() {
    let (on_device, mixed) =
        (vec![[device(0, 0); 2]], vec![[device(0, 1); 2], [Slice(0); 2], [device(1, 0); 2]]);
    let paths = [
        (3, "shm", Form::AllReduce, &on_device),
        (3, "shm", Form::ReduceScatterV, &on_device),
        (3, "tcp", Form::AllReduceInto, &on_device),
        (9, "shm", Form::AllReduce, &mixed),
    ];
    for (size, placement, form, memory) in paths {
        let comms = world(size, placement);
        for &dtype in DataType::ALL {
            for (turn, op) in operators(dtype).enumerate() {
                let (case, scaled) =
                    (Case::new(form, size, 300, Buffer), (turn + dtype as usize).is_multiple_of(3));
                Case { dtype, op, scaled, memory: memory.clone(), ..case }.check(&comms);
            }
        }
    }
}

pub fn calls_of_many_chunks_match_the_model() {
    let memories =
        [vec![[device(0, 0); 2]], vec![[device(0, 1), Slice(0)], [Buffer, device(1, 0)], [device(1, 3); 2]]];
    for comms in worlds([3]).chain([world(2, "tcp"), world(10, "mixed")]) {
        let world = comms.len();
        for (turn, &form) in FORMS.iter().enumerate() {
            let has_parts =
                !matches!(form, Form::AllReduce | Form::Reduce | Form::Broadcast | Form::CustomShift);
            let count = if has_parts { 1_200_007 / world.pow(2) } else { 2_400_007 / world };
            let (case, memory) =
                (Case::new(form, world, count, Buffer), memories[(turn + world) % 2].clone());
            Case { root: turn % world, scaled: turn % 3 == 0, memory, ..case }.check(&comms);
        }
    }
    // Chunks are far larger when no data leaves the GPUs.
    Case::new(Form::AllToAllV, 2, 2_200_007, device(0, 0)).check(&world(2, "shm"));
    let narrow = Case { dtype: DataType::U8, ..Case::new(Form::AllReduce, 9, 17_000_003, device(0, 0)) };
    narrow.check(&world(9, "shm"));
}

pub fn all_parts_may_be_empty_or_all_but_one() {
    for comms in worlds([1, 3]).chain([world(9, "shm")]) {
        for &form in FORMS {
            let mut case = Case::new(form, comms.len(), 0, device(0, 0));
            case.check(&comms);
            case.counts[comms.len() / 2] = 4000;
            case.check(&comms);
        }
    }
}

pub fn ranks_that_disagree_are_told_so() {
    in_worlds([2, 3], async |comm| {
        for (id, others) in [device(0, 0), Slice(0), Buffer].into_iter().enumerate() {
            let (memory, count) = if comm.rank() == 0 { (device(0, 0), 5000) } else { (others, 5001) };
            let (lane, mut x) = (comm.lane(id as u64), Held::new(memory, &numbers(0, count)));
            let outcome = lane.all_reduce(&mut x.data()).await;
            assert!(matches!(outcome, Err(Error::Mismatch { ranks: [0, _], .. })), "{outcome:?}");
            comm.barrier().await.unwrap();
        }
    });
}

pub fn lanes_may_be_called_in_any_order() {
    const LANES: usize = 12;
    in_worlds([3], async |comm| {
        let count = |id: usize| [7, 3000, 150_000][id % 3];
        let call = async |id: usize| {
            let mut x = Held::new(device(comm.rank(), 0), &numbers(id + comm.rank(), count(id)));
            comm.lane(id as u64).all_reduce(&mut x.data()).await?;
            assert_same(x.values(), &sum_of_numbers(id..id + 3, count(id)));
            Ok::<_, Error>(())
        };
        let stride = [1, 5, 11][comm.rank()];
        try_join_all((0..LANES).map(|turn| call(turn * stride % LANES))).await.unwrap();
    });
}
