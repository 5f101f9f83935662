//! A grant's owner at the other end of a link, as a holder reaches it.

use std::sync::Arc;

use fanfold_core::memory::{Loan, Side};
use fanfold_core::{DataType, Error, Result};

use super::cards::Cards;
use super::held::{Direction, Local};
use super::near::Near;
use super::pipe::Pipe;
use super::place::Place;
use super::request::{LONGEST_REQUEST_BYTES, Means, Opened, Request, UNASKED_BYTES, Verb, Voucher, Way};
use super::runs::{Pages, Run, Runs};
use super::visit::{Doorway, Visit};
use super::{Party, Reach, WORD};
use crate::pipeline::Node;
use crate::pipeline::device::PROCESS;

/// Copying this much behind its request takes less time than a frame of its own.
const JOINED_BYTES: usize = 64 << 10;
/// A smaller put is in the cache, from where it is copied sooner than its pages are handed to the kernel.
const KEPT_BYTES: usize = 4 << 20;

/// See the [module](self).
pub struct There {
    pub node: Arc<Node>,
    pub party: Party,
    reach: Arc<Reach>,
    voucher: Voucher,
    cards: Option<Cards>,
    near: Option<Near>,
}

impl There {
    pub fn new(node: &Arc<Node>, party: Party, voucher: Voucher) -> Self {
        Self { node: node.clone(), party, reach: Reach::of(node), voucher, cards: None, near: None }
    }

    /// Returns the grant's size, whether it is writable, and the way to its pages if they can be mapped.
    pub async fn open(&mut self, dtype: DataType) -> Result<(usize, bool, Option<(Doorway, Pages)>)> {
        let (node, rank) = (&self.node, self.party.rank);
        let look = || match (self.reach.visit(node, rank), super::with_port(node, rank, |port| port.remote()))
        {
            (Some(visit), _) => (Means::Visit { token: visit.token, process: *PROCESS }, Some(visit), None),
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
        let (key, mut mapped) = (self.voucher.grant, None);
        let doorway = |visit: Arc<Visit>, window, gate| {
            let refused = |cause| Error::system(format_args!("map rank {rank}'s window"), cause);
            visit.doorway(window, gate, key).map_err(refused)
        };
        match (opened.way, visit, remote) {
            (Way::Mapped { window, gate, pages }, Some(visit), _) => {
                mapped = Some((doorway(visit, window, gate)?, pages));
            }
            (Way::Lent { window, gate, pages }, Some(visit), _) => {
                self.near = Some(Near::new(*window, doorway(visit, Run { offset: 0, len: 0 }, gate)?, pages));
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
        if let (Local::Device(data), Some(near)) = (&local, &self.near) {
            let is_done = match direction {
                Direction::Put => near.put(self, data, &local_runs, &runs).await?,
                Direction::Get => near.get(self, data, &local_runs, &runs).await?,
            };
            if is_done {
                return Ok(());
            }
        }
        if let (Local::Device(region), Some(_)) = (&local, &self.cards) {
            region.ready().await?;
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
                () = crate::control::sleep(self.node.runtime(), after) => return Err(Error::Timeout { rank, entered: true, after }),
            }
        }
        match direction {
            Direction::Put => self.put_in_frames(local, &local_runs, runs).await,
            Direction::Get => self.get_in_frames(&local.place(direction), &local_runs, runs).await,
        }
    }

    /// Sends a request, which so many bytes follow and so many answer.
    async fn ask(&self, verb: Verb, data_bytes: usize, answer_bytes: usize) -> Result<Pipe> {
        let (pipe, request) = self.begin(verb, data_bytes, answer_bytes)?;
        pipe.write_all(&request).await.map(|()| pipe)
    }

    /// Like [`Self::ask`], but leaves the request to be sent.
    fn begin(&self, verb: Verb, data_bytes: usize, answer_bytes: usize) -> Result<(Pipe, Vec<u8>)> {
        let request = postcard::to_stdvec(&Request { voucher: self.voucher, verb })
            .map_err(|cause| Error::system("write a request", cause))?;
        let (Party { rank, timeout, .. }, lane) =
            (&self.party, self.reach.next_lane(&self.node, self.party.rank));
        let (pipe, _) = Pipe::new(&self.node, *rank, lane, Some(request.len()), Some(*timeout));
        pipe.expect(request.len() + data_bytes, answer_bytes);
        Ok((pipe, request))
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

    async fn put_in_frames(&self, mut local: Local<'_>, local_runs: &Runs, runs: Runs) -> Result<()> {
        let bytes = runs.bytes();
        let is_asked_for = bytes > UNASKED_BYTES;
        let kept = (bytes >= KEPT_BYTES).then(|| Kept::new(self, &local)).flatten();
        let (mut pipe, mut request) =
            self.begin(Verb::Put(runs), bytes, WORD * (1 + usize::from(is_asked_for)))?;
        let place = local.place(Direction::Put);
        if let (Place::Host(data), ..=JOINED_BYTES) = (&place, bytes) {
            local_runs
                .list()
                .iter()
                .for_each(|run| data.view().part(run.offset, run.len).append_to(&mut request));
            pipe.write_all(&request).await?;
        } else {
            pipe.write_all(&request).await?;
            if is_asked_for {
                pipe.read_word().await?;
            }
            match (&place, &kept) {
                (Place::Host(data), Some(kept)) => {
                    pipe.write_host(*data, local_runs.cursor(), Some(kept.offset)).await?
                }
                _ => pipe.write(&place, local_runs).await?,
            }
        }
        pipe.read_word().await?;
        pipe.end(None);
        kept.into_iter().for_each(Kept::release);
        Ok(())
    }

    async fn get_in_frames(&self, place: &Place<'_>, local_runs: &Runs, runs: Runs) -> Result<()> {
        let bytes = runs.bytes();
        let mut pipe = self.ask(Verb::Get(runs), 0, bytes.max(1)).await?;
        match bytes {
            0 => pipe.read_all(&mut [0]).await?,
            _ => pipe.read(place, local_runs).await?,
        }
        pipe.end(None);
        Ok(())
    }
}

/// A put's buffer, which the kernel may send from until the owner has read all of the put.
struct Kept<'a> {
    owner: &'a There,
    offset: u64,
    loan: Option<Loan>,
}

impl<'a> Kept<'a> {
    fn new(owner: &'a There, local: &Local<'_>) -> Option<Self> {
        let Local::Host(buffers) = local else { return None };
        Some(Self {
            owner,
            offset: buffers.heap_offset(Side::Input)?,
            loan: buffers.lend(Side::Input, false),
        })
    }

    fn release(mut self) {
        self.loan = None;
    }
}

impl Drop for Kept<'_> {
    /// The put was broken off. Any answer to a later request shows that its frames have been read. Without
    /// one nothing does, since a socket goes on sending after it has been closed.
    fn drop(&mut self) {
        let Some(loan) = self.loan.take() else { return };
        let Ok((mut pipe, request)) = self.owner.begin(Verb::Get(Runs::default()), 0, 1) else {
            return loan.forfeit();
        };
        pipe.copy_kept();
        pipe.wait_for_ever();
        self.owner.node.runtime().spawn(async move {
            let answer = async {
                pipe.write_all(&request).await?;
                pipe.read_all(&mut [0]).await
            };
            match answer.await {
                Ok(()) => pipe.end(None),
                Err(Error::Window(_)) => {}
                Err(_) => loan.forfeit(),
            }
        });
    }
}
