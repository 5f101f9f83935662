//! What a trace holds.

use std::time::Duration;

use fanfold::rpc::{Method, Router};
use fanfold::storage::File;
use fanfold::{Access, Communicator, Error, HostBuffer, Window};
use fanfold_actors::observe::{Activity, Span};
use fanfold_tests::processes::{Process, all_succeed};
use fanfold_tests::ranks::{TIMEOUT, each, run};
use futures::future::try_join_all;

use crate::job::{Job, as_rank, is_rank};
use crate::timeline::Timeline;

/// Passes messages of three sizes round a ring. Each receive is there before its send, or after.
async fn ring(comm: &Communicator) {
    let (rank, world) = (comm.rank(), comm.world_size());
    for count in [0, 1 + rank, 300_000 + rank] {
        let (data, lane) = (vec![0u8; count], comm.lane(u64::MAX));
        futures::try_join!(lane.recv_vec::<u8>(None), lane.send(&data, (rank + 1) % world)).unwrap();
    }
}

#[track_caller]
fn assert_ring(timeline: &Timeline, world: usize) {
    assert_eq!(timeline.arrows.len(), 3 * world);
    for (send, recv) in &timeline.arrows {
        assert_eq!((&*send.name, &*recv.name), ("send", "recv"));
        let [sent, received] = [send, recv].map(|slice| &slice.event["args"]);
        assert_eq!(
            [format!("rank {}", received["peer"]), format!("rank {}", sent["peer"])],
            [&*send.rank, &recv.rank]
        );
        assert_eq!((&sent["bytes"], &received["lane"]), (&received["bytes"], &u64::MAX.to_string().into()));
    }
}

#[test]
fn ranks_that_share_no_files_leave_one_with_every_call_stage_and_arrow() {
    if as_rank(async |comm| {
        ring(&comm).await;
        let reduce = async |id| comm.lane(id).all_reduce(&mut vec![1f32; 100_000]).await;
        try_join_all((0..20).map(reduce)).await.unwrap();
        comm.close().await.unwrap();
    }) {
        return;
    }
    let job = Job::on_many_hosts(3);
    all_succeed(job.start::<3>());
    let timeline = job.timeline(0);
    assert_eq!([0, 1, 2].map(|rank| job.path(rank).exists()), [true, false, false]);
    assert_eq!((timeline.counts("all_reduce"), timeline.dropped), ([20; 3], 0));
    assert_ring(&timeline, 3);
    for rank in 0..3 {
        assert!(timeline.of(rank, "all_reduce").iter().any(|call| call.track == "calls (2)"));
        assert!(timeline.of(rank, "reduce block").len() >= 20);
        assert!(timeline.of(rank, "network")[0].track == "network actor");
    }
}

#[test]
#[ignore = "needs unshare, and user and time namespaces"]
fn clocks_that_differ_by_hours_are_aligned() {
    if as_rank(async |comm| {
        for _ in 0..50 {
            comm.barrier().await.unwrap();
        }
        ring(&comm).await;
    }) {
        return;
    }
    let job = Job::on_many_hosts(4);
    let start = |(rank, seconds)| {
        let wrapper = ["unshare", "--map-current-user", "--time", "--fork", "--monotonic", seconds];
        Process::start(&mut job.command_under(&wrapper, rank))
    };
    all_succeed([(0, "7200"), (1, "0"), (2, "100000"), (3, "100000")].map(start));
    let timeline = job.timeline(0);
    assert_ring(&timeline, 4);
    // No rank leaves a barrier before the last has entered it.
    let barriers = [0, 1, 2, 3].map(|rank| timeline.of(rank, "barrier"));
    for round in (0..50).map(|round| barriers.each_ref().map(|own| own[round])) {
        assert!(
            round.iter().all(|one| round.iter().all(|other| one.began_before(other.end, other))),
            "{round:?}"
        );
    }
    // Rank 0's clock is the trace's. No round trip outlasts the job.
    let errors = barriers.map(|own| Duration::from_nanos(own[0].clock_error));
    println!("the clocks are set within {errors:?}");
    assert!(errors[0].is_zero() && errors[1..].iter().all(|&error| !error.is_zero() && error < TIMEOUT));
}

#[test]
fn local_ranks_and_their_split_communicators_keep_their_tracks() {
    if is_rank() {
        each(Communicator::local(4).wait().unwrap(), async |comm| {
            ring(&comm).await;
            let half = comm.split(comm.rank() % 2, 0).await.unwrap();
            comm.close().await.unwrap();
            for _ in 0..=comm.rank() % 2 {
                half.barrier().await.unwrap();
            }
            half.close().await.unwrap();
        });
        // Closing has completed the file, though the process goes on.
        return assert_eq!(Timeline::read("trace.json".as_ref()).counts("barrier"), [1, 2, 1, 2]);
    }
    let job = Job::on_one_host(1);
    std::fs::create_dir_all(job.path(0).parent().unwrap()).unwrap();
    std::fs::write(job.path(0), "an older trace ".repeat(100_000)).unwrap();
    all_succeed(job.start::<1>());
    assert_ring(&job.timeline(0), 4);
}

#[test]
fn remote_calls_windows_and_files_have_slices() {
    const DOUBLE: Method<u32, u32> = Method::new("double");
    if is_rank() {
        let [server, client] = &Communicator::local(2).wait().unwrap()[..] else { unreachable!() };
        return run(async {
            tokio::spawn(Router::new().route(DOUBLE, |n, _| async move { Ok(2 * n) }).serve(server));
            assert_eq!(client.client(0).call(DOUBLE, &4).await, Ok(8));

            let window = Window::new(HostBuffer::<u64>::zeroed(8).unwrap()).unwrap();
            let grant = window.grant(.., Access::Write).unwrap();
            let remote = client.open(&server.ticket(&grant, 1).unwrap()).await.unwrap();
            remote.put(&[7, 8], 1).await.unwrap();
            remote.get(&mut [0; 3], 1).await.unwrap();
            assert_eq!(remote.fetch_add(2, 1).await, Ok(8));

            File::create("data").await.unwrap().write_at(&vec![1u8; 4 << 20], 0).await.unwrap();
        });
    }
    let job = Job::on_one_host(1);
    all_succeed(job.start::<1>());
    let timeline = job.timeline(0);
    let [(call, served)] = &timeline.arrows[..] else { panic!("{:?}", timeline.arrows) };
    assert_eq!(
        [&call.rank, &call.name, &served.rank, &served.name],
        ["rank 1", "rpc_call", "rank 0", "rpc_serve"]
    );
    assert_eq!(served.event["args"]["detail"], "double");
    for (rank, name, bytes) in [(1, "put", 16), (1, "get", 24), (1, "fetch_add", 8), (0, "write_at", 4 << 20)]
    {
        assert_eq!(timeline.of(rank, name)[0].event["args"]["bytes"], bytes);
    }
    assert_eq!(timeline.of(0, "storage")[0].track, "storage actor");
}

#[test]
fn text_stays_text() {
    const TEXT: &str = "\"}]},\n{\\u0000 </script> \0 é\u{2028}";
    if as_rank(async |_comm| {
        let cause = Error::Unsupported { problem: TEXT.into() };
        Span::begin(|| Activity::call("load").detail(TEXT)).end(Some(&cause));
        drop(Span::begin(|| Activity::call("load").detail(format!("x{}", "é".repeat(1 << 20)))));
    }) {
        return;
    }
    let job = Job::on_one_host(1);
    all_succeed(job.start::<1>());
    let timeline = job.timeline(0);
    let [odd, long] = [0, 1].map(|index| &timeline.of(0, "load")[index].event["args"]);
    assert_eq!([&odd["detail"], &odd["error"], &long["error"]], [TEXT, TEXT, "cancelled"]);
    assert_eq!(long["detail"], format!("x{}", "é".repeat(511)));
}

#[test]
fn what_the_tape_has_no_room_for_is_counted() {
    const SPANS: usize = 20_000;
    if as_rank(async |_comm| {
        let text = "x".repeat(1000);
        (0..SPANS).for_each(|_| Span::begin(|| Activity::call("load").detail(&text)).end(None));
    }) {
        return;
    }
    let job = Job::on_one_host(1);
    all_succeed(job.start::<1>());
    let timeline = job.timeline(0);
    assert_eq!(timeline.of(0, "load").len() + timeline.dropped as usize, SPANS);
    println!("{} dropped", timeline.dropped);
}

#[test]
fn a_path_that_cannot_be_written_fails_the_join() {
    if as_rank(async |_| {}) {
        return;
    }
    for (path, why) in [
        ("no/such/folder.json", "No such file"),
        (".", "Is a directory"),
        ("/dev/null", "not a regular file"),
    ] {
        let job = Job::on_one_host(1);
        let output = Process::start(job.command(0).env("FANFOLD_TRACE", path)).fails_saying(why);
        assert!(output.contains("FANFOLD_TRACE") && output.contains("cannot write"), "{output}");
    }
}

#[test]
fn ranks_that_do_not_record_are_left_out() {
    if as_rank(async |comm| comm.split(0, 0).await.unwrap().barrier().await.unwrap()) {
        return;
    }
    let job = Job::on_one_host(4);
    let start = |rank| Process::start(job.command(rank).env("FANFOLD_TRACE", ["", "trace.json"][rank % 2]));
    all_succeed([0, 1, 2, 3].map(start));
    assert_eq!(job.timeline(0).counts("barrier"), [0, 1, 0, 1]);
}
