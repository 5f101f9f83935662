//! How a grant ends and its pages come back, and how its owner waits for either.

use std::sync::Arc;
use std::time::Duration;

use fanfold_core::{Error, Result, WindowError};
use parking_lot::MutexGuard;
use tokio::task::AbortHandle;

use super::{Granted, State};
use crate::control::sleep;
use crate::pipeline::reach::pool::Claim;
use crate::pipeline::reach::{Ending, Notice, Party};

/// A holder tells nobody when it leaves a gate, so the owner looks: soon at first, and seldom if the
/// holder has been stopped.
const LOOKS: (Duration, Duration) = (Duration::from_millis(1), Duration::from_millis(64));
/// A holder that is running leaves within one slice of its copy, which is sooner than a timer can ring.
const EAGER_LOOKS: usize = 64;

impl Granted {
    /// Ends the grant `after` so long, in place of any time that was set before.
    pub fn expire_after(self: &Arc<Self>, after: Duration) -> Result<()> {
        let (mut state, this, expiry) = (self.open_state(None)?, self.clone(), sleep(self.runtime, after));
        let timer = self.runtime.spawn(async move {
            expiry.await;
            // Aborting comes too late for a timer that has rung, so it looks whether it has been replaced.
            let is_current = |timer: &AbortHandle| timer.id() == tokio::task::id();
            if let Ok(state) = this.open_state(None)
                && state.expiry.as_ref().is_some_and(is_current)
            {
                this.end_in(state, Ending::Expired);
            }
        });
        state.expiry.replace(timer.abort_handle()).inspect(AbortHandle::abort);
        Ok(())
    }

    /// Ends the grant, unless it has ended.
    pub fn end(self: &Arc<Self>, ending: Ending) {
        if let Ok(state) = self.open_state(None) {
            self.end_in(state, ending);
        }
    }

    pub(super) fn end_in(self: &Arc<Self>, mut state: MutexGuard<'_, State>, ending: Ending) {
        state.ending = Some(ending);
        state.expiry.take().inspect(AbortHandle::abort);
        state.entrances.iter().for_each(|(_, entrance)| entrance.shut());
        for holder in &mut state.holders {
            holder.shut_out();
            holder.reach.delist(holder.id.1, self.id);
        }
        let is_back = Self::take_back(&mut state);
        drop(state);
        self.changed.notify_waiters();
        if !is_back {
            self.runtime.spawn(self.clone().watch_until_back());
        }
    }

    fn take_back(state: &mut State) -> bool {
        state.entrances.retain(|(_, entrance)| !entrance.is_clear());
        if state.entrances.is_empty() {
            state.claim = state.claim.take().and_then(|claim| Arc::try_unwrap(claim).err());
        }
        state.claim.is_none()
    }

    async fn watch_until_back(self: Arc<Self>) {
        let (mut looks, mut pause) = (0, LOOKS.0);
        while !Self::take_back(&mut self.state.lock()) {
            looks += 1;
            if looks <= EAGER_LOOKS {
                tokio::task::yield_now().await;
            } else {
                tokio::time::sleep(pause).await;
                pause = LOOKS.1.min(2 * pause);
                if let Err(cause) = self.check_device().await {
                    self.state.lock().failure = Some(cause);
                    break;
                }
            }
        }
        self.changed.notify_waiters();
    }

    /// Work on a GPU that has failed never lets go of its memory.
    async fn check_device(&self) -> Result<()> {
        let Some(window) = self.state.lock().claim.as_ref().and_then(Claim::on_device) else { return Ok(()) };
        let nothing = window.gpu().batch(0)?.submit();
        nothing.await
    }

    async fn until<T>(&self, mut look: impl FnMut(&mut State) -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            if let Some(found) = look(&mut self.state.lock()) {
                return found;
            }
            changed.await;
        }
    }

    /// Like [`Self::until`], for what only a holder's request can bring about.
    async fn until_told<T>(&self, mut look: impl FnMut(&mut State) -> Option<T>) -> T {
        let (mut vigils, mut watched) = (Vec::new(), 0);
        self.until(|state| {
            look(state).or_else(|| {
                vigils.extend(
                    state.holders[watched..].iter().filter_map(|holder| holder.reach.vigil(holder.id.1)),
                );
                watched = state.holders.len();
                None
            })
        })
        .await
    }

    /// Resolves when the grant has ended.
    pub(crate) async fn ended(&self) {
        self.until(|state| state.ending.as_ref().map(drop)).await
    }

    /// The next notice. It fails once for each holder that goes, and for good when the grant has ended.
    pub async fn notified(&self) -> Result<Notice> {
        self.until_told(|state| match (state.notices.pop_front(), &state.ending) {
            (Some(notice), _) => Some(notice.map_err(|cause| *cause)),
            (None, Some(Ending::HolderGone(cause))) => Some(Err(cause.clone())),
            (None, ending) => ending.as_ref().map(|_| Err(WindowError::Revoked.into())),
        })
        .await
    }

    /// Resolves when the grant has ended and its pages are back. It fails if a holder stays inside its
    /// gate for the whole of its timeout, or if their GPU has failed.
    pub async fn returned(&self) -> Result<Ending> {
        let ending = self.until_told(|state| state.ending.clone()).await;
        loop {
            let party = self.state.lock().holder_inside();
            let after = party.as_ref().map_or(Duration::MAX, |party| party.timeout);
            tokio::select! {
                biased;
                outcome = self.until(|state| state.outcome()) => return outcome.map(|()| ending),
                () = async { sleep(self.runtime, after).await } => {}
            }
            let still_inside = self.state.lock().holder_inside();
            if let Some(party) = still_inside {
                return Err(party.blame(Error::Timeout { rank: party.rank, entered: true, after }));
            }
        }
    }
}

impl State {
    fn outcome(&self) -> Option<Result<()>> {
        if self.claim.is_none() { Some(Ok(())) } else { self.failure.clone().map(Err) }
    }

    fn holder_inside(&self) -> Option<Party> {
        let id = self.entrances.iter().find_map(|(holder, _)| *holder)?;
        self.holders.iter().find(|holder| holder.id == id).map(|holder| holder.party.clone())
    }
}
