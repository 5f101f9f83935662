//! Rank 0 serves HTTP, and tells the other ranks of each request. A request is a lane and a task.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::Result;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::sse::{Event, Sse};
use axum::routing::post;
use axum::{Json, Router};
use fanfold::{Communicator, Error};
use futures::future::try_join_all;
use futures::{Stream, StreamExt, stream};
use serde::Deserialize;
use serde_json::json;
use tokio::net::TcpListener;
use tokio::sync::{Semaphore, mpsc};

use crate::model::Model;
use crate::text::Text;

/// Each request holds a cache on every rank.
const MOST_REQUESTS: usize = 64;

struct Server {
    comm: Communicator,
    model: Model,
    text: Text,
    default_tokens: usize,
    next_lane: AtomicU64,
    places: Arc<Semaphore>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Request {
    prompt: String,
    max_tokens: Option<usize>,
}

type Refusal = (StatusCode, String);

pub async fn lead(comm: Communicator, model: Model, text: Text, at: SocketAddr, tokens: usize) -> Result<()> {
    let listener = TcpListener::bind(at).await?;
    println!("serving POST http://{}/generate", listener.local_addr()?);
    let places = Arc::new(Semaphore::new(MOST_REQUESTS));
    let server = Server { comm, model, text, default_tokens: tokens, next_lane: 0.into(), places };
    let routes = Router::new().route("/generate", post(generate)).with_state(Arc::new(server));
    Ok(axum::serve(listener, routes).await?)
}

/// The other ranks. A message, unlike a collective, may be awaited for ever.
pub async fn follow(comm: Communicator, model: Model) -> Result<()> {
    let model = Arc::new(model);
    loop {
        let order = match comm.recv_vec::<u64>(0).await {
            Err(Error::PeerGone { .. }) => return Ok(()),
            order => order?.data,
        };
        let (model, lane, most) = (model.clone(), comm.lane(order[0]), order[1] as usize);
        let prompt = order[2..].iter().map(|&token| token as u32).collect();
        tokio::spawn(async move {
            // Rank 0 hears of a failed call too, and tells the client.
            if let Err(cause) = model.generate(lane, prompt, most).time().await
                && !cause.is::<Error>()
            {
                eprintln!("a request failed: {cause:#}");
            }
        });
    }
}

async fn generate(
    State(server): State<Arc<Server>>,
    Json(request): Json<Request>,
) -> Result<Sse<impl Stream<Item = Result<Event, Infallible>>>, Refusal> {
    let refuse = |status| move |cause: anyhow::Error| (status, format!("{cause:#}\n"));
    let (invalid, unavailable) = (refuse(StatusCode::BAD_REQUEST), refuse(StatusCode::SERVICE_UNAVAILABLE));
    let place = server.places.clone().try_acquire_owned();
    let place = place.or(Err((StatusCode::TOO_MANY_REQUESTS, "the server is full\n".into())))?;
    let prompt = server.text.encode(&request.prompt).map_err(invalid)?;
    let most = request.max_tokens.unwrap_or(server.default_tokens);
    server.model.check_fit(&prompt, most).map_err(invalid)?;

    // It holds at most `most` events, and a client that reads slowly holds up no rank.
    let (events, mut received) = mpsc::unbounded_channel();
    tokio::spawn(async move {
        let last = server.answer(prompt, most, &events).await;
        drop((events.send(last), place));
    });
    // Until the first token there is still time for a status code.
    let first = received.recv().await.transpose().map_err(unavailable)?;
    let rest = stream::poll_fn(move |cx| received.poll_recv(cx));
    let failed = |cause: anyhow::Error| event("error", json!({ "error": format!("{cause:#}") }));
    Ok(Sse::new(stream::iter(first).chain(rest.map(move |event| event.unwrap_or_else(failed))).map(Ok)))
}

impl Server {
    /// Sends an event for each token, and returns the last event.
    async fn answer(
        &self,
        prompt: Vec<u32>,
        most: usize,
        events: &mpsc::UnboundedSender<Result<Event>>,
    ) -> Result<Event> {
        let lane = self.next_lane.fetch_add(1, Ordering::Relaxed);
        let order: Vec<u64> =
            [lane, most as u64].into_iter().chain(prompt.iter().map(|&t| t.into())).collect();
        let mut generation = self.model.generate(self.comm.lane(lane), prompt, most);
        try_join_all((1..self.comm.world_size()).map(|rank| self.comm.send(&order, rank))).await?;

        let (mut decode, mut count) = (self.text.decoder(), 0);
        // Once the client has gone the generation is dropped, which ends it on every rank.
        while let Some(token) =
            tokio::select! { token = generation.next() => token?, () = events.closed() => None }
        {
            let _ = events.send(Ok(event("token", json!({ "token": token, "text": decode(token)? }))));
            count += 1;
        }
        Ok(event("done", json!({ "tokens": count })))
    }
}

fn event(name: &str, data: serde_json::Value) -> Event {
    Event::default().event(name).data(data.to_string())
}
