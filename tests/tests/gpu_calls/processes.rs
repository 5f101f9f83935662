//! Ranks as real processes, which open each other's device memory, drop calls and are killed.

use std::os::unix::process::ExitStatusExt;

use fanfold::Error;
use fanfold_tests::held::Memory::Slice;
use fanfold_tests::held::{Held, junk};
use fanfold_tests::model::{Case, FORMS, Form};
use fanfold_tests::polling::Fate::Dropped;
use fanfold_tests::polling::{Polled, until};
use fanfold_tests::ranks::transports;
use fanfold_tests::rerun::{as_rank, assert_passed, in_processes, run_ranks};
use fanfold_tests::trials::reuse;
use fanfold_tests::values::{assert_same, numbers, sum_of_numbers};
use rustix::process::{Signal, getpid, kill_process};

use crate::device;

pub fn every_call_works_between_processes() {
    in_processes([3], async |comm| {
        let (rank, on_devices) = (comm.rank(), vec![[device(0, 0); 2], [device(1, 1); 2]]);
        let with_a_host_rank = [&on_devices[..], &[[Slice(0); 2]]].concat();
        for (turn, &form) in FORMS.iter().enumerate() {
            for (count, memory) in [(5000, &on_devices), (70_000, &with_a_host_rank)] {
                let case = Case::new(form, 3, count, Slice(0));
                Case { root: turn % 3, scaled: turn % 2 == 0, memory: memory.clone(), ..case }
                    .check_rank(comm)
                    .await;
            }
        }
        for count in [1, 1_500_000] {
            let mut outgoing = Held::new(device(rank, 0), &numbers(rank, count));
            let mut incoming = Held::<u32>::new(device(rank, 2), &junk(count));
            let (data, mut room) = (outgoing.data(), incoming.data());
            futures::try_join!(comm.send(&data, (rank + 1) % 3), comm.recv(&mut room, (rank + 2) % 3))
                .unwrap();
            drop(room);
            assert_same(incoming.values(), &numbers((rank + 2) % 3, count));
        }
        comm.close().await.unwrap();
    });
}

pub fn processes_that_drop_calls_never_cause_a_wrong_result() {
    const COUNT: usize = 20_000;
    in_processes([2], async |comm| {
        for id in 0..60 {
            let (lane, mut x) = (comm.lane(id as u64), Held::new(device(0, 0), &numbers(comm.rank(), COUNT)));
            let outcome = {
                let mut data = x.data();
                let mut call = Polled::new(lane.all_reduce(&mut data));
                if id % 2 == comm.rank() {
                    (0..id / 2 % 15).any(|_| call.poll());
                } else {
                    until(|| call.poll());
                }
                call.abandon(Dropped)
            };
            match outcome {
                Some(Ok(())) => assert_same(x.values(), &sum_of_numbers(0..2, COUNT)),
                Some(Err(error)) => assert_eq!(error, Error::Cancelled { rank: id % 2 }),
                None => {}
            }
            reuse(&mut x, id / 4);
            comm.barrier().await.unwrap();
            x.assert_is_junk();
        }
        comm.close().await.unwrap();
    });
}

pub fn a_killed_peer_is_named_and_the_gpu_goes_on() {
    const COUNT: usize = 3 << 20;
    as_rank(async |comm| {
        let [mut x, mut y, mut z] = [(); 3].map(|()| Held::<u32>::new(device(0, 0), &junk(COUNT)));
        let (mut x, y, mut z, lane) = (x.data(), y.data(), z.data(), comm.lane(1));
        let survivors = comm.split(comm.rank() % 2, comm.rank()).await.unwrap();
        Case::new(Form::AllReduce, 3, 1000, device(0, 0)).check_rank(comm).await;
        // The others hold back until rank 1 is in the call, or its one poll could finish it.
        let gate = comm.lane(2);
        if comm.rank() == 1 {
            let mut call = Polled::new(comm.all_reduce(&mut x));
            assert!(!call.poll());
            gate.barrier().await.unwrap();
            kill_process(getpid(), Signal::KILL).unwrap();
        }
        drop(gate.barrier().await);
        let outcomes = futures::join!(comm.all_reduce(&mut x), lane.send(&y, 1), lane.recv(&mut z, 1));
        for outcome in [outcomes.0, outcomes.1, outcomes.2.map(drop)] {
            assert!(matches!(outcome, Err(Error::PeerGone { rank: 1, .. })), "{outcome:?}");
        }
        Case::new(Form::AllReduce, 2, 1000, device(0, 0)).check_rank(&survivors).await;
        comm.close().await.unwrap();
    });
    for transport in transports() {
        let mut ranks = run_ranks(3, transport, tempfile::tempdir().unwrap().path());
        assert_eq!(ranks.remove(1).0.signal(), Some(Signal::KILL.as_raw()));
        assert_passed(&ranks);
    }
}
