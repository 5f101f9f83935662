//! The trace is whole however the job ends.

use fanfold::Communicator;
use fanfold_tests::processes::{Process, all_succeed};
use fanfold_tests::ranks::run;
use futures::FutureExt;

use crate::job::{Job, as_rank, await_sign, is_rank};

const BARRIER: &str = r#""name":"barrier""#;

#[test]
fn ranks_close_drop_leak_or_exit() {
    if as_rank(async |comm| {
        comm.barrier().await.unwrap();
        match comm.rank() {
            0 => std::mem::forget(comm),
            1 => comm.close().await.unwrap(),
            2 => drop(comm),
            _ => {
                let mut data = [0u8];
                let mut waiting = comm.recv(&mut data, 3);
                assert!((&mut waiting).now_or_never().is_none());
                std::process::exit(0)
            }
        }
    }) {
        return;
    }
    let job = Job::on_one_host(4);
    all_succeed(job.start::<4>());
    let timeline = job.timeline(0);
    assert_eq!(timeline.counts("barrier"), [1; 4]);
    assert_eq!(timeline.of(3, "recv")[0].event["args"]["error"], "unfinished at exit");
}

/// Each rank goes on alone after the one below it has exited.
async fn end_in_turn(comm: Communicator) {
    comm.barrier().await.unwrap();
    await_sign(&format!("end-{}", comm.rank()));
    comm.send(&[1u8], comm.rank()).await.unwrap();
}

fn end_each<const WORLD: usize>(job: &Job) {
    for (rank, process) in job.start::<WORLD>().into_iter().enumerate() {
        job.give(&format!("end-{rank}"));
        process.succeeds();
    }
}

#[test]
fn the_next_rank_writes_when_one_exits() {
    if !as_rank(end_in_turn) {
        let job = Job::on_one_host(3);
        end_each::<3>(&job);
        let timeline = job.timeline(0);
        assert_eq!((timeline.counts("barrier"), timeline.counts("send")), ([1; 3], [1; 3]));
    }
}

#[test]
fn a_rank_that_outlives_the_writer_on_another_host_gets_the_whole_file() {
    if !as_rank(end_in_turn) {
        let job = Job::on_many_hosts(2);
        end_each::<2>(&job);
        assert_eq!(job.timeline(0).counts("send"), [1, 0]);
        let timeline = job.timeline(1);
        assert_eq!((timeline.counts("barrier"), timeline.counts("send")), ([1; 2], [1; 2]));
    }
}

#[test]
fn the_writer_is_killed_and_the_rest_shrink_and_grow() {
    let is_newcomer = std::env::var_os("IS_NEWCOMER").is_some();
    if is_rank() && is_newcomer {
        return run(async { Communicator::builder().newcomer().connect().await?.all_reduce(&mut [1]).await })
            .unwrap();
    } else if as_rank(async |comm| {
        comm.barrier().await.unwrap();
        assert!(comm.recv_vec::<u8>(0).await.is_err());
        let comm = comm.shrink().await.unwrap().grow(1).await.unwrap();
        comm.all_reduce(&mut [1]).await.unwrap();
    }) {
        return;
    }
    let job = Job::on_one_host(3);
    let [writer, second, third] = job.start();
    job.await_text(0, BARRIER, 3);
    drop(writer);
    all_succeed([second, third, Process::start(job.command(0).env("IS_NEWCOMER", "1"))]);
    let timeline = job.timeline(0);
    assert!(timeline.counts::<3>("barrier").iter().all(|&count| count >= 1));
    assert!(timeline.of(2, "recv")[0].event["args"]["error"].as_str().unwrap().contains("rank 0 is gone"));
    let last: Vec<_> = timeline.slices.iter().filter(|slice| slice.name == "all_reduce").collect();
    let mut ranks: Vec<_> = last.iter().map(|slice| &slice.rank).collect();
    ranks.sort();
    assert_eq!(ranks, ["newcomer, rank 2", "rank 1", "rank 2"]);
    assert!(last.iter().all(|one| last.iter().all(|other| one.start < other.end)), "they have one clock");
}

#[test]
fn a_job_that_is_killed_leaves_what_it_had_done() {
    if !as_rank(end_in_turn) {
        let job = Job::on_many_hosts(2);
        let ranks = job.start::<2>();
        job.await_text(0, BARRIER, 2);
        // A kill can cut a write short, and the lock keeps it out of one.
        let file = std::fs::File::open(job.path(0)).unwrap();
        file.lock().unwrap();
        drop(ranks);
        assert_eq!(job.timeline(0).counts("barrier"), [1; 2]);
    }
}

/// The lock blocks the writer's thread, as a file system that hangs would.
#[test]
fn a_file_that_blocks_does_not_keep_a_job_from_exiting() {
    if !as_rank(end_in_turn) {
        let job = Job::on_one_host(2);
        let ranks = job.start::<2>();
        job.await_text(0, BARRIER, 2);
        let file = std::fs::File::open(job.path(0)).unwrap();
        file.lock().unwrap();
        ["end-0", "end-1"].into_iter().for_each(|sign| job.give(sign));
        all_succeed(ranks);
        assert_eq!(job.timeline(0).counts("barrier"), [1; 2]);
    }
}
