//! A slow end holds the other back, and memory stays bounded.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::task::{Context, Wake, Waker};
use std::time::{Duration, Instant};

use fanfold::HostBuffer;
use fanfold::rpc::{MAX_CALLS, Method};
use fanfold_tests::processes::wait_until;
use fanfold_tests::ranks::run;
use futures::future::try_join_all;
use futures::{StreamExt, TryFutureExt};
use tokio::sync::Barrier;
use tower::{Service, ServiceExt};

use crate::service::*;
use crate::stage::{Server, client_of, play_role, until_running, with_servers};

const A_WHILE: Duration = Duration::from_millis(50);

#[test]
fn a_stream_runs_only_a_window_ahead_of_its_reader() {
    with_servers(async |client, _| {
        for (len, most_ahead) in [(1, 520), (100_000, 3)] {
            let before = client.call(MADE, &()).await.unwrap();
            let mut stream = client.stream(RAMPS, &(u32::MAX, len, None));
            stream.next().await.unwrap().unwrap();
            tokio::time::sleep(A_WHILE).await;
            let ahead = client.call(MADE, &()).await.unwrap() - before - 1;
            assert!(ahead <= most_ahead, "{ahead} replies ahead");
            drop(stream);
            until_running(&client, 0).await;
        }
    });
}

#[test]
fn a_client_that_never_reads_costs_little_memory_and_holds_up_nobody() {
    with_servers(async |client, server| {
        let hoarder = server.client_process("hoarder");
        hoarder.stop();
        tokio::time::sleep(A_WHILE).await;
        for _ in 0..20 {
            assert_ramp(&client.call(MAKE, &(1 << 20)).await.unwrap(), 0, 1 << 20);
        }
        // It asked for 4000 MiB.
        assert!(server.peak_resident_mib() < 256, "{} MiB", server.peak_resident_mib());
    });
}

#[test]
fn the_first_calls_of_a_method_are_within_its_budget_too() {
    const FETCH: Method<(), HostBuffer<u32>> = Method::new("fetch");
    static FETCHED: AtomicUsize = AtomicUsize::new(0);
    run(async {
        let router = router().route(FETCH, async |(), _| {
            // The other handlers get to start before any reply has shown its size.
            tokio::task::yield_now().await;
            FETCHED.fetch_add(1, SeqCst);
            Ok(ramp(0, 1 << 20))
        });
        let client = client_of("tcp", router).await;
        let unread = launch((0..60).map(|_| client.call(FETCH, &())));
        client.call(ADD, &(1, 2)).await.unwrap();
        tokio::time::sleep(4 * A_WHILE).await;
        assert!(FETCHED.load(SeqCst) <= 24, "{FETCHED:?} replies of 4 MiB");
        for call in unread {
            assert_eq!(call.await.unwrap().len(), 1 << 20);
        }
    });
}

#[test]
fn large_arguments_wait_at_the_client_while_the_server_holds_many() {
    play_role();
    let server = Server::start("tcp", "threads", "127.0.0.1:0");
    run(async {
        let (client, values) = (server.connect().await.client(), ramp(0, 5 << 20));
        let calls: Vec<_> = (0..50).map(|_| tokio::spawn(client.call(HANG, &values))).collect();
        until_running(&client, 13).await;
        tokio::time::sleep(A_WHILE).await;
        assert_eq!(client.call(RUNNING, &()).await, Ok(13));
        calls[..45].iter().for_each(|call| call.abort());
        until_running(&client, 5).await;
    });
}

#[test]
fn parked_handlers_and_unread_replies_keep_no_other_call_waiting() {
    const GATHER: Method<bool, HostBuffer<u32>> = Method::new("gather");
    run(async {
        let (party, weights) = (Arc::new(Barrier::new(20)), || Ok(ramp(0, 2 << 20)));
        let router = router().route(GATHER, move |waits, _| async move {
            if waits {
                party.wait().await;
            }
            weights()
        });
        let client = client_of("tcp", router).await;
        let _unread = launch((0..12).map(|_| client.call(MAKE, &(3 << 20))));
        client.call(GATHER, &false).await.unwrap();
        try_join_all((0..20).map(|_| client.call(GATHER, &true).map_ok(drop))).await.unwrap();
    });
}

#[test]
fn a_service_is_not_ready_while_the_most_calls_are_in_flight() {
    with_servers(async |client, _| {
        let mut calls = launch((0..MAX_CALLS).map(|_| client.call(HANG, &ramp(0, 1))));
        let mut ready = client.service(ADD).ready_oneshot();
        assert!(futures::poll!(&mut ready).is_pending());
        calls.pop();
        assert_eq!(ready.await.unwrap().oneshot((1, 2)).await, Ok(3));
    });
}

#[test]
fn a_service_that_waits_for_room_holds_one_waker_until_it_is_dropped() {
    struct Task;
    impl Wake for Task {
        fn wake(self: Arc<Self>) {
            unreachable!("no call ends while the service waits");
        }
    }
    run(async {
        let (client, task) = (client_of("tcp", router()).await, Arc::new(Task));
        let _calls = launch((0..MAX_CALLS).map(|_| client.call(HANG, &ramp(0, 1))));
        let mut service = client.service(ADD);
        for _ in 0..10 {
            assert!(service.poll_ready(&mut Context::from_waker(&Waker::from(task.clone()))).is_pending());
        }
        assert_eq!(Arc::strong_count(&task), 2);
        drop(service);
        assert_eq!(Arc::strong_count(&task), 1);
    });
}

#[test]
fn the_pages_of_a_large_call_are_kept_for_the_next_and_then_released() {
    const LINGER: Duration = Duration::from_secs(2);
    play_role();
    let server = Server::start("tcp", "thread", "127.0.0.1:0");
    let (client, started) = (run(server.connect()).client(), Instant::now());
    client.call(MAKE, &(10 << 20)).wait().unwrap();
    client.call(ADD, &(1, 2)).wait().unwrap();
    let kept = server.status_mib("RssShmem:");
    assert!(kept >= 39 || started.elapsed() >= LINGER, "{kept} MiB");
    wait_until("the pages were released", || server.status_mib("RssShmem:") < 16);
}

#[test]
fn large_calls_that_were_all_started_can_be_awaited_in_order() {
    play_role();
    for manner in ["thread", "threads"] {
        let server = Server::start("tcp", manner, "127.0.0.1:0");
        run(async {
            let client = server.connect().await.client();
            for call in launch((0..40).map(|_| client.call(MAKE, &(1 << 20)))) {
                assert_eq!(call.await.unwrap().len(), 1 << 20);
            }
        });
    }
}
