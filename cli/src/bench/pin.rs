//! Gives each rank a core, as `mpirun --bind-to core` does.

use std::collections::HashSet;
use std::fs;

use anyhow::{Context, Result};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// Pins the calling thread, and those that it starts later, unless ranks outnumber the allowed cores.
pub fn pin(rank: usize, world: usize) -> Result<()> {
    let allowed = sched_getaffinity(None).context("could not list the allowed cores")?;
    let mut cpus: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect();
    // Two hardware threads of one core are used only once every core has a rank.
    let mut cores = HashSet::new();
    cpus.sort_by_cached_key(|&cpu| siblings(cpu).is_some_and(|core| !cores.insert(core)));
    let Some(&cpu) = cpus.get(..world).and_then(|cpus| cpus.get(rank)) else {
        return Ok(());
    };
    let mut only = CpuSet::new();
    only.set(cpu);
    sched_setaffinity(None, &only).with_context(|| format!("could not pin rank {rank} to CPU {cpu}"))
}

fn siblings(cpu: usize) -> Option<String> {
    fs::read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")).ok()
}
