//! Calls under every kind of executor, and under none.

use std::cell::Cell;
use std::time::Duration;

use fanfold::{Communicator, Error, HostBuffer};
use fanfold_tests::ranks::{TIMEOUT, in_worlds, run, together, worlds};
use fanfold_tests::values::{assert_same, numbers, sum_of_numbers};
use futures::future::try_join_all;
use futures::{FutureExt, StreamExt};

const COUNTS: [usize; 3] = [1, 3000, 300_000];

/// Awaits one of each type of future, so it is `Send` only if they all are.
async fn work(comm: Communicator) {
    let (rank, world) = (comm.rank(), comm.world_size());
    let (next, previous) = ((rank + 1) % world, (rank + world - 1) % world);
    for count in COUNTS {
        let own = numbers(rank, count);
        let (mut x, mut buffer) = (own.clone(), HostBuffer::from_slice(&own).unwrap());
        futures::try_join!(comm.all_reduce(&mut x), comm.all_reduce(&mut buffer), comm.barrier()).unwrap();
        assert_same(&x, &sum_of_numbers(0..world, count));
        assert_same(&buffer, &x);
        futures::try_join!(comm.send(&own, next), comm.recv(&mut x, previous)).unwrap();
        futures::try_join!(comm.send(&x, previous), comm.recv_any(&mut buffer)).unwrap();
        assert_same(&buffer, &own);
    }
    comm.barrier().await.unwrap();
    comm.send(&[1u8], next).await.unwrap();
    comm.send(&[2u8], next).await.unwrap();
    assert_eq!(comm.recv_vec::<u8>(previous).await.unwrap().data, [1]);
    assert_eq!(comm.messages::<u8>().next().await.unwrap().unwrap().data, [2]);
    assert_eq!(comm.all_gather_value(&rank).await.unwrap(), Vec::from_iter(0..world));
}

fn work_blocking(comm: &Communicator) {
    for count in COUNTS.into_iter().chain([1; 300]) {
        let mut x = numbers(comm.rank(), count);
        comm.all_reduce(&mut x).wait().unwrap();
        assert_same(&x, &sum_of_numbers(0..comm.world_size(), count));
    }
    assert_eq!(comm.broadcast_value(Some(&comm.rank()), 1).wait(), Ok(1));
    comm.send(&[7u8], comm.rank()).wait().unwrap();
    assert_eq!(comm.recv(&mut [0u8; 2], comm.rank()).wait(), Ok(1));
    comm.barrier().wait().unwrap();
    comm.close().wait().unwrap();
}

fn on_threads(comms: Vec<Communicator>, rank: impl Fn(Communicator) + Sync) {
    std::thread::scope(|scope| comms.into_iter().for_each(|comm| drop(scope.spawn(|| rank(comm)))));
}

#[test]
fn all_ranks_may_be_joined_on_one_thread() {
    for comms in worlds([1, 2, 4, 9]) {
        together(&comms, async |comm| work(comm.clone()).await);
    }
}

#[test]
fn tasks_of_a_multi_thread_runtime_share_communicators() {
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(4).enable_time().build().unwrap();
    for comms in worlds([2, 3]) {
        let lanes = (0..8).flat_map(|id| comms.iter().map(move |comm| comm.lane(id)));
        run(try_join_all(lanes.map(|lane| runtime.spawn(work(lane))))).unwrap();
    }
}

#[test]
fn calls_need_no_tokio() {
    for comms in worlds([2, 3]) {
        on_threads(comms, |comm| {
            futures::executor::block_on(work(comm.with_timeout(TIMEOUT)));
            work_blocking(&comm);
        });
    }
}

#[test]
fn a_runtime_needs_neither_timers_nor_sockets() {
    for comms in worlds([2]) {
        on_threads(comms, |comm| {
            let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
            runtime.block_on(async {
                work(comm.with_timeout(TIMEOUT)).await;
                let hurried = comm.lane(1).with_timeout(Duration::from_millis(10));
                assert!(matches!(hurried.recv_vec::<u8>(comm.rank()).await, Err(Error::RecvTimeout { .. })));
            });
        });
    }
}

#[test]
fn wait_works_inside_a_runtime_whose_budget_is_spent() {
    in_worlds([2, 3], async |comm| {
        while tokio::task::coop::has_budget_remaining() {
            tokio::task::coop::consume_budget().await;
        }
        work_blocking(&comm);
        assert_eq!(Communicator::local(2).wait().unwrap().len(), 2);
    });
}

#[test]
fn a_communicator_outlives_the_runtime_that_made_it() {
    let comms = run(Communicator::local(3)).unwrap();
    together(&comms, async |comm| work(comm.clone()).await);
}

#[test]
fn a_call_may_move_to_another_thread_while_it_sleeps() {
    for comms in worlds([2]) {
        let mut call = comms[0].barrier();
        run(async { tokio::time::timeout(Duration::from_millis(20), &mut call).await }).unwrap_err();
        std::thread::scope(|scope| {
            scope.spawn(|| run(call).unwrap());
            std::thread::sleep(Duration::from_millis(20));
            comms[1].barrier().wait().unwrap();
        });
    }
}

#[test]
fn calls_that_never_wait_let_sibling_tasks_run() {
    in_worlds([1], async |comm| {
        for is_message in [false, true] {
            let sibling = tokio::spawn(async {});
            for _ in 0..1000 {
                if is_message {
                    comm.send(&[1u8], 0).await.unwrap();
                    comm.recv(&mut [0u8], 0).await.unwrap();
                } else {
                    comm.barrier().await.unwrap();
                }
            }
            assert!(sibling.is_finished());
        }
    });
}

#[tokio::test]
async fn thousands_of_calls_in_one_task_are_each_polled_only_a_few_times() {
    const CALLS: usize = 20_000;
    let (comm, polls) = (Communicator::local(1).await.unwrap().remove(0), Cell::new(0));
    let counted = async |id| {
        let lane = comm.lane(id as u64);
        let mut call = lane.barrier();
        let poll = |cx: &mut std::task::Context<'_>| {
            polls.set(polls.get() + 1);
            call.poll_unpin(cx)
        };
        std::future::poll_fn(poll).await.unwrap();
    };
    let calls: futures::stream::FuturesUnordered<_> = (0..CALLS).map(counted).collect();
    assert_eq!(calls.count().await, CALLS);
    assert!(polls.get() < 4 * CALLS, "{} polls", polls.get());
}

#[test]
fn a_bulk_call_yields_many_times() {
    in_worlds([1, 2], async |comm| {
        let (input, mut output) =
            (HostBuffer::<f32>::zeroed(4 << 20).unwrap(), HostBuffer::zeroed(4 << 20).unwrap());
        let turns = Cell::new(0);
        let sibling = async {
            loop {
                turns.set(turns.get() + 1);
                tokio::task::yield_now().await;
            }
        };
        tokio::select! {
            outcome = comm.all_reduce_into(&input, &mut output) => outcome.unwrap(),
            () = sibling => {}
        }
        assert!(turns.get() >= 4, "the sibling had {} turns", turns.get());
    });
}

#[test]
fn polling_after_the_end_is_an_error() {
    in_worlds([1], async |comm| {
        let (mut barrier, mut gather) = (comm.barrier(), comm.all_gather_value(&1));
        let (mut send, mut recv) = (comm.send(&[1u8], 0), comm.recv_vec::<u8>(0));
        futures::try_join!(&mut barrier, &mut gather, &mut send, &mut recv).unwrap();
        let again = [barrier.await, gather.await.map(drop), send.await, recv.await.map(drop)];
        assert_eq!(again, [const { Err(Error::Finished) }; 4]);
    });
}
