//! The service that the tests call.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use fanfold::rpc::{BoxError, Call, Client, Method, Router, Streaming};
use fanfold::{HostBuffer, TraceContext};
use futures::FutureExt;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Barrier;

pub const LIMIT_BYTES: usize = 24 << 20;
pub const PARTY: usize = 300;

#[derive(Debug, Serialize, Deserialize)]
pub struct Batch {
    pub name: String,
    pub tensors: BTreeMap<String, HostBuffer<u32>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mask: Option<HostBuffer<u8>>,
}

pub const ADD: Method<(u64, u64), u64> = Method::new("add");
pub const ECHO: Method<Batch, Batch> = Method::new("echo");
/// Adds one to each element, in place.
pub const BUMP: Method<HostBuffer<u32>, HostBuffer<u32>> = Method::new("bump");
/// Keeps its argument, and returns the one that it kept before.
pub const SWAP: Method<HostBuffer<u32>, Option<HostBuffer<u32>>> = Method::new("swap");
/// A fresh [`ramp`] of so many elements.
pub const MAKE: Method<usize, HostBuffer<u32>> = Method::new("make");
pub const FAIL: Method<String, u32> = Method::new("fail");
pub const PANIC: Method<String, ()> = Method::new("panic");
/// Replies once [`PARTY`] calls are waiting.
pub const MEET: Method<usize, usize> = Method::new("meet");
/// Keeps its argument and never replies. It is watched.
pub const HANG: Method<HostBuffer<u32>, ()> = Method::new("hang");
/// The time left and the trace, as the handler sees them.
pub const CONTEXT: Method<(), (Option<Duration>, Option<TraceContext>)> = Method::new("context");
/// So many ramps of a length, each starting at its number, and then the failure, if any. It is watched.
pub const RAMPS: Streaming<(u32, usize, Option<String>), HostBuffer<u32>> = Streaming::new("ramps");
/// How many watched handlers exist.
pub const RUNNING: Method<(), usize> = Method::new("running");
/// How many ramps have been made.
pub const MADE: Method<(), usize> = Method::new("made");

pub fn ramp(first: u32, len: usize) -> HostBuffer<u32> {
    let mut buffer = HostBuffer::zeroed(len).unwrap();
    // Unoptimised code is slow to touch every element.
    (0..len).step_by(61).chain(len.checked_sub(1)).for_each(|index| buffer[index] = first + index as u32);
    buffer
}

#[track_caller]
pub fn assert_ramp(values: &[u32], first: u32, len: usize) {
    assert!(*values == *ramp(first, len), "it is not the ramp of {len} from {first}");
}

pub fn router() -> Router {
    let (watched, made) = (Arc::new(()), Arc::new(AtomicUsize::new(0)));
    let watch = Arc::downgrade(&watched);
    let (party, kept) = (Arc::new(Barrier::new(PARTY)), Arc::new(Mutex::new(None)));
    let make = {
        let made = made.clone();
        move |first, len| {
            made.fetch_add(1, SeqCst);
            ramp(first, len)
        }
    };
    let (make_one, watch_one, watched) = (make.clone(), watch.clone(), Arc::new(watched));
    Router::new()
        .limit(LIMIT_BYTES as u64)
        .route(ADD, async |(a, b), _| Ok(a + b))
        .route(ECHO, async |batch, _| Ok(batch))
        .route(BUMP, async |mut values, _| {
            values.iter_mut().for_each(|value| *value += 1);
            Ok(values)
        })
        .route(SWAP, move |values, _| async move { Ok(kept.lock().replace(values)) })
        .route(MAKE, move |len, _| async move { Ok(make_one(0, len)) })
        .route(FAIL, async |text, _| Ok(text.parse()?))
        .route(PANIC, async |text, _| panic!("{text}"))
        .route(MEET, move |number, _| async move { Ok(party.wait().map(|_| number).await) })
        .route(HANG, move |values, _| async move {
            let _held = (watch_one.upgrade(), values);
            std::future::pending().await
        })
        .route(CONTEXT, async |(), call| Ok((call.deadline().map(|end| end - Instant::now()), call.trace())))
        .stream(RAMPS, move |(count, len, failure), _, replies| async move {
            let _held = watch.upgrade();
            for first in 0..count {
                replies.send(&make(first, len)).await?;
            }
            failure.map(BoxError::from).map_or(Ok(()), Err)
        })
        .route(RUNNING, move |(), _| async move { Ok(Arc::strong_count(&*watched) - 1) })
        .route(MADE, move |(), _| async move { Ok(made.load(SeqCst)) })
}

/// Polls each call once, which sends it.
pub fn launch<R>(calls: impl IntoIterator<Item = Call<R>>) -> Vec<Call<R>> {
    let is_pending = |call: &mut Call<R>| tokio::task::unconstrained(call).now_or_never().is_none();
    calls.into_iter().filter_map(|mut call| is_pending(&mut call).then_some(call)).collect()
}

/// What a client process does before it is ready. It keeps the result.
pub async fn call_as(habit: &str, client: &Client) -> Box<dyn Send> {
    let calls: Box<dyn Send> = match habit {
        "hanger" => Box::new(launch((0..3).map(|_| client.call(HANG, &ramp(0, 1))))),
        "hurrier" => {
            Box::new(launch([client.with_timeout(Duration::from_millis(200)).call(HANG, &ramp(0, 1))]))
        }
        "hoarder" => Box::new(launch((0..1000).map(|_| client.call(MAKE, &(1 << 20))))),
        "donor" => Box::new(client.call(SWAP, &ramp(7, 500_000)).await.unwrap()),
        _ => panic!("{habit}"),
    };
    // Calls leave in order, so the others have arrived once this is answered.
    client.call(ADD, &(1, 1)).await.unwrap();
    calls
}
