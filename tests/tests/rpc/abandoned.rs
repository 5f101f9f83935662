//! Calls that are dropped or leaked, and ends that die.

use std::time::Duration;

use fanfold::Error;
use fanfold::rpc::MAX_CALLS;
use fanfold_tests::assert_fails;
use fanfold_tests::polling::{Fate, Polled, at_each_yield_point};
use futures::StreamExt;
use futures::future::join_all;
use rustix::process::Signal;

use crate::service::*;
use crate::stage::{until_running, with_servers};

#[test]
fn dropping_a_call_or_a_stream_drops_its_handler() {
    with_servers(async |client, _| {
        let call = tokio::spawn(client.call(HANG, &ramp(0, 100_000)));
        let mut stream = client.stream(RAMPS, &(u32::MAX, 100_000, None));
        stream.next().await.unwrap().unwrap();
        until_running(&client, 2).await;
        call.abort();
        until_running(&client, 1).await;
        drop(stream);
        until_running(&client, 0).await;
    });
}

#[test]
fn a_leaked_call_ends_at_its_deadline() {
    with_servers(async |client, _| {
        let hurried = client.with_timeout(Duration::from_millis(100));
        // They take every place, so the next call is answered only if they give theirs up.
        std::mem::forget(launch((0..MAX_CALLS - 1).map(|_| hurried.call(HANG, &ramp(0, 1)))));
        std::mem::forget(launch([hurried.call(HANG, &ramp(0, 5_000_000))]));
        until_running(&client, 0).await;
        assert!(
            join_all((0..PARTY).map(|number| client.call(MEET, &number))).await.iter().all(Result::is_ok)
        );
    });
}

#[test]
fn a_call_that_is_leaked_while_it_waits_for_room_keeps_no_place() {
    with_servers(async |client, _| {
        let hanging = launch((0..MAX_CALLS).map(|_| client.call(HANG, &ramp(0, 1))));
        let hurried = client.with_timeout(Duration::from_millis(200));
        std::mem::forget(launch((0..MAX_CALLS).map(|_| hurried.call(ADD, &(1, 2)))));
        drop(hanging);
        assert_eq!(client.with_timeout(Duration::from_secs(10)).call(ADD, &(3, 4)).await, Ok(7));
    });
}

#[test]
fn a_call_abandoned_at_any_point_harms_no_other() {
    const LEN: usize = 300_000;
    with_servers(async |client, _| {
        let hurried = client.with_timeout(Duration::from_secs(30));
        for fate in [Fate::Dropped, Fate::Leaked] {
            at_each_yield_point(3, |polls| {
                let batch = |first| {
                    let tensors = [("w".into(), ramp(first, LEN))].into();
                    Batch { name: "n".repeat(20_000), tensors, mask: None }
                };
                let mut call = Polled::new(hurried.call(ECHO, &batch(1)));
                for _ in 0..polls {
                    call.poll();
                    std::thread::sleep(Duration::from_micros(200));
                }
                let echo = call.abandon(fate);
                assert_ramp(&client.call(ECHO, &batch(2)).wait().unwrap().tensors["w"], 2, LEN);
                echo.map(|echo| assert_ramp(&echo.unwrap().tensors["w"], 1, LEN)).is_some()
            });
        }
    });
}

#[test]
fn a_killed_client_loses_only_its_own_calls() {
    with_servers(async |client, server| {
        let (_own, hanger) = (launch([client.call(HANG, &ramp(0, 1))]), server.client_process("hanger"));
        until_running(&client, 4).await;
        drop(hanger);
        until_running(&client, 1).await;
    });
}

#[test]
fn the_server_keeps_the_deadline_of_a_client_that_has_stopped() {
    with_servers(async |client, server| {
        let hurrier = server.client_process("hurrier");
        hurrier.stop();
        until_running(&client, 0).await;
    });
}

#[test]
fn a_killed_server_fails_every_call_and_is_named() {
    with_servers(async |client, server| {
        let mut stream = client.stream(RAMPS, &(u32::MAX, 300_000, None));
        stream.next().await.unwrap().unwrap();
        server.process.stop();
        let mut calls = launch([client.call(HANG, &ramp(0, 5_000_000))]);
        calls.extend(launch((0..MAX_CALLS + 10).map(|_| client.call(HANG, &ramp(0, 1)))));
        server.process.signal(Signal::KILL);
        let gone = format!("the service at {} is gone", server.address);
        for outcome in join_all(calls).await {
            assert!(matches!(assert_fails(outcome, &gone), Error::Disconnected { .. }));
        }
        assert_fails(stream.collect::<Vec<_>>().await.pop().unwrap(), &gone);
        assert_fails(client.call(ADD, &(1, 2)).await, &gone);
    });
}

#[test]
fn a_stopped_server_costs_a_deadline_and_then_goes_on() {
    with_servers(async |client, server| {
        server.process.stop();
        let hurried = client.with_timeout(Duration::from_millis(30));
        assert_fails(hurried.call(HANG, &ramp(0, 5_000_000)).await, "timed out");
        server.process.signal(Signal::CONT);
        assert_ramp(&client.call(MAKE, &100_000).await.unwrap(), 0, 100_000);
        until_running(&client, 0).await;
    });
}
