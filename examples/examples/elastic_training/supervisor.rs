//! Starts the ranks, and a replacement for the one that crashes.

use anyhow::Result;
use fanfold_examples::{Process, Scheduler};

use crate::{Role, WORLD};

pub fn run() -> Result<()> {
    let (scheduler, folder) = (Scheduler::new()?, tempfile::tempdir()?);
    let start = |role: Role| {
        // Unlike an address, a folder does not depend on which process is rank 0.
        let rendezvous = format!("file://{}", folder.path().display());
        Process::start(scheduler.command(&role)?.env("FANFOLD_RENDEZVOUS", rendezvous))
    };

    let mut ranks = (0..WORLD).map(|rank| start(Role::Rank(rank))).collect::<Result<Vec<_>>>()?;
    ranks.remove(0).0.wait()?;
    ranks.push(start(Role::Newcomer)?);
    ranks.into_iter().try_for_each(Process::finish)
}
