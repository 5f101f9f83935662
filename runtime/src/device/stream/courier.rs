//! How the [carrier](super::carrier)'s thread moves a message: its description, and then each chunk, as
//! messages between the hosts.

use std::collections::VecDeque;
use std::pin::pin;

use fanfold_core::{Description, Error, Result};

use super::health::Health;
use super::messages::{Sequence, disagreement};
use crate::futures::block_on;
use crate::{Communicator, note};

/// The receive that follows a send in one call.
#[derive(Clone, Copy)]
pub(super) struct Expected {
    pub from: usize,
    pub chunks: usize,
}

pub(super) struct Courier<'a> {
    health: &'a Health,
    /// Its receives time out too.
    comm: Communicator,
    /// What came of the expected message while the send was waiting.
    early: VecDeque<Vec<u8>>,
}

impl<'a> Courier<'a> {
    pub fn new(health: &'a Health, sequence: Sequence) -> Self {
        let comm = health.comm.lane(sequence as u64).with_timeout(health.comm.timeout);
        Self { health, comm, early: VecDeque::new() }
    }

    /// Sends a chunk, after the `description` if it is the first.
    pub fn send(
        &mut self,
        to: usize,
        description: Option<Description>,
        chunk: &[u8],
        expected: Option<Expected>,
    ) -> Result<()> {
        let Self { health, comm, early } = self;
        let sending = async {
            if let Some(description) = description {
                note::say(comm, to, &description).await?;
            }
            comm.send(chunk, to).await
        };
        // The peer may take nothing until its own send has finished. A failure is left for the receive.
        let receiving = async {
            while let Some(Expected { from, .. }) = expected.filter(|expected| early.len() <= expected.chunks)
                && let Ok(message) = comm.recv_vec(from).await
            {
                early.push_back(message.data);
            }
            std::future::pending().await
        };
        unless_failed(health, async {
            tokio::select! { biased; sent = sending => sent, never = receiving => never }
        })
    }

    /// Receives a chunk, after a description that must be `wanted` if it is the first.
    pub fn receive(&mut self, from: usize, wanted: Option<Description>, chunk: &mut [u8]) -> Result<()> {
        let Self { health, comm, early } = self;
        unless_failed(health, async {
            if let Some(wanted) = wanted {
                let sent = match early.pop_front() {
                    Some(bytes) => note::decode(from, &bytes)?,
                    None => note::hear(comm, from).await?,
                };
                if sent != wanted {
                    return Err(disagreement(comm.rank(), [sent, wanted]));
                }
            }
            let len = match early.pop_front() {
                Some(bytes) => {
                    if let Some(place) = chunk.get_mut(..bytes.len()) {
                        place.copy_from_slice(&bytes);
                    }
                    bytes.len()
                }
                None => comm.recv(chunk, from).await?,
            };
            let problem = || format!("read: a chunk has {len} bytes where {} were announced", chunk.len());
            if len == chunk.len() { Ok(()) } else { Err(Error::Value { rank: from, problem: problem() }) }
        })
    }
}

/// A lane that closes does not end its messages, so they watch for that themselves.
fn unless_failed(health: &Health, call: impl Future<Output = Result<()>>) -> Result<()> {
    let mut either = pin!(async {
        tokio::select! { biased; outcome = call => outcome, failure = health.failure() => Err(failure) }
    });
    block_on(&mut |cx| either.as_mut().poll(cx))
}
