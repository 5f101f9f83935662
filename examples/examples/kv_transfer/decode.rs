//! The decode service. It fetches each prompt's cache from the prefill service, and generates from there.

use std::sync::Arc;

use anyhow::Result;
use fanfold::rpc::{BoxError, Replies, Router};
use fanfold::{Address, Endpoint, Peer};
use fanfold_examples::{Memory, crash};

use crate::model::{Choice, ENTRY, Model, Token};
use crate::pages::PAGE;
use crate::protocol::{GENERATE, Handover, PREFILL};

struct Service<M> {
    model: Model,
    memory: M,
    prefill: Peer,
    killed_after: Option<usize>,
}

pub async fn run(prefill: &Address, killed_after: Option<usize>, memory: impl Memory) -> Result<()> {
    let (prefill, endpoint) = (Peer::connect(prefill).await?, Endpoint::bind("127.0.0.1:0").await?);
    println!("{} {}", endpoint.address(), memory.describe());
    let service = Arc::new(Service { model: Model::new(), memory, prefill: prefill.clone(), killed_after });
    let router = Router::new().stream(GENERATE, async move |(prompt, count), _, replies| {
        service.generate(prompt, count, replies).await
    });
    tokio::select! {
        served = router.serve(&endpoint) => Ok(served?),
        // It is of no use alone. Its scheduler would start it again.
        cause = prefill.gone() => Err(cause?.into()),
    }
}

impl<M: Memory> Service<M> {
    async fn generate(
        self: Arc<Self>,
        prompt: Vec<Token>,
        count: usize,
        replies: Replies<Choice>,
    ) -> Result<(), BoxError> {
        // In a task, which goes on if the client hangs up. Otherwise the pages would stay out until their
        // grant expired.
        let (mut cache, mut next) = tokio::spawn(self.clone().fetch(prompt)).await??;
        for _ in 0..count {
            replies.send(&next).await?;
            next = self.model.advance(&mut cache, next.token);
        }
        Ok(())
    }

    /// A prompt's cache, and the token that follows it.
    async fn fetch(self: Arc<Self>, prompt: Vec<Token>) -> fanfold::Result<(Vec<f32>, Choice)> {
        let Handover { ticket, next } = self.prefill.client().call(PREFILL, &prompt).await?;
        let pages = self.prefill.open(&ticket).await?;
        if let Some(count) = self.killed_after {
            pages.get(&mut self.memory.upload(&vec![0.0; count * PAGE])?, 0).await?;
            crash();
        }
        // One get gathers the scattered pages. The prefill service runs no handler for it.
        let mut cache = self.memory.upload(&vec![0.0; prompt.len() * ENTRY])?;
        pages.get(&mut cache, 0).await?;
        pages.finish().await?;
        Ok((M::download(&cache)?, next))
    }
}
