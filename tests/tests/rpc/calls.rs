//! What a call means, and how it fails.

use std::time::Duration;

use fanfold::rpc::{MAX_CALLS, Method, Router, Streaming};
use fanfold::{Error, HostBuffer, RpcError, TraceContext};
use fanfold_tests::assert_fails;
use fanfold_tests::ranks::run;
use futures::future::{join_all, try_join_all};
use futures::{StreamExt, TryStreamExt};
use tokio::sync::{mpsc, oneshot};
use tower::{ServiceBuilder, ServiceExt};

use crate::service::*;
use crate::stage::{client_of, settings, until_running, with_servers};

#[test]
fn calls_in_flight_run_together_and_each_gets_its_own_reply() {
    with_servers(async |client, _| {
        let replies = try_join_all((0..PARTY).map(|number| client.call(MEET, &number))).await.unwrap();
        assert!(replies.into_iter().eq(0..PARTY));
        let more_than_fit = 0..3 * MAX_CALLS as u64;
        let sums = try_join_all(more_than_fit.clone().map(|number| client.call(ADD, &(number, 0)))).await;
        assert!(sums.unwrap().into_iter().eq(more_than_fit));
    });
}

#[test]
fn threads_share_a_client_without_a_runtime() {
    with_servers(async |client, _| {
        let keep_calling = |thread| {
            for round in 0..100 {
                assert_eq!(client.call(ADD, &(thread, round)).wait(), Ok(thread + round));
            }
            let mut ramps = client.stream(RAMPS, &(2, 50_000, None));
            (0..2).for_each(|first| assert_ramp(&ramps.wait_next().unwrap().unwrap(), first, 50_000));
            assert!(ramps.wait_next().is_none());
        };
        std::thread::scope(|scope| (0..4).for_each(|thread| drop(scope.spawn(move || keep_calling(thread)))));
    });
}

#[test]
fn a_bad_call_fails_alone_and_names_its_cause() {
    with_servers(async |client, server| {
        let mut bystander = launch([client.call(HANG, &ramp(0, 1))]);
        let large = ramp(0, 1 << 20);
        let missing = client.call(Method::<_, ()>::new("missing"), &large).await;
        let missing = assert_fails(missing, &format!("`missing` on the service at {}", server.address));
        assert!(matches!(missing, Error::Rpc { cause: RpcError::UnknownMethod, .. }));
        let endless = Method::<_, ()>::new("n".repeat(2 << 20).leak());
        assert_fails(client.call(endless, &()).await, "name of 2097152 bytes is over the limit of 4096");
        assert_fails(client.call(Method::<_, u64>::new("add"), &"two").await, "decode as (u64, u64)");
        assert_fails(client.call(Method::<_, u64>::new("add"), &large).await, "its argument does not decode");
        assert_fails(
            client.call(Method::<_, String>::new("add"), &(1, 2)).await,
            "its reply does not decode",
        );
        let floats = HostBuffer::<f32>::zeroed(5000).unwrap();
        assert_fails(client.call(Method::<_, ()>::new("bump"), &floats).await, "of u32 was expected");
        assert_fails(client.call(Method::<_, ()>::new("ramps"), &()).await, "streams its replies");
        let streamed = client.stream(Streaming::<_, u64>::new("add"), &(1, 2)).next().await;
        assert_fails(streamed.unwrap(), "has one reply");
        assert_fails(client.call(FAIL, &"seven".into()).await, "invalid digit");
        assert_fails(client.call(PANIC, &"at the disco".into()).await, "panicked: at the disco");
        assert!(
            assert_fails(client.call(PANIC, &"é".repeat(1 << 20)).await, "é...").to_string().len() < 10_000
        );
        let over = HostBuffer::zeroed(LIMIT_BYTES / 4).unwrap();
        assert_fails(client.call(BUMP, &over).await, &format!("limit of {LIMIT_BYTES}"));
        assert_fails(client.with_limit(1 << 20).call(MAKE, &(1 << 20)).await, "limit of 1048576");

        assert_ramp(&client.call(MAKE, &100_000).await.unwrap(), 0, 100_000);
        until_running(&client, 1).await;
        assert!(futures::poll!(&mut bystander[0]).is_pending());
    });
}

#[test]
fn a_stream_yields_its_replies_in_order_and_then_its_failure() {
    with_servers(async |client, _| {
        for (count, len) in [(0, 1), (2000, 3), (20, 1500), (7, 300_001)] {
            let mut ramps = client.stream(RAMPS, &(count, len, Some("that was all".into())));
            for first in 0..count {
                assert_ramp(&ramps.next().await.unwrap().unwrap(), first, len);
            }
            assert_fails(ramps.next().await.unwrap(), "that was all");
            assert!(ramps.next().await.is_none());
        }
        let ramps: Vec<_> = client.stream(RAMPS, &(3, 9, None)).try_collect().await.unwrap();
        assert_eq!(ramps.len(), 3);
    });
}

#[test]
fn a_deadline_fails_the_call_and_ends_its_handler() {
    with_servers(async |client, _| {
        let after = Duration::from_millis(40);
        let late = client.with_timeout(after).call(HANG, &ramp(0, 100_000)).await;
        assert!(matches!(late, Err(Error::Rpc { cause, .. }) if cause == RpcError::Timeout { after }));
        let endless = client.with_timeout(after).stream(RAMPS, &(u32::MAX, 10, None));
        assert_fails(endless.try_for_each(async |_| Ok(())).await, "timed out after 40ms");
        assert_fails(client.with_timeout(Duration::ZERO).call(ADD, &(1, 2)).await, "timed out");
        assert_eq!(client.with_timeout(Duration::MAX).call(ADD, &(1, 2)).await, Ok(3));
        until_running(&client, 0).await;
    });
}

#[test]
fn the_handler_sees_the_deadline_and_the_trace() {
    with_servers(async |client, _| {
        let parent: TraceContext = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01".parse().unwrap();
        let hour = Duration::from_secs(3600);
        let (left, trace) = client.with_timeout(hour).with_trace(parent).call(CONTEXT, &()).await.unwrap();
        assert!((hour / 2..=hour).contains(&left.unwrap()));
        assert_eq!(trace.unwrap().trace_id(), parent.trace_id());

        // A relay passes the trace on without being asked to.
        let relay = Router::new().route(CONTEXT, |(), _| async move { Ok(client.call(CONTEXT, &()).await?) });
        let client = client_of("shm", relay).await;
        let (_, trace) = client.with_trace(parent).call(CONTEXT, &()).await.unwrap();
        assert_eq!(trace.unwrap().trace_id(), parent.trace_id());
    });
}

#[test]
fn tower_layers_fit_both_ends() {
    run(async {
        let (entered, mut entries) = mpsc::unbounded_channel();
        let add = tower::service_fn(move |(a, b): (u64, u64)| {
            let (release, released) = oneshot::channel::<()>();
            entered.send(release).unwrap();
            async move { released.await.map(|()| a + b) }
        });
        let limited = ServiceBuilder::new().concurrency_limit(1).service(add);
        let client = client_of("tcp", Router::new().service(ADD, limited)).await;

        let calls = tokio::spawn(join_all((0..3).map(|number| client.service(ADD).oneshot((number, 1)))));
        for _ in 0..3 {
            let release = entries.recv().await.unwrap();
            assert_fails(client.call(RUNNING, &()).await, "no such method");
            assert!(entries.is_empty());
            release.send(()).unwrap();
        }
        assert_eq!(calls.await.unwrap(), [Ok(1), Ok(2), Ok(3)]);

        let hurried = ServiceBuilder::new().timeout(Duration::from_millis(20)).service(client.service(ADD));
        let mut late = Box::pin(hurried.oneshot((1, 1)));
        assert!(futures::poll!(&mut late).is_pending());
        // The handler starts first, since a call that arrives with its cancellation never has one.
        let mut release = entries.recv().await.unwrap();
        assert!(late.await.unwrap_err().is::<tower::timeout::error::Elapsed>());
        release.closed().await;
    });
}

#[test]
fn a_gentle_stop_answers_what_is_in_flight_and_refuses_the_rest() {
    run(async {
        let endpoint = settings("shm").bind("127.0.0.1:0").await.unwrap();
        let ((stop, stopped), (entered, mut entries)) = (oneshot::channel::<()>(), mpsc::unbounded_channel());
        let router = router().route(Method::<(), ()>::new("wait"), move |(), _| async move {
            let (release, released) = oneshot::channel::<()>();
            entered.send(release)?;
            Ok(released.await?)
        });
        let serving = tokio::spawn(router.serve(&endpoint).until(stopped));
        let peer = settings("shm").dial(endpoint.address()).await.unwrap();
        let in_flight = tokio::spawn(peer.client().call(Method::<(), ()>::new("wait"), &()));
        let release = entries.recv().await.unwrap();
        drop(stop);
        assert_fails(peer.client().call(ADD, &(1, 2)).await, "has stopped");
        release.send(()).unwrap();
        assert_eq!((in_flight.await.unwrap(), serving.await.unwrap()), (Ok(()), Ok(())));
        assert!(matches!(peer.gone().await, Ok(Error::Disconnected { .. })));

        let twice = Router::new().route(ADD, async |_, _| Ok(0)).route(ADD, async |_, _| Ok(1));
        assert_fails(twice.serve(&endpoint).await, "two handlers");
    });
}
