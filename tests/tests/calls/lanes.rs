//! The order of calls in a lane, and the independence of lanes.

use fanfold::HostBuffer;
use fanfold_tests::held::Memory::{Buffer, Slice};
use fanfold_tests::model::{Case, FORMS, Form, Side};
use fanfold_tests::polling::{Polled, poll_all, until};
use fanfold_tests::ranks::{assert_works, in_worlds, lanes, run, worlds};
use fanfold_tests::values::{assert_same, numbers, sum_of_numbers};
use futures::TryStreamExt;
use futures::future::try_join_all;
use futures::stream::FuturesUnordered;

#[test]
fn calls_match_in_the_order_they_were_made_not_polled() {
    in_worlds([2, 3, 9], async |comm| {
        let world = comm.world_size();
        for count in [1, 50_000] {
            let mut all = [0, 1, 2].map(|call| numbers(call * world + comm.rank(), count));
            let mut calls: Vec<_> = all.iter_mut().map(|x| comm.all_reduce(x)).collect();
            calls.rotate_left(comm.rank() % 3);
            try_join_all(calls).await.unwrap();
            for (call, x) in all.iter().enumerate() {
                assert_same(x, &sum_of_numbers(call * world..(call + 1) * world, count));
            }
        }
    });
}

#[test]
fn a_later_call_may_be_awaited_to_its_end_first() {
    in_worlds([2, 9], async |comm| {
        let (mut first, mut second) = ([1u8], [2u8]);
        let clone = comm.clone();
        let (earlier, later) = (comm.all_reduce(&mut first), clone.all_reduce(&mut second));
        later.await.unwrap();
        earlier.await.unwrap();
        assert_eq!([first[0], second[0]], [1, 2].map(|value| value * comm.world_size() as u8));
    });
}

#[test]
fn calls_of_every_form_may_be_joined_in_one_lane() {
    for comms in worlds([2, 3, 10]) {
        let world = comms.len();
        let sizes = [(3, Slice(0)), (120_000 / world.pow(2), Buffer), (120_000 / world.pow(2), Slice(0))];
        let cases =
            FORMS.iter().flat_map(|&form| sizes.map(|(count, memory)| Case::new(form, world, count, memory)));
        let mut sides: Vec<_> = cases.flat_map(|case| case.sides::<f32>(&comms)).collect();
        let mut arguments: Vec<_> = sides.iter_mut().map(Side::arguments).collect();
        let calls =
            arguments.iter_mut().zip(comms.iter().cycle()).map(|(arguments, comm)| arguments.call(comm));
        let mut calls: Vec<_> = calls.enumerate().collect();
        calls.sort_by_key(|(position, _)| position * 7919 % 1009);
        run(try_join_all(calls.into_iter().map(|(_, call)| call))).unwrap();
        drop(arguments);
        sides.iter().for_each(Side::assert_is_right);
    }
}

#[test]
fn ten_thousand_lanes_finish_whatever_order_each_rank_starts_them_in() {
    const LANES: u64 = 10_000;
    in_worlds([3], async |comm| {
        let stride = [1, LANES - 1, 3571][comm.rank()];
        let request = async |id: u64| {
            let (lane, mut x) = (comm.lane(id.wrapping_mul(0x9e37_79b9_7f4a_7c15)), [id]);
            lane.all_reduce(&mut x).await.map(|()| assert_eq!(x, [3 * id]))
        };
        let requests: FuturesUnordered<_> = (0..LANES).map(|turn| request(turn * stride % LANES)).collect();
        requests.try_collect::<()>().await.unwrap();
    });
}

#[test]
fn bulk_calls_in_different_orders_finish_though_they_exceed_the_budget() {
    in_worlds([2, 3], async |comm| {
        let world = comm.world_size();
        let request = async |id: usize| {
            let (lane, own) = (comm.lane(id as u64), numbers(id * world + comm.rank(), 150_000));
            let mut x = HostBuffer::from_slice(&own).unwrap();
            match id % 2 {
                0 => lane.all_reduce(&mut x[..]).await?,
                _ => lane.all_reduce_into(&own, &mut x).await?,
            }
            assert_same(&x, &sum_of_numbers(id * world..(id + 1) * world, own.len()));
            Ok::<_, fanfold::Error>(())
        };
        try_join_all((0..32).map(|turn| request(turn * [1, 31, 13][comm.rank()] % 32))).await.unwrap();
    });
}

#[test]
fn the_main_lane_and_the_numbered_ones_are_all_different() {
    in_worlds([2], async |comm| {
        let mut lanes =
            [(comm.clone(), [1]), (comm.lane(0), [2]), (comm.lane(u64::MAX), [3]), (comm.lane(1 << 32), [4])];
        lanes.rotate_left(comm.rank());
        try_join_all(lanes.iter_mut().map(|(lane, x)| lane.all_reduce(x))).await.unwrap();
        lanes.rotate_right(comm.rank());
        assert_eq!(lanes.map(|(_, x)| x[0]), [2u8, 4, 6, 8]);
    });
}

#[test]
fn a_bulk_call_that_is_no_longer_polled_blocks_no_other() {
    for comms in worlds([2, 3]) {
        for (form, memory) in
            [(Form::AllReduce, Slice(0)), (Form::AllReduce, Buffer), (Form::Broadcast, Buffer)]
        {
            let lanes = lanes(&comms, 1);
            let mut sides = Case::new(form, comms.len(), 2_500_000, memory).sides::<f32>(&lanes);
            let mut arguments: Vec<_> = sides.iter_mut().map(Side::arguments).collect();
            let mut calls: Vec<_> = arguments
                .iter_mut()
                .zip(&lanes)
                .map(|(arguments, lane)| Polled::new(arguments.call(lane)))
                .collect();
            // Rank 0 has not polled at first, and later it has stopped.
            for _ in 0..2 {
                (0..100).for_each(|_| assert!(!poll_all(&mut calls[1..])));
                assert_works(&comms);
                Case::new(Form::AllGather, comms.len(), 100_000, memory).check(&comms);
                assert!(!calls[0].poll());
            }
            until(|| poll_all(&mut calls));
            assert!(calls.into_iter().all(|call| call.output == Some(Ok(()))));
            drop(arguments);
            sides.iter().for_each(Side::assert_is_right);
        }
    }
}

#[test]
fn a_small_call_overtakes_a_bulk_one() {
    for comms in worlds([2]) {
        let (lanes, mut data) = (lanes(&comms, 1), [(); 2].map(|()| vec![0u8; 32 << 20]));
        let mut bulk: Vec<_> =
            lanes.iter().zip(&mut data).map(|(lane, x)| Polled::new(lane.all_reduce(x))).collect();
        (0..3).for_each(|_| assert!(!poll_all(&mut bulk)));
        let mut small: Vec<_> = comms.iter().map(|comm| Polled::new(comm.barrier())).collect();
        until(|| {
            assert!(!poll_all(&mut bulk));
            poll_all(&mut small)
        });
        assert!(small.iter().all(|call| call.output == Some(Ok(()))));
    }
}
