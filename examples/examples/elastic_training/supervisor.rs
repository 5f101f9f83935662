//! Stands in for a scheduler: it starts the ranks, and a replacement for the one that crashes.

use std::env;
use std::fs::File;
use std::io::Read;
use std::process::{Child, Command};

use anyhow::{Result, ensure};

use crate::{ROLE, WORLD};

/// A process that is killed if the supervisor fails first.
struct Rank(Child);

impl Drop for Rank {
    fn drop(&mut self) {
        let _ = self.0.kill();
    }
}

pub fn run() -> Result<()> {
    let (folder, mut secret) = (tempfile::tempdir()?, [0; 16]);
    File::open("/dev/urandom")?.read_exact(&mut secret)?;
    let start = |role: &str, rank: Option<usize>| -> Result<Rank> {
        let mut command = Command::new(env::current_exe()?);
        // Unlike an address, a folder does not depend on which process is rank 0.
        command.env("FANFOLD_RENDEZVOUS", format!("file://{}", folder.path().display()));
        command.env("FANFOLD_SECRET", u128::from_le_bytes(secret).to_string()).env(ROLE, role);
        if let Some(rank) = rank {
            command.env("FANFOLD_RANK", rank.to_string()).env("FANFOLD_WORLD_SIZE", WORLD.to_string());
        }
        Ok(Rank(command.spawn()?))
    };

    let mut crashing = start("crashing", Some(0))?;
    let mut ranks = (1..WORLD).map(|rank| start("first", Some(rank))).collect::<Result<Vec<_>>>()?;
    crashing.0.wait()?;
    ranks.push(start("newcomer", None)?);
    for rank in &mut ranks {
        let status = rank.0.wait()?;
        ensure!(status.success(), "a rank failed: {status}");
    }
    Ok(())
}
