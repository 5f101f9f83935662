//! What an owner does for an access, whether a peer or this process makes it.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use fanfold_core::{Error, Result, View, ViewMut, WindowError};

use super::{Granted, HolderId};
use crate::pipeline::reach::place::{Place, copy};
use crate::pipeline::reach::pool::Claim;
use crate::pipeline::reach::{Atomic, Run, Runs, WORD};

impl Granted {
    /// Checks an access, and returns the claim to make it under and where its runs are in the window.
    pub(crate) fn locate(
        &self,
        holder: Option<HolderId>,
        runs: Runs,
        writes: bool,
    ) -> Result<(Arc<Claim>, Runs)> {
        let claim = self.claim(holder)?;
        if writes && !self.is_writable {
            return Err(WindowError::ReadOnly.into());
        }
        if let Some(run) = runs.list().iter().find(|run| run.end() > self.len_bytes()) {
            let size = claim.pool.dtype().size();
            let [start, end, len] = [run.offset, run.end(), self.len_bytes()].map(|bytes| bytes / size);
            return Err(WindowError::OutOfRange { start, end, len }.into());
        }
        Ok((claim, self.pages.translate(runs)))
    }

    /// Applies an atomic. On the host it is the processor's own, as a holder that maps the window uses.
    pub(crate) async fn change(&self, holder: Option<HolderId>, at: usize, atomic: Atomic) -> Result<u64> {
        let misaligned =
            || Error::Unsupported { problem: "an atomic needs a window of 64-bit integers".into() };
        let (claim, runs) = self.locate(holder, Run { offset: at, len: WORD }.into(), true)?;
        let &[run] = runs.list() else { return Err(misaligned()) };
        if let Place::Host(window) = claim.place() {
            return window.word(run.offset).map(|word| atomic.apply(word)).ok_or_else(misaligned);
        }
        // As a task, it cannot be abandoned between its read and its write.
        let task = self.runtime.spawn(change_on_device(claim, runs, atomic));
        task.await.map_err(|cause| Error::system("change a word on a GPU", cause))?
    }
}

async fn change_on_device(claim: Arc<Claim>, runs: Runs, atomic: Atomic) -> Result<u64> {
    let _alone = claim.pool.atomics.lock().await;
    let (window, whole) = (claim.place(), Runs::from(Run { offset: 0, len: WORD }));
    let mut held = [0u64];
    let host = Place::Host(ViewMut::from(&mut held[..]).into());
    copy((&window, runs.cursor()), (&host, whole.cursor()), WORD, || Ok(())).await?;
    let word = AtomicU64::new(held[0]);
    atomic.apply(&word);
    let changed = [word.into_inner()];
    if changed != held {
        let host = Place::Host(View::from(&changed[..]).into());
        copy((&host, whole.cursor()), (&window, runs.cursor()), WORD, || Ok(())).await?;
    }
    Ok(held[0])
}
