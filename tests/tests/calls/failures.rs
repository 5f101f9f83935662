//! Mismatches, bad arguments and deadlines: what they say, and what they close.

use std::time::Duration;

use fanfold::{Communicator, Error, HostBuffer, ReduceOp, Result};
use fanfold_tests::assert_fails;
use fanfold_tests::held::Memory::{Buffer, Slice};
use fanfold_tests::model::{Case, FORMS, Form, Side};
use fanfold_tests::polling::{Fate, Polled, poll_all, until};
use fanfold_tests::ranks::{assert_works, each, in_worlds, lanes, run, together, worlds};
use futures::future::join_all;

/// Every rank makes the `usual` call, except that rank `odd` makes the `other`.
fn disagree(comms: &[Communicator], usual: &Case, odd: usize, other: &Case) -> Vec<Result<()>> {
    let mut sides = usual.sides::<f32>(comms);
    sides[odd] = other.sides(comms).swap_remove(odd);
    let mut arguments: Vec<_> = sides.iter_mut().map(Side::arguments).collect();
    run(join_all(arguments.iter_mut().zip(comms).map(|(arguments, comm)| arguments.call(comm))))
}

#[track_caller]
fn assert_mismatch(outcomes: Vec<Result<()>>, odd: usize, words: [&str; 2]) {
    for outcome in outcomes {
        assert_fails(outcome.clone(), &format!("rank {odd} called {}", words[1]));
        assert!(matches!(assert_fails(outcome, words[0]), Error::Mismatch { .. }));
    }
}

/// Asserts that the lane is closed for the reason in `words`, and that this is true of no other.
#[track_caller]
fn assert_only_closed(comms: &[Communicator], lanes: &[Communicator], words: &str) {
    together(lanes, async |lane| assert_fails(lane.barrier().await, words));
    assert_works(comms);
}

#[test]
fn a_mismatch_in_any_field_shows_both_calls_on_every_rank() {
    for comms in worlds([2, 3, 9, 20]) {
        let world = comms.len();
        let case = |form, count, memory| Case::new(form, world, count, memory);
        let (sum, bulk) = (case(Form::AllReduce, 4, Slice(0)), case(Form::AllReduce, 100_000, Buffer));
        let rooted = |root, count| Case { root, ..case(Form::Broadcast, count, Slice(0)) };
        let pairs = [
            (
                &sum,
                case(Form::AllReduce, 5, Slice(0)),
                ["all_reduce(4 x f32, Sum)", "all_reduce(5 x f32, Sum)"],
            ),
            (&sum, case(Form::AllReduce, 0, Slice(0)), ["(4 x f32", "all_reduce(0 x f32"]),
            (&sum, bulk.clone(), ["(4 x f32", "all_reduce(100000 x f32"]),
            (&bulk, sum.clone(), ["(100000 x f32", "all_reduce(4 x f32"]),
            (&bulk, case(Form::AllReduce, 50_000, Buffer), ["(100000 x f32", "all_reduce(50000 x f32"]),
            (&bulk, Case { op: ReduceOp::Max, ..bulk.clone() }, ["Sum", "all_reduce(100000 x f32, Max)"]),
            (&sum, case(Form::Barrier, 0, Slice(0)), ["all_reduce", "barrier"]),
            (
                &rooted(0, 4),
                rooted(world - 1, 4),
                ["root 0)", &format!("broadcast(4 x f32, root {})", world - 1)],
            ),
            (&rooted(0, 4), rooted(0, 300_000), ["(4 x f32", "broadcast(300000 x f32"]),
            (
                &case(Form::AllToAll, 1, Buffer),
                case(Form::AllToAll, 3000, Buffer),
                ["(1 x f32", "all_to_all(3000"],
            ),
            (
                &case(Form::CustomShift, 4, Buffer),
                case(Form::CustomWindow, 4, Buffer),
                ["digest", "custom(4 x f32"],
            ),
        ];
        for (id, (usual, other, words)) in (0..).zip(pairs) {
            let (lanes, odd) = (lanes(&comms, id), world - 1);
            assert_mismatch(disagree(&lanes, usual, odd, &other), odd, words);
            assert_only_closed(&comms, &lanes, words[1]);
        }
        let outcomes = each(lanes(&comms, 99), async |lane| match lane.rank() {
            1 => lane.all_reduce(&mut [0i32; 4]).await,
            _ => lane.all_reduce(&mut [0f32; 4]).await,
        });
        assert_mismatch(outcomes, 1, ["(4 x f32", "all_reduce(4 x i32"]);
    }
}

#[test]
fn any_two_different_collectives_mismatch() {
    use Form::*;
    const KINDS: [Form; 12] = [
        Barrier,
        AllReduce,
        Reduce,
        Broadcast,
        BroadcastValue,
        ReduceScatter,
        AllGatherV,
        AllGatherValue,
        Gather,
        Scatter,
        AllToAllV,
        CustomShift,
    ];
    for comms in worlds([2, 10]) {
        let pairs = KINDS.into_iter().flat_map(|usual| KINDS.map(|other| [usual, other]));
        for (id, forms) in pairs.filter(|[usual, other]| usual != other).enumerate().step_by(comms.len() / 2)
        {
            let [usual, other] = forms.map(|form| Case::new(form, comms.len(), 2, Slice(0)));
            // One lane serves them all, since every rank lets go of it each time.
            let outcomes = disagree(&lanes(&comms, 1), &usual, id % comms.len(), &other);
            assert_mismatch(outcomes, id % comms.len(), ["the same calls", ""]);
        }
        assert_works(&lanes(&comms, 1));
    }
}

#[test]
fn counts_that_disagree_are_shown() {
    for comms in worlds([3, 9]) {
        for form in [Form::AllGatherV, Form::GatherV, Form::ScatterV, Form::ReduceScatterV] {
            let usual = Case::new(form, comms.len(), 2, Slice(0));
            let mut other = usual.clone();
            other.counts[..2].copy_from_slice(&[1, 3]);
            for (rank, outcome) in disagree(&lanes(&comms, 1), &usual, 2, &other).into_iter().enumerate() {
                let counts = if rank == 2 { &other.counts } else { &usual.counts };
                assert_fails(outcome, &format!("different counts, and rank {rank} passed {counts:?}"));
            }
        }
    }
}

#[test]
fn a_lane_stays_closed_while_a_handle_lasts_and_then_opens() {
    for comms in worlds([2, 3, 12]) {
        for _ in 0..3 {
            let (first, second) = (lanes(&comms, 7), lanes(&comms, 7));
            assert_works(&first);
            drop(first[1].barrier());
            assert_only_closed(&comms, &first, "rank 1 dropped its call");
            drop(first);
            assert_only_closed(&comms, &second, "rank 1 dropped its call");
        }
    }
}

#[test]
fn a_rank_that_comes_late_to_a_failed_lane_does_not_pair_with_its_next_use() {
    for comms in worlds([2, 3]) {
        drop(comms[0].lane(7).barrier());
        assert_works(&comms);
        together(&comms, async |comm| {
            if comm.rank() != 0 {
                assert_eq!(comm.lane(7).barrier().await, Err(Error::Cancelled { rank: 0 }));
            }
            let mut x = [1u8];
            comm.lane(7).all_reduce(&mut x).await.unwrap();
            assert_eq!(usize::from(x[0]), comm.world_size());
        });
    }
}

/// In a world of 9, rank 0 is every rank's neighbour, and rank 8 is nobody else's.
#[test]
fn a_call_that_finished_on_one_rank_goes_on_while_links_are_opening() {
    for comms in worlds([9]) {
        let mut sides = Case::new(Form::AllToAll, 9, 5000, Slice(0)).sides::<f32>(&comms);
        let mut arguments: Vec<_> = sides.iter_mut().map(Side::arguments).collect();
        let calls = arguments
            .iter_mut()
            .zip(&comms)
            .map(async |(arguments, comm)| arguments.call(comm).await.inspect(|()| drop(comm.barrier())));
        assert_eq!(run(join_all(calls)), [const { Ok(()) }; 9]);
    }
}

#[test]
fn a_call_that_finished_on_one_rank_is_not_failed_by_that_ranks_next_call() {
    for comms in worlds([2, 3, 9]) {
        for (id, &form) in (0..).zip(FORMS) {
            let (lanes, count) = (lanes(&comms, id), [1, 10_000][id as usize % 2]);
            let mut sides = Case::new(form, comms.len(), count, Buffer).sides::<f32>(&lanes);
            let mut arguments: Vec<_> = sides.iter_mut().map(Side::arguments).collect();
            let mut calls: Vec<_> = arguments
                .iter_mut()
                .zip(&lanes)
                .map(|(arguments, lane)| Polled::new(arguments.call(lane)))
                .collect();
            let mut first = None;
            until(|| {
                first = calls.iter_mut().position(Polled::poll);
                first.is_some()
            });
            drop(lanes[first.unwrap()].barrier());
            assert_works(&comms);
            until(|| poll_all(&mut calls));
            let outcomes: Vec<_> = calls.into_iter().map(|call| call.output.unwrap()).collect();
            assert!(outcomes.iter().all(Result::is_ok), "{form:?}, after rank {first:?}: {outcomes:?}");
            drop(arguments);
            sides.iter().for_each(Side::assert_is_right);
        }
    }
}

const BAD_CALLS: usize = 13;

/// Makes a call with invalid arguments, and checks its error.
async fn bad_call(comm: &Communicator, which: usize) -> Error {
    let (world, x, y) = (comm.world_size(), &[0f32; 3], &mut [0f32; 4]);
    let (outside, ones, twos) =
        (format!("rank {world} is outside a world of {world}"), vec![1; world], vec![2; world]);
    let (bulk, part) = (vec![0f32; world * 20_000], &mut vec![0f32; 20_000]);
    let (outcome, words) = match which {
        0 => {
            (comm.all_reduce(y).op(ReduceOp::BitXor).await, "BitXor is a bitwise operator and f32 is a float")
        }
        1 => (comm.all_reduce_into(x, y).await, "4 elements as the output of all_reduce_into, where 3"),
        2 => (comm.broadcast(y, world).await, &*outside),
        3 => (comm.reduce(y, 1 << 32).await, "rank 4294967296 is outside"),
        4 => {
            (comm.all_gather(x, y).await, &*format!("4 elements as `all` of all_gather, where {}", 3 * world))
        }
        5 => (comm.all_to_all(&x[..1], &mut y[..1]).await, "where a multiple of the world size"),
        6 => (comm.reduce_scatter_in_place(&mut y[..1]).await, "where a multiple of the world size"),
        7 => (comm.all_gather_v(x, y, &[3]).await, "1 elements as `counts`"),
        8 => (comm.scatter_v(x, y, &twos, 0).await, "4 elements as `part` of scatter_v, where 2"),
        9 => {
            (comm.all_to_all_v(&x[..1], &ones, y).await.map(drop), "1 elements as `outgoing` of all_to_all_v")
        }
        10 => (comm.broadcast_value::<u8>(None, world).await.map(drop), &*outside),
        11 => (comm.all_to_all_v(x, &vec![usize::MAX; world], y).await.map(drop), "3 elements as `outgoing`"),
        _ => (comm.reduce_scatter(&bulk, part).op(ReduceOp::BitOr).await, "BitOr is a bitwise operator"),
    };
    assert_fails(outcome, words)
}

#[test]
fn bad_arguments_on_every_rank_leave_the_lane_open() {
    in_worlds([2, 3, 9], async |comm| {
        // The last is found after a plan was chosen, and closes the lane if that leaves the fixed graph.
        for which in 0..BAD_CALLS - usize::from(comm.world_size() > 8) {
            bad_call(&comm, which).await;
            assert_eq!(comm.barrier().await, Ok(()), "after bad call {which}");
        }
    });
}

#[test]
fn ranks_may_make_the_same_bad_call_at_different_times() {
    for comms in worlds([2, 3]) {
        for comm in &comms {
            run(bad_call(comm, 1));
            assert_works(&lanes(&comms, 1));
        }
        assert_works(&comms);
    }
}

#[test]
fn bad_arguments_on_one_rank_are_named_on_the_others() {
    in_worlds([2, 3, 12], async |comm| {
        for which in 0..BAD_CALLS {
            let (lane, odd) = (comm.lane(which as u64), which % comm.world_size());
            let mut x = HostBuffer::<f32>::zeroed(1 << which).unwrap();
            let error = match comm.rank() == odd {
                true => bad_call(&lane, which).await,
                false => assert_fails(lane.all_reduce(&mut x).await, &format!("rank {odd} failed")),
            };
            let cause = comm.broadcast_value(Some(&error.to_string()), odd).await.unwrap();
            assert!(error.to_string().contains(&cause), "{error}");
            assert_fails(lane.barrier().await, &cause);
        }
    });
}

#[test]
fn arguments_that_only_one_rank_can_find_wrong_fail_on_all() {
    in_worlds([3, 9], async |comm| {
        let (world, lanes) = (comm.world_size(), [0, 1, 2].map(|id| comm.lane(id)));
        let (ones, mut incoming) = (vec![1; world], vec![0u8; world - usize::from(comm.rank() == 1)]);
        let words =
            format!("rank 1 passed {} elements as `incoming` of all_to_all_v, where {world}", world - 1);
        assert_fails(lanes[0].all_to_all_v(&vec![0u8; world], &ones, &mut incoming).await, &words);
        assert_fails(
            lanes[1].gather(&[0u8], &mut [], 2).await,
            "rank 2 passed 0 elements as `all` of gather",
        );
        assert_fails(lanes[2].broadcast_value::<u8>(None, 1).await, "it is the root, and passed None");
        comm.barrier().await.unwrap();
    });
}

const SHORT: Duration = Duration::from_millis(100);

/// In a larger world the answer has to be passed on in time, so `sim` tests that, on a virtual clock.
#[test]
fn a_timeout_names_the_rank_that_never_entered() {
    for comms in worlds([2, 4, 8]) {
        let (lanes, absent) = (lanes(&comms, 1), comms.len() - 1);
        let timeout = Error::Timeout { rank: absent, entered: false, after: SHORT };
        // One rank's deadline is enough.
        together(&lanes[..absent], async |lane| {
            let lane = if lane.rank() == absent / 2 { lane.with_timeout(SHORT) } else { lane.clone() };
            assert_eq!(lane.all_reduce(&mut [1u8]).await.as_ref(), Err(&timeout));
        });
        // The frames that say so are ahead of this call's on every link.
        assert_works(&comms);
        assert_only_closed(&comms, &lanes, &timeout.to_string());
    }
}

/// A third rank would be blamed if it were slow to answer, so `sim` tests that, on a virtual clock.
#[test]
fn a_timeout_names_the_rank_that_stopped_polling_or_leaked_its_call() {
    let timeout = Err(Error::Timeout { rank: 1, entered: true, after: SHORT });
    for comms in worlds([2]) {
        for is_leaked in [false, true] {
            let (lanes, mut x) = (lanes(&comms, is_leaked.into()), vec![0u8; 20 << 20]);
            let mut stopped = Polled::new(lanes[1].all_reduce(&mut x));
            (0..2).for_each(|_| assert!(!stopped.poll()));
            assert_eq!(run(lanes[0].with_timeout(SHORT).all_reduce(&mut vec![0u8; 20 << 20])), timeout);
            if is_leaked {
                stopped.abandon(Fate::Leaked);
            } else {
                until(|| stopped.poll());
                assert_eq!(stopped.output.as_ref(), Some(&timeout));
            }
            assert_works(&comms);
        }
    }
}

#[test]
fn the_longest_timeout_means_never() {
    in_worlds([2], async |comm| {
        std::thread::sleep(Duration::from_millis(20) * comm.rank() as u32);
        comm.with_timeout(Duration::MAX).barrier().await.unwrap();
    });
}

#[test]
fn a_rank_that_closes_right_after_joining_is_not_taken_for_dead() {
    for (comms, rank) in worlds([3; 30]).zip([1, 2].into_iter().cycle()) {
        let closing = comms[rank].close();
        for other in [0, 3 - rank] {
            assert_fails(run(comms[other].recv_vec::<u8>(rank)), "it closed its communicator");
        }
        run(closing).unwrap();
    }
}

#[test]
fn closing_fails_calls_here_and_on_the_ranks_that_need_this_one() {
    for comms in worlds([2, 3, 12]) {
        together(&comms, async |comm| {
            let lane = comm.lane(1);
            if comm.rank() != 1 {
                return drop(assert_fails(
                    comm.barrier().await,
                    "rank 1 is gone (it closed its communicator)",
                ));
            }
            let (waiting, receiving, closed) =
                futures::join!(lane.barrier(), lane.recv_vec::<u8>(None), comm.close());
            assert_eq!((waiting, receiving, closed), (Err(Error::Closed), Err(Error::Closed), Ok(())));
            assert_eq!(comm.lane(2).barrier().await, Err(Error::Closed));
            assert_eq!(comm.send(&[1u8], 0).await, Err(Error::Closed));
            assert_eq!(comm.recv(&mut [0u8], 11 % comm.world_size()).await, Err(Error::Closed));
            assert_eq!(comm.close().await, Ok(()));
        });
    }
}
