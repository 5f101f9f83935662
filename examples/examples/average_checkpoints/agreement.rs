//! Makes one rank's bad input an error on every rank.

use anyhow::{Result, bail};
use fanfold::{Communicator, ReduceOp};

/// Returns `outcome` if it is `Ok` on every rank, and otherwise the lowest failed rank's error.
pub async fn agree<T>(comm: &Communicator, outcome: Result<T>) -> Result<T> {
    const NOBODY: u64 = u64::MAX;
    let mut failed = [if outcome.is_err() { comm.rank() as u64 } else { NOBODY }];
    comm.all_reduce(&mut failed).op(ReduceOp::Min).await?;
    let [failed] = failed;
    if failed == NOBODY {
        return outcome;
    }
    let own_message = outcome.err().map(|error| format!("{error:#}")).unwrap_or_default();
    let message = share(comm, failed as usize, own_message.as_bytes()).await?;
    bail!("rank {failed}: {}", String::from_utf8_lossy(&message))
}

/// Returns `root`'s bytes on every rank, whatever their length. The others contribute zeros.
pub async fn share(comm: &Communicator, root: usize, own: &[u8]) -> Result<Vec<u8>> {
    let mut bytes = if comm.rank() == root { own.to_vec() } else { Vec::new() };
    let mut len = [bytes.len() as u64];
    comm.all_reduce(&mut len).await?;
    bytes.resize(len[0] as usize, 0);
    comm.all_reduce(&mut bytes).op(ReduceOp::BitOr).await?;
    Ok(bytes)
}
