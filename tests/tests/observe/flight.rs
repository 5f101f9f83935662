//! Who is waiting for whom.

use std::time::Duration;

use fanfold::{CallOutcome, CallRecord, Communicator, Error, Operation, Report};
use fanfold_tests::processes::{Process, wait_until};
use fanfold_tests::ranks::{assert_works, each, run, together, world, worlds};
use futures::FutureExt;

use crate::job::{Job, as_rank, await_sign};

const SHORT: Duration = Duration::from_millis(100);

fn awaited(call: &CallRecord) -> Vec<(usize, bool)> {
    call.awaited.iter().map(|awaited| (awaited.rank, awaited.entered)).collect()
}

#[test]
fn ranks_that_poll_nothing_say_whom_they_wait_for() {
    for comms in worlds([3]) {
        (0..100).for_each(|_| assert_works(&comms));
        let (lane, mut sum, mut message) = (comms[0].lane(7), [0f32; 5], [0u8]);
        let (mut reduce, mut recv) = (lane.all_reduce(&mut sum), comms[1].recv(&mut message, 2));
        assert!((&mut reduce).now_or_never().is_none() && (&mut recv).now_or_never().is_none());

        let report = comms[2].report().wait().unwrap();
        let text = report.to_string();
        assert_eq!((report.suspects(), &report.unanswered[..]), (vec![2], &[][..]), "{text}");
        assert_eq!(awaited(&report.ranks[0].waiting[0]), [(1, false), (2, false)]);
        assert!(
            text.contains("in all_reduce(5 x f32, Sum) #0 of lane 7 for rank 1 (nothing heard), rank 2"),
            "{text}"
        );
        assert!(
            text.contains("in recv(u8, from 2) for rank 2") && text.contains("rank 2 waits in no call"),
            "{text}"
        );
        for rank in &report.ranks {
            let number = |call: &CallRecord| match call.operation {
                Operation::Collective { number, .. } if call.outcome == CallOutcome::Done => number,
                _ => panic!("{call}"),
            };
            assert!(rank.finished.iter().map(number).eq(36..100));
        }
        assert_eq!(serde_json::from_str::<Report>(&serde_json::to_string(&report).unwrap()).unwrap(), report);

        drop(recv);
        let own = comms[1].report().wait().unwrap().ranks.remove(1);
        assert_eq!(
            (own.waiting.len(), &own.finished[63].outcome),
            (0, &CallOutcome::Failed(Error::Cancelled { rank: 1 }))
        );
    }
}

#[test]
fn messages_are_recorded_whichever_way_they_go() {
    for comms in worlds([2]) {
        each(comms.clone(), async |comm| {
            for count in [3, 3, 1 << 20] {
                let mut data = vec![0u16; count];
                match comm.rank() {
                    0 => comm.send(&data, 1).await.unwrap(),
                    _ => assert_eq!(comm.recv(&mut data, 0).await, Ok(count)),
                }
            }
        });
        let report = comms[0].report().wait().unwrap();
        for (rank, [name, peer]) in report.ranks.iter().zip([["send", "to 1"], ["recv", "from 0"]]) {
            let calls: Vec<_> = rank.finished.iter().map(CallRecord::to_string).collect();
            assert_eq!(calls, [3, 3, 1 << 20].map(|count| format!("finished {name}({count} x u16, {peer})")));
        }
    }
}

#[test]
fn a_timeout_leaves_a_report_that_leads_to_the_rank_at_fault() {
    for size in [3, 20] {
        let comms = world(size, "shm");
        assert_eq!(comms[0].timeout_report().wait(), Ok(None));
        // Rank 1 skips the barrier, because it waits for the last rank, which does nothing.
        let last = size - 1;
        let mut stuck = comms[1].recv_vec::<u8>(last);
        assert!((&mut stuck).now_or_never().is_none());
        let entering: Vec<_> = comms[..last].iter().filter(|comm| comm.rank() != 1).cloned().collect();
        for outcome in together(&entering, async |comm| comm.with_timeout(SHORT).barrier().await) {
            let Err(Error::Timeout { rank: _, entered: _, after: SHORT }) = outcome else {
                panic!("{outcome:?}")
            };
        }
        let report = comms[0].timeout_report().wait().unwrap().unwrap();
        assert!(report.ranks.len() <= 17 && report.unanswered.is_empty(), "{report}");
        assert!(report.suspects().contains(&last) && !report.suspects().contains(&1), "{report}");
        let has_answered = |rank: &usize| report.ranks.iter().any(|own| own.rank == *rank);
        assert!(report.suspects().iter().all(has_answered), "{report}");
        assert!(report.to_string().contains("in barrier #0 for rank 1 (nothing heard)"), "{report}");
    }
}

#[test]
fn receives_that_wait_for_each_other_are_a_circle() {
    let comms = world(2, "tcp");
    let mut stuck = comms[1].recv_vec::<u8>(0);
    assert!((&mut stuck).now_or_never().is_none());
    assert!(matches!(comms[0].with_timeout(SHORT).recv_vec::<u8>(1).wait(), Err(Error::RecvTimeout { .. })));
    let report = comms[0].timeout_report().wait().unwrap().unwrap();
    assert!(report.to_string().starts_with("the ranks wait for each other"), "{report}");
}

#[test]
fn a_service_with_many_calls_gives_a_bounded_answer() {
    let comms = world(2, "shm");
    let lanes: Vec<Communicator> = (0..1000).map(|id| comms[1].lane(id)).collect();
    let mut waiting: Vec<_> = lanes.iter().map(|lane| lane.recv_vec::<u8>(0)).collect();
    assert!(waiting.iter_mut().all(|recv| recv.now_or_never().is_none()));
    let report = run(comms[0].report()).unwrap();
    assert_eq!((report.ranks[1].waiting.len(), report.ranks[1].unlisted), (256, 744));
}

#[test]
fn a_stopped_rank_and_a_dead_one_are_listed_and_a_blocked_one_answers() {
    if as_rank(async |comm| {
        comm.barrier().await.unwrap();
        println!("joined");
        await_sign(if comm.rank() == 0 { "ask" } else { "never" });
        let report = comm.report().await.unwrap();
        assert_eq!(report.ranks.iter().map(|rank| rank.rank).collect::<Vec<_>>(), [0, 1], "{report}");
        assert!(report.to_string().contains("rank 2 did not answer: nothing came within 2s"), "{report}");
        assert!(report.to_string().contains("rank 3 did not answer: rank 3 is gone"), "{report}");
    }) {
        return;
    }
    let job = Job::on_one_host(4);
    let ranks = [0, 1, 2, 3].map(|rank| Process::start(job.command(rank).env_remove("FANFOLD_TRACE")));
    wait_until("all joined", || ranks.iter().all(|rank| rank.output().contains("joined")));
    let [asker, _blocked, stopped, dead] = ranks;
    stopped.stop();
    drop(dead);
    job.give("ask");
    asker.succeeds();
}
