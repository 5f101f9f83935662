//! A window's memory, and the claims on parts of it.

use std::ptr::NonNull;
use std::sync::Arc;

use fanfold_core::memory::{BorrowedMut, Buffers, Loan, Side};
use fanfold_core::{DataType, Error, Result, WindowError};
use parking_lot::Mutex;

use super::ledger::Ledger;
use super::place::{Bytes, Place};
use super::runs::{Run, Runs};
use super::staging::OnDevice;
use crate::gpu::DeviceRegion;

/// Memory whose bytes are touched only under a claim.
pub struct Pool {
    place: Place<'static>,
    /// Where host memory is in the heap, and what keeps it there.
    home: Option<(u64, Loan)>,
    dtype: DataType,
    ledger: Mutex<Ledger>,
    /// Held for an atomic on device memory, which is a read and then a write.
    pub(super) atomics: tokio::sync::Mutex<()>,
}

impl Pool {
    /// Takes the bytes of a host buffer on loan, so the buffer moves away if it is touched meanwhile.
    pub fn host(bytes: BorrowedMut<'_>, dtype: DataType) -> Result<Arc<Self>> {
        let mut buffers = Buffers::in_place(bytes);
        let home = buffers.heap_offset(Side::Output).zip(buffers.lend(Side::Output, true));
        let view = buffers.views().1;
        let (Some(start), true) = (NonNull::new(view.as_mut_ptr()), home.is_some()) else {
            return Err(Error::Unsupported { problem: "a window needs a buffer, not a slice".into() });
        };
        // SAFETY: the loan keeps the bytes and keeps their buffer off them, and the ledger lets nobody
        // hold a reference to bytes that another claim may write.
        Ok(Self::new(Place::Host(unsafe { Bytes::from_raw(start, view.len()) }), home, dtype))
    }

    /// Takes the region of a device buffer, which must not be touched meanwhile.
    pub fn device(region: DeviceRegion, dtype: DataType) -> Arc<Self> {
        Self::new(Place::Device(OnDevice::new(region, None)), None, dtype)
    }

    fn new(place: Place<'static>, home: Option<(u64, Loan)>, dtype: DataType) -> Arc<Self> {
        Arc::new(Self { place, home, dtype, ledger: Mutex::default(), atomics: Default::default() })
    }

    pub(super) fn dtype(&self) -> DataType {
        self.dtype
    }

    pub(super) fn check_type(&self, wanted: DataType) -> Result<()> {
        let granted = self.dtype;
        if wanted == granted { Ok(()) } else { Err(WindowError::Type { granted, wanted }.into()) }
    }

    /// Where it is in the heap, if it is host memory.
    pub(super) fn in_heap(&self) -> Option<Run> {
        self.home.as_ref().map(|&(offset, _)| Run { offset: offset as usize, len: self.len_bytes() })
    }

    fn len_bytes(&self) -> usize {
        match &self.place {
            Place::Host(bytes) => bytes.view().len(),
            Place::Device(device) => device.region.len_bytes(),
        }
    }

    /// Claims `runs`, unless they overlap a claim or each other and one of the two is for writing.
    pub(super) fn claim(self: &Arc<Self>, runs: Runs, is_writable: bool) -> Result<Arc<Claim>> {
        let (size, len) = (self.dtype.size(), self.len_bytes());
        if let Some(run) = runs.list().iter().find(|run| run.end() > len) {
            return Err(Error::Range { start: run.offset / size, end: run.end() / size, len: len / size });
        }
        let in_use = |run: Run| WindowError::InUse { start: run.offset / size, end: run.end() / size };
        self.ledger.lock().enter(runs.list(), is_writable).map_err(in_use)?;
        Ok(Arc::new(Claim { pool: self.clone(), runs, is_writable }))
    }
}

/// The right to read some bytes of a [`Pool`], or the sole right to read and write them.
pub struct Claim {
    pub(super) pool: Arc<Pool>,
    pub(super) runs: Runs,
    pub(super) is_writable: bool,
}

impl Claim {
    /// The whole pool, of which only the claim's runs may be touched. Work on a device holds the claim.
    pub(super) fn place(self: &Arc<Self>) -> Place<'_> {
        match &self.pool.place {
            Place::Host(bytes) => Place::Host(*bytes),
            Place::Device(_) => Place::Device(self.on_device().expect("it is on a device")),
        }
    }

    /// The whole pool, if it is on a GPU. This alone does not hold the claim.
    pub(super) fn on_device(self: &Arc<Self>) -> Option<OnDevice> {
        let Place::Device(device) = &self.pool.place else { return None };
        Some(OnDevice::new(device.region.clone(), Some(Arc::downgrade(self))))
    }

    fn first(&self) -> Run {
        self.runs.list().first().copied().unwrap_or(Run { offset: 0, len: 0 })
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.pool.ledger.lock().leave(self.runs.list(), self.is_writable);
    }
}

/// The owner's own claim on one run.
pub struct Guard(Arc<Claim>);

impl Guard {
    /// Claims `run`.
    pub fn new(pool: &Arc<Pool>, run: Run, is_writable: bool) -> Result<Self> {
        pool.claim(run.into(), is_writable).map(Self)
    }

    /// Its size.
    pub fn len_bytes(&self) -> usize {
        self.0.first().len
    }

    fn host(&self) -> Bytes<'_> {
        let Place::Host(bytes) = self.0.pool.place else { panic!("only host memory has slices") };
        bytes
    }

    /// The bytes, in host memory.
    pub fn as_slice(&self) -> &[u8] {
        let run = self.0.first();
        // SAFETY: no other claim may write them, and this one only through `as_mut_slice`.
        unsafe { self.host().view().part(run.offset, run.len).as_slice() }
    }

    /// The bytes, in host memory that is claimed for writing.
    pub fn as_mut_slice(&mut self) -> &mut [u8] {
        assert!(self.0.is_writable, "only a claim for writing is written");
        let run = self.0.first();
        let start = self.host().view_mut().part(run.offset, run.len).as_mut_ptr();
        // SAFETY: no other claim covers them, and this one is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(start, run.len) }
    }

    /// Copies the bytes to `to`, which is as long.
    pub fn read(&self, to: &mut [u8]) -> Result<()> {
        match self.0.pool.place {
            Place::Host(_) => to.copy_from_slice(self.as_slice()),
            Place::Device(_) => self.region()?.read(to)?,
        }
        Ok(())
    }

    /// Overwrites the bytes with `from`, which is as long.
    pub fn write(&mut self, from: &[u8]) -> Result<()> {
        match self.0.pool.place {
            Place::Host(_) => self.as_mut_slice().copy_from_slice(from),
            Place::Device(_) => self.region()?.write(from)?,
        }
        Ok(())
    }

    /// The bytes, in device memory. They stay claimed until all work on them has ended.
    pub fn region(&self) -> Result<DeviceRegion> {
        let region = self.0.on_device().expect("only device memory has regions").held()?;
        region.part(self.0.first().offset..self.0.first().end())
    }
}
