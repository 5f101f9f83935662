//! Copies to, from and between places on GPUs. To and from the host, they go through pinned chunks.
//!
//! Each launch holds the window's claim until it has ended, and is seen to its end by the GPU's actor. So
//! a future that is leaked between launches holds nothing.

use std::collections::VecDeque;
use std::sync::Weak;

use fanfold_core::{Result, WindowError};
use futures::FutureExt;

use super::pool::Claim;
use super::runs::{Cursor, Run};
use crate::gpu::{Completion, DeviceRegion, GpuActor, PinnedChunk};

/// Long enough to hide a launch, and short enough to overlap with the link in a transfer of a few.
const CHUNK_BYTES: usize = 1 << 20;
/// The chunks that the GPU works on while the host has another.
const IN_FLIGHT: usize = 2;
/// A longer list is queued in several polls, since each run takes about a tenth of a microsecond.
const RUNS_PER_LAUNCH: usize = 4096;

/// Memory of a GPU at one end of an access.
#[derive(Clone)]
pub struct OnDevice {
    /// No work may be launched on it but through [`Self::held`].
    pub region: DeviceRegion,
    /// Present for a window.
    claim: Option<Weak<Claim>>,
}

impl OnDevice {
    pub fn new(region: DeviceRegion, claim: Option<Weak<Claim>>) -> Self {
        Self { region, claim }
    }

    pub fn gpu(&self) -> &GpuActor {
        self.region.gpu()
    }

    /// The memory, with which any work on it keeps the claim. It fails once the pages are back.
    pub fn held(&self) -> Result<DeviceRegion> {
        let Some(claim) = &self.claim else { return Ok(self.region.clone()) };
        Ok(self.region.clone().keeping(claim.upgrade().ok_or(WindowError::Revoked)?))
    }
}

fn part(region: &DeviceRegion, run: Run) -> Result<DeviceRegion> {
    region.part(run.offset..run.end())
}

fn launch(gpu: &GpuActor, pairs: Result<Vec<(DeviceRegion, DeviceRegion)>>) -> Result<Completion> {
    let mut completion = gpu.copy(&pairs?)?;
    // The first poll hands it to the actor.
    (&mut completion).now_or_never().transpose()?;
    Ok(completion)
}

/// Launches the copy between the next runs of `device` and `chunk`, which `order` makes source and target.
fn stage(
    device: &OnDevice,
    cursor: &mut Cursor<'_>,
    chunk: &PinnedChunk,
    order: fn(DeviceRegion, DeviceRegion) -> (DeviceRegion, DeviceRegion),
) -> Result<Completion> {
    let region = device.held()?;
    let pair = |(at, run): (usize, Run)| Ok(order(part(&region, run)?, chunk.region(at..at + run.len)?));
    launch(device.gpu(), cursor.take(chunk.len()).map(pair).collect())
}

fn next_chunk(device: &OnDevice, left: &mut usize) -> Result<PinnedChunk> {
    let len = CHUNK_BYTES.min(*left);
    *left -= len;
    device.gpu().pinned(len)
}

/// Brings some runs of a GPU's memory to the host, a chunk at a time.
pub struct Download<'a> {
    source: &'a OnDevice,
    cursor: Cursor<'a>,
    left: usize,
    in_flight: VecDeque<(Completion, PinnedChunk)>,
    shown: Option<PinnedChunk>,
}

impl<'a> Download<'a> {
    pub fn new(source: &'a OnDevice, cursor: Cursor<'a>, total: usize) -> Self {
        Self { source, cursor, left: total, in_flight: VecDeque::new(), shown: None }
    }

    pub async fn next(&mut self) -> Result<Option<&[u8]>> {
        self.shown = None;
        while self.left > 0 && self.in_flight.len() <= IN_FLIGHT {
            let chunk = next_chunk(self.source, &mut self.left)?;
            let copy = stage(self.source, &mut self.cursor, &chunk, |device, host| (device, host))?;
            self.in_flight.push_back((copy, chunk));
        }
        let Some((copy, chunk)) = self.in_flight.pop_front() else { return Ok(None) };
        copy.await?;
        Ok(Some(self.shown.insert(chunk).bytes_mut().expect("its only copy has ended")))
    }
}

/// Takes the host's bytes to some runs of a GPU's memory, a chunk at a time.
pub struct Upload<'a> {
    target: &'a OnDevice,
    cursor: Cursor<'a>,
    left: usize,
    in_flight: VecDeque<Completion>,
    shown: Option<PinnedChunk>,
}

impl<'a> Upload<'a> {
    pub fn new(target: &'a OnDevice, cursor: Cursor<'a>, total: usize) -> Self {
        Self { target, cursor, left: total, in_flight: VecDeque::new(), shown: None }
    }

    /// Sends the last chunk off, and returns the next to fill. `None` means that all are in place.
    pub async fn next(&mut self) -> Result<Option<&mut [u8]>> {
        if let Some(chunk) = self.shown.take() {
            self.in_flight
                .push_back(stage(self.target, &mut self.cursor, &chunk, |device, host| (host, device))?);
        }
        let allowed = if self.left > 0 { IN_FLIGHT } else { 0 };
        while self.in_flight.len() > allowed
            && let Some(copy) = self.in_flight.pop_front()
        {
            copy.await?;
        }
        if self.left == 0 {
            return Ok(None);
        }
        let chunk = self.shown.insert(next_chunk(self.target, &mut self.left)?);
        Ok(Some(chunk.bytes_mut().expect("it is fresh")))
    }
}

/// Copies on the target's GPU.
pub async fn copy_between(
    (source, mut from): (&OnDevice, Cursor<'_>),
    (target, mut to): (&OnDevice, Cursor<'_>),
) -> Result<()> {
    let mut earlier = None;
    while from.peek().and(to.peek()).is_some() {
        let copy = {
            let regions = (source.held()?, target.held()?);
            let pair = |(from, to)| Ok((part(&regions.0, from)?, part(&regions.1, to)?));
            launch(target.gpu(), from.pair(&mut to, usize::MAX).take(RUNS_PER_LAUNCH).map(pair).collect())?
        };
        if let Some(earlier) = earlier.replace(copy) {
            earlier.await?;
        }
    }
    futures::future::OptionFuture::from(earlier).await.unwrap_or(Ok(()))
}
