//! Greedy generation. All ranks run the same loop, and so make the same calls.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use fanfold::Communicator;

use crate::exchange::Exchange;
use crate::model::{Cache, Model};

/// A long prompt is read in pieces, which bounds memory and lets other requests in between.
const PROMPT_PIECE: usize = 128;

pub struct Generation<'a> {
    model: &'a Model,
    cache: Cache,
    ranks: Exchange,
    /// The tokens that the model has yet to read.
    unread: Vec<u32>,
    /// How many more tokens may be made.
    left: usize,
}

/// The tokens of a generation, and its pace after the first.
pub struct Timed {
    pub tokens: Vec<u32>,
    pub elapsed: Duration,
    pub communicating: Duration,
}

impl Model {
    pub fn check_fit(&self, prompt: &[u32], most: usize) -> Result<()> {
        let (len, room) = (prompt.len(), self.config.max_position_embeddings);
        ensure!(len > 0 && most > 0, "give a prompt, and ask for at least one token");
        ensure!(len.saturating_add(most) <= room, "{len} tokens and {most} more exceed the model's {room}");
        Ok(())
    }

    pub fn generate(&self, lane: Communicator, prompt: Vec<u32>, most: usize) -> Generation<'_> {
        Generation {
            model: self,
            cache: self.cache(),
            ranks: Exchange::new(lane),
            unread: prompt,
            left: most,
        }
    }
}

impl Generation<'_> {
    pub async fn next(&mut self) -> Result<Option<u32>> {
        if self.left == 0 {
            return Ok(None);
        }
        let mut token = 0;
        for piece in self.unread.chunks(PROMPT_PIECE) {
            token = self.model.next_token(piece, &mut self.cache, &mut self.ranks).await?;
            tokio::task::yield_now().await;
        }
        self.left = if self.model.config.ends_text(token) { 0 } else { self.left - 1 };
        self.unread = vec![token];
        Ok(Some(token))
    }

    pub async fn time(mut self) -> Result<Timed> {
        let mut tokens = Vec::from_iter(self.next().await?);
        let (start, before) = (Instant::now(), self.ranks.spent);
        while let Some(token) = self.next().await? {
            tokens.push(token);
        }
        Ok(Timed { tokens, elapsed: start.elapsed(), communicating: self.ranks.spent - before })
    }
}

impl Drop for Generation<'_> {
    /// Frees the other ranks if this one stops between two calls: a dropped collective closes its lane.
    fn drop(&mut self) {
        if self.left > 0 {
            drop(self.ranks.lane.barrier());
        }
    }
}

impl Timed {
    pub fn tokens_per_second(&self) -> f64 {
        (self.tokens.len() - 1) as f64 / self.elapsed.as_secs_f64()
    }
}
