//! Four processes sum a vector, and each checks the result.
//!
//!     cargo run --example hello
//!
//! Under a launcher, such as `fanfold run -n 8`, it uses that launcher's ranks.

use std::process::{self, ExitCode};

use anyhow::{Result, ensure};
use fanfold::Communicator;

fn main() -> ExitCode {
    fanfold_examples::run(4, rank_main())
}

async fn rank_main() -> Result<()> {
    let comm = Communicator::from_env().await?;
    let (rank, world) = (comm.rank(), comm.world_size());

    let own = [1, 10, 100].map(|scale| scale * (rank as u64 + 1));
    let mut sum = own;
    comm.all_reduce(&mut sum).await?;

    let expected = [1, 10, 100].map(|scale| scale * (1..=world as u64).sum::<u64>());
    ensure!(sum == expected, "the sum is {sum:?}, and should be {expected:?}");
    println!("rank {rank} of {world}, process {}: gave {own:?}, got {sum:?}", process::id());
    Ok(comm.close().await?)
}
