//! Runs a [`Voter`] on messages, in lanes of the library's own. It needs a tokio runtime, real or paused.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use fanfold_actors::pipeline::{LaneId, Realm};
use fanfold_core::plan::neighbours;
use fanfold_core::{Error, Result};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use tokio::time::{Instant, sleep, timeout};

use super::voter::{Fate, GRACE, Survivors, Voter};
use crate::note::{decode, encode};
use crate::{Communicator, Message};

/// The lane of the notes. Other private lanes carry only collectives, so any number is free.
const NOTES: u64 = 0;
/// Nothing is sent in this lane, so a receive there ends only with the link.
const SILENCE: u64 = 1;

/// As long as a sleep can be without overflowing the clock, by a wide margin.
const LONGEST_SLEEP: Duration = Duration::from_secs(24 * 3600);

enum Event {
    Lost(usize, Error),
    Heard(Result<Message<u8>>),
    Learnt(usize, Fate),
    Sent,
}

impl Communicator {
    /// Agrees with the other ranks on the survivors, who need not include this one. A rank calls this at
    /// most once, and then closes. `inquire` finds out what became of a rank whose link has ended.
    /// Dropping it abandons the vote, which the others learn when this rank closes.
    #[doc(hidden)]
    pub async fn agree<F>(&self, offer: Vec<u8>, inquire: impl Fn(usize) -> F) -> Result<Survivors>
    where
        F: Future<Output = Fate>,
    {
        let (rank, world, started) = (self.rank(), self.world_size(), Instant::now());
        let (notes, silence) = (&self.private(NOTES), &self.private(SILENCE));
        let mut voter = Voter::new(rank, world, offer, self.timeout);
        let (mut inbox, mut watched) = (notes.messages::<u8>(), BTreeSet::from([rank]));
        let (mut watches, mut inquiries, mut sends) =
            (FuturesUnordered::new(), FuturesUnordered::new(), FuturesUnordered::new());
        let mut wanted: Vec<_> = neighbours(rank, world).collect();
        let mut alarm = Duration::ZERO;
        loop {
            for peer in wanted.drain(..).filter(|&peer| watched.insert(peer)) {
                watches.push(async move { (peer, silence.recv_vec::<u8>(peer).await.err()) });
            }
            // A report names the links that have ended, and a rank's last notes come before its fate.
            let mut next = async || {
                tokio::select! {
                    biased;
                    Some((peer, Some(cause))) = watches.next() => Event::Lost(peer, cause),
                    Some(message) = inbox.next() => Event::Heard(message),
                    Some((peer, fate)) = inquiries.next() => Event::Learnt(peer, fate),
                    Some(()) = sends.next() => Event::Sent,
                    else => std::future::pending().await,
                }
            };
            let mut events = Vec::new();
            let pause = alarm.saturating_sub(started.elapsed()).min(LONGEST_SLEEP);
            if !pause.is_zero() {
                tokio::select! {
                    biased;
                    event = next() => events.push(event),
                    () = sleep(pause) => {}
                }
            }
            events.extend(std::iter::from_fn(|| tokio::task::unconstrained(next()).now_or_never()));

            let now = started.elapsed();
            if now > alarm.saturating_add(GRACE) {
                voter.resume(now);
            }
            for event in events {
                match event {
                    Event::Lost(_, cause @ (Error::Closed | Error::ActorFailed { .. })) => return Err(cause),
                    Event::Lost(peer, _) => {
                        voter.lose(peer);
                        inquiries.push(inquire(peer).map(move |fate| (peer, fate)));
                    }
                    Event::Heard(Ok(Message { from, data })) => voter.hear(from, decode(from, &data)?, now),
                    Event::Learnt(peer, fate) => voter.learn(peer, fate),
                    // The watches report the losses that matter.
                    Event::Heard(Err(_)) | Event::Sent => {}
                }
            }
            if voter.decision.is_none() && voter.outbox.is_empty() {
                alarm = voter.advance(now)?;
            }
            while let Some((to, note)) = voter.outbox.pop_front() {
                let bytes: Arc<[u8]> = encode(&note)?.into();
                for &peer in to.iter().filter(|&&peer| peer != rank) {
                    let bytes = bytes.clone();
                    sends.push(async move { drop(notes.send(&*bytes, peer).await) });
                }
                if to.contains(&rank) {
                    voter.hear(rank, note, now);
                }
                wanted.extend(to);
                alarm = now;
            }
            if let Some(survivors) = voter.decision.take() {
                // A rank that this misses learns the decision by inquiring.
                let _ = timeout(GRACE, sends.collect::<()>()).await;
                return Ok(survivors);
            }
            wanted.push(voter.leader());
        }
    }

    fn private(&self, number: u64) -> Self {
        self.in_lane(LaneId { realm: Realm::Private, number }).with_timeout(Duration::MAX)
    }
}
