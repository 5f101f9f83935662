//! The prefill service. It runs prompts through the model, and grants the pages that hold their caches.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use fanfold::rpc::{BoxError, Context, Replies, Router};
use fanfold::{Access, Ending, Endpoint, Grant, Window};
use fanfold_examples::Memory;
use tokio::sync::broadcast;

use crate::model::{Model, Token};
use crate::pages::{Allocator, PAGE, POOL_PAGES, Pages};
use crate::protocol::{Handover, PREFILL, RETURNS, Return};

/// How long a decoder that is alive may keep pages. One that dies loses them at once.
const LEASE: Duration = Duration::from_secs(30);

struct Service<M: Memory> {
    model: Model,
    pool: Window<M::Buffer>,
    allocator: Allocator,
    returns: broadcast::Sender<Return>,
}

pub async fn run<M: Memory>(memory: M) -> Result<()> {
    let service = Arc::new(Service::<M> {
        model: Model::new(),
        pool: Window::new(memory.upload(&vec![0.0; POOL_PAGES * PAGE])?)?,
        allocator: Allocator::new(),
        returns: broadcast::Sender::new(64),
    });
    let watched = service.clone();
    let router = Router::new()
        .route(PREFILL, |prompt, context| service.prefill(prompt, context))
        .stream(RETURNS, async move |(), _, replies| watched.tell_of_returns(replies).await);

    let endpoint = Endpoint::bind("127.0.0.1:0").await?;
    println!("{} {}", endpoint.address(), memory.describe());
    Ok(router.serve(&endpoint).await?)
}

impl<M: Memory> Service<M> {
    async fn prefill(self: Arc<Self>, prompt: Vec<Token>, context: Context) -> Result<Handover, BoxError> {
        let pages = self.allocator.allocate(prompt.len()).await?;
        let service = self.clone();
        let (mut cache, next) = tokio::task::spawn_blocking(move || service.model.prefill(&prompt)).await?;

        // The rest of the last page is cleared, or the decoder could read an earlier prompt's cache there.
        cache.resize(pages.numbers.len() * PAGE, 0.0);
        for (range, entries) in pages.ranges().zip(cache.chunks(PAGE)) {
            self.pool.write(range)?.store(entries)?;
        }

        let grant = self.pool.grant_pages(pages.ranges(), Access::Read)?;
        grant.expire_after(LEASE)?;
        let ticket = context.peer().ok_or("only peers are served")?.ticket(&grant)?;
        // The grant outlives this call, since the decoder reads after it has the reply.
        tokio::spawn(self.take_back(grant, pages));
        Ok(Handover { ticket, next })
    }

    /// Frees `pages` once nobody can read them any more.
    async fn take_back(self: Arc<Self>, grant: Grant<f32>, pages: Pages) {
        let trouble = loop {
            match grant.returned().await {
                Ok(Ending::Finished) => break None,
                Ok(ending) => break Some(ending.to_string()),
                Err(cause) => eprintln!("still waiting for pages {:?}: {cause}", pages.numbers),
            }
        };
        let numbers = pages.numbers.clone();
        drop(pages);
        _ = self.returns.send(Return { pages: numbers, trouble, free: self.allocator.free() });
    }

    async fn tell_of_returns(&self, replies: Replies<Return>) -> Result<(), BoxError> {
        let mut returns = self.returns.subscribe();
        // An empty one first, by which the caller knows that it will miss none.
        replies.send(&Return { pages: Vec::new(), trouble: None, free: self.allocator.free() }).await?;
        loop {
            replies.send(&returns.recv().await?).await?;
        }
    }
}
