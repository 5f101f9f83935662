//! A grant's owner at the other end of a link, as a holder reaches it.

use std::sync::Arc;

use fanfold_core::{DataType, Error, Result};

use super::cards::Cards;
use super::held::{Direction, Local};
use super::pipe::Pipe;
use super::place::Place;
use super::request::{LONGEST_REQUEST_BYTES, Means, Opened, Request, UNASKED_BYTES, Verb, Voucher, Way};
use super::runs::{Pages, Runs};
use super::visit::Doorway;
use super::{Party, Reach, WORD};
use crate::pipeline::Node;

/// See the [module](self).
pub struct There {
    pub node: Arc<Node>,
    pub party: Party,
    reach: Arc<Reach>,
    voucher: Voucher,
    cards: Option<Cards>,
}

impl There {
    pub fn new(node: &Arc<Node>, party: Party, voucher: Voucher) -> Self {
        Self { node: node.clone(), party, reach: Reach::of(node), voucher, cards: None }
    }

    /// Returns the grant's size, whether it is writable, and the way to its pages if they can be mapped.
    pub async fn open(&mut self, dtype: DataType) -> Result<(usize, bool, Option<(Doorway, Pages)>)> {
        let (node, rank) = (&self.node, self.party.rank);
        let look = || match (self.reach.visit(node, rank), super::with_port(node, rank, |port| port.remote()))
        {
            (Some(visit), _) => (Means::Visit(visit.token), Some(visit), None),
            (None, Some(remote)) => (Means::Cards, None, Some(remote)),
            (None, None) => (Means::Frames, None, None),
        };
        let offered = look().0;
        let mut opened = self.ask_to_open(dtype, offered).await?;
        // The link may have opened only for that request.
        let (means, visit, remote) = look();
        if offered == Means::Frames && means != offered {
            opened = self.ask_to_open(dtype, means).await?;
        }
        let mut mapped = None;
        match (opened.way, visit, remote) {
            (Way::Mapped { window, gate, pages }, Some(visit), _) => {
                let refused = |cause| Error::system(format_args!("map rank {rank}'s window"), cause);
                mapped = Some((visit.doorway(window, gate, self.voucher.grant).map_err(refused)?, pages));
            }
            (Way::Exposed { keys, pages }, _, Some(remote)) => {
                self.cards = Some(Cards { remote, keys, pages })
            }
            _ => {}
        }
        Ok((opened.len_bytes, opened.is_writable, mapped))
    }

    /// Does a put or a get on pages that are not mapped.
    pub async fn transfer(
        &self,
        direction: Direction,
        mut local: Local<'_>,
        local_runs: Runs,
        runs: Runs,
    ) -> Result<()> {
        if let (Local::Device(region), Some(_)) = (&local, &self.cards) {
            region.ready()?.await?;
        }
        let by_cards =
            self.cards.as_ref().and_then(|cards| cards.start(direction, &local, &local_runs, &runs));
        if let Some(transfer) = by_cards {
            let Party { rank, timeout: after, .. } = self.party;
            tokio::select! {
                biased;
                outcome = transfer => match outcome {
                    Ok(()) => return Ok(()),
                    // Frames find another way if a rail has failed, and otherwise bring the owner's reason.
                    Err(cause) => tracing::debug!(peer = rank, %cause, "an access is made again in frames"),
                },
                () = super::sleep(self.node.runtime(), after) => return Err(Error::Timeout { rank, entered: true, after }),
            }
        }
        self.transfer_in_frames(direction, &local.place(direction), &local_runs, runs).await
    }

    /// Sends a request, which so many bytes follow and so many answer.
    async fn ask(&self, verb: Verb, data_bytes: usize, answer_bytes: usize) -> Result<Pipe> {
        let request = postcard::to_stdvec(&Request { voucher: self.voucher, verb })
            .map_err(|cause| Error::system("write a request", cause))?;
        let (Party { rank, timeout, .. }, lane) =
            (&self.party, self.reach.next_lane(&self.node, self.party.rank));
        let (pipe, _) = Pipe::new(&self.node, *rank, lane, Some(request.len()), Some(*timeout));
        pipe.expect(request.len() + data_bytes, answer_bytes);
        pipe.write_all(&request).await.map(|()| pipe)
    }

    pub async fn ask_for_word(&self, verb: Verb) -> Result<u64> {
        let mut pipe = self.ask(verb, 0, WORD).await?;
        pipe.read_word().await.inspect(|_| pipe.end(None))
    }

    async fn ask_to_open(&self, dtype: DataType, means: Means) -> Result<Opened> {
        let mut pipe = self.ask(Verb::Open(dtype, means), 0, WORD).await?;
        let mut opened = vec![0; (pipe.read_word().await? as usize).min(LONGEST_REQUEST_BYTES)];
        pipe.expect_more(opened.len());
        pipe.read_all(&mut opened).await?;
        pipe.end(None);
        postcard::from_bytes(&opened)
            .map_err(|cause| Error::system(format_args!("read rank {}'s grant", self.party.rank), cause))
    }

    async fn transfer_in_frames(
        &self,
        direction: Direction,
        place: &Place<'_>,
        local: &Runs,
        remote: Runs,
    ) -> Result<()> {
        let bytes = remote.bytes();
        let mut pipe;
        if direction == Direction::Put {
            let is_asked_for = bytes > UNASKED_BYTES;
            pipe = self.ask(Verb::Put(remote), bytes, WORD * (1 + usize::from(is_asked_for))).await?;
            if is_asked_for {
                pipe.read_word().await?;
            }
            pipe.write(place, local).await?;
            pipe.read_word().await?;
        } else {
            pipe = self.ask(Verb::Get(remote), 0, bytes.max(1)).await?;
            match bytes {
                0 => pipe.read_all(&mut [0]).await?,
                _ => pipe.read(place, local).await?,
            }
        }
        pipe.end(None);
        Ok(())
    }
}
