//! A call's input and output, of which at least one is on a GPU.

use std::ops::Range;

use fanfold_core::Result;
use fanfold_core::memory::{Borrowed, BorrowedMut, Buffers, Side};

use super::note::Lent;
use crate::gpu::{DeviceRegion, GpuActor};

/// A call's input and output, of which at least one is on a GPU.
pub struct DeviceBuffers<'a> {
    /// The GPU that does the rank's work.
    pub(super) gpu: GpuActor,
    /// By [`Side`]. A side without one is in `host`.
    pub(super) regions: [Option<DeviceRegion>; 2],
    pub(super) host: Buffers<'a>,
    pub(super) in_place: bool,
    /// The regions, from the call's first poll until it has succeeded.
    pub(super) loans: [Option<Lent>; 2],
}

impl<'a> DeviceBuffers<'a> {
    fn new(gpu: GpuActor, regions: [Option<DeviceRegion>; 2], host: Buffers<'a>) -> Box<Self> {
        Box::new(Self { gpu, regions, host, in_place: false, loans: [None, None] })
    }

    /// An input and a separate output.
    pub fn apart(input: DeviceRegion, output: DeviceRegion) -> Box<Self> {
        Self::new(output.gpu().clone(), [Some(input), Some(output)], Buffers::NONE)
    }

    /// One region as both input and output.
    pub fn in_place(both: DeviceRegion) -> Box<Self> {
        let mut buffers = Self::apart(both.clone(), both);
        buffers.in_place = true;
        buffers
    }

    /// An input on the host.
    pub fn uploading(input: Borrowed<'a>, output: DeviceRegion) -> Result<Box<Self>> {
        Self::mixed(Side::Input, Buffers::input(input), output)
    }

    /// An output on the host.
    pub fn downloading(input: DeviceRegion, output: BorrowedMut<'a>) -> Result<Box<Self>> {
        Self::mixed(Side::Output, Buffers::in_place(output), input)
    }

    fn mixed(side: Side, host: Buffers<'a>, region: DeviceRegion) -> Result<Box<Self>> {
        let (gpu, mut regions) = (region.gpu().clone(), [Some(region.clone()), Some(region.clone())]);
        // An empty slice is how a rank away from the root leaves a side out, and must not slow the call.
        regions[side as usize] = (host.len(side) == 0).then(|| region.part(0..0)).transpose()?;
        Ok(Self::new(gpu, regions, host))
    }

    /// Keeps only these bytes of one side.
    pub fn narrow(&mut self, side: Side, bytes: Range<usize>) -> Result<()> {
        match &mut self.regions[side as usize] {
            Some(region) => *region = region.part(bytes)?,
            None => self.host.narrow(side, bytes),
        }
        Ok(())
    }

    pub(super) fn lend(&mut self) {
        self.loans = [Side::Input, Side::Output].map(|side| {
            self.regions[side as usize].clone().map(|region| Lent::new(region, side == Side::Output))
        });
    }

    /// Takes the regions back from a call that has succeeded, so that no rank touches them any more.
    pub(in crate::pipeline) fn settle(&mut self) {
        self.loans.iter_mut().filter_map(Option::take).for_each(Lent::settle);
    }
}
