//! Regions: the bytes that work on a GPU reads and writes, wherever they are.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use fanfold_core::{Error, Result};
use fanfold_gpu::{Access, Event, Kind, Memory, Segment};

use super::{Completion, GpuActor, unsupported};

type Keeper = Arc<dyn Any + Send + Sync>;

pub(super) enum Backing {
    /// On a GPU, or pinned.
    Pooled(Memory),
    /// Another process's.
    Imported(Arc<Segment>),
}

/// Memory, with a count of the loans of it that have not been settled.
pub(super) struct Allocation {
    pub backing: Backing,
    pub readers: AtomicUsize,
    pub writers: AtomicUsize,
}

impl Allocation {
    pub fn new(backing: Backing) -> Arc<Self> {
        Arc::new(Self { backing, readers: AtomicUsize::new(0), writers: AtomicUsize::new(0) })
    }

    pub fn loans(&self, access: Access) -> &AtomicUsize {
        if access == Access::Write { &self.writers } else { &self.readers }
    }

    /// Whether a borrower could disturb this access, or be disturbed by it.
    pub fn conflicts(&self, access: Access) -> bool {
        let is_lent = |access| self.loans(access).load(Ordering::Acquire) != 0;
        is_lent(Access::Write) || access == Access::Write && is_lent(Access::Read)
    }

    /// The memory, if it is this process's and on a GPU.
    pub fn memory(&self) -> Option<&Memory> {
        match &self.backing {
            Backing::Pooled(memory) if memory.segment().kind() != Some(Kind::Pinned) => Some(memory),
            _ => None,
        }
    }
}

/// The loan that work in flight has of a region.
pub(super) struct Claim {
    allocation: Arc<Allocation>,
    access: Access,
    _keeper: Option<Keeper>,
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.allocation.loans(self.access).fetch_sub(1, Ordering::Release);
    }
}

/// Some bytes that a GPU can address: on it or on a peer, in another process, or on the host. It keeps
/// their allocation and its actor alive.
#[derive(Clone)]
pub struct DeviceRegion {
    pub(super) gpu: GpuActor,
    pub(super) allocation: Arc<Allocation>,
    bytes: Range<usize>,
    pub(super) access: Access,
    keeper: Option<Keeper>,
}

impl GpuActor {
    /// Device memory from the pool, whose contents are arbitrary.
    pub fn scratch(&self, len_bytes: usize) -> Result<DeviceRegion> {
        self.allocate(Kind::Device, len_bytes)
    }

    /// Zeroed device memory in which a running kernel sees what other GPUs store. It blocks meanwhile.
    pub fn workspace(&self, len_bytes: usize) -> Result<DeviceRegion> {
        self.zeroed(Kind::Coherent, len_bytes)
    }

    pub(super) fn allocate(&self, kind: Kind, len_bytes: usize) -> Result<DeviceRegion> {
        let memory = Memory::new(self.device(), kind, len_bytes)?;
        Ok(DeviceRegion::new(self, Allocation::new(Backing::Pooled(memory)), 0..len_bytes, Access::Write))
    }

    pub(super) fn zeroed(&self, kind: Kind, len_bytes: usize) -> Result<DeviceRegion> {
        let region = self.allocate(kind, len_bytes)?;
        // SAFETY: an allocation has at least one byte, and this one lives until `complete` returns.
        self.complete(|stream| unsafe { stream.fill(region.address(), 0, len_bytes.max(1)) })?;
        Ok(region)
    }
}

/// `part` if it lies inside `len` bytes.
pub(super) fn inside(part: Range<usize>, len: usize) -> Result<Range<usize>> {
    let Range { start, end } = part;
    if start <= end && end <= len { Ok(part) } else { Err(Error::Range { start, end, len }) }
}

pub(super) fn access(writable: bool) -> Access {
    if writable { Access::Write } else { Access::Read }
}

impl DeviceRegion {
    pub(super) fn new(
        gpu: &GpuActor,
        allocation: Arc<Allocation>,
        bytes: Range<usize>,
        access: Access,
    ) -> Self {
        Self { gpu: gpu.clone(), allocation, bytes, access, keeper: None }
    }

    /// The actor that allocated or mapped it.
    pub fn gpu(&self) -> &GpuActor {
        &self.gpu
    }

    /// Its size.
    pub fn len_bytes(&self) -> usize {
        self.bytes.len()
    }

    /// Whether it may be a target.
    pub fn is_writable(&self) -> bool {
        self.access == Access::Write
    }

    /// Whether it is in the host's memory.
    pub(super) fn is_on_host(&self) -> bool {
        !matches!(self.allocation.backing, Backing::Imported(_)) && self.memory().is_none()
    }

    /// The memory that it is part of, if that is this process's and on a GPU.
    pub fn memory(&self) -> Option<&Memory> {
        self.allocation.memory()
    }

    /// Where this process's driver finds its first byte.
    pub fn address(&self) -> u64 {
        self.bytes.start as u64
            + match &self.allocation.backing {
                Backing::Pooled(memory) => memory.address(),
                Backing::Imported(segment) => segment.address(),
            }
    }

    /// Where kernels of `gpu` find its first byte, or why they cannot.
    pub fn address_for_kernels(&self, gpu: &GpuActor) -> Result<u64> {
        match &self.allocation.backing {
            Backing::Imported(segment) if !std::ptr::eq(segment.device(), gpu.device()) => {
                Err(unsupported("a kernel cannot use memory that was imported for another GPU"))
            }
            _ => self
                .memory()
                .map_or(Ok(()), |memory| gpu.device().reach(memory.device()))
                .map(|()| self.address()),
        }
    }

    /// These of its bytes, or [`Error::Range`].
    pub fn part(&self, bytes: Range<usize>) -> Result<Self> {
        let Range { start, end } = inside(bytes, self.len_bytes())?;
        Ok(Self { bytes: self.bytes.start + start..self.bytes.start + end, ..self.clone() })
    }

    /// Makes this region, its clones and parts, and all work in flight on them keep `keeper` alive.
    pub fn keeping(mut self, keeper: Arc<dyn Any + Send + Sync>) -> Self {
        self.keeper = Some(match self.keeper.take() {
            Some(earlier) => Arc::new((earlier, keeper)),
            None => keeper,
        });
        self
    }

    /// Done once the application's own work on it is out of the way. Work queued in this process waits
    /// for that by itself, but a NIC or another process cannot.
    pub fn ready(&self) -> Completion {
        Completion::of(self.unfinished(self.access))
    }

    pub(super) fn unfinished(&self, access: Access) -> Vec<Arc<Event>> {
        self.memory().map_or(Vec::new(), |memory| memory.unfinished(access))
    }

    pub(super) fn claim_for(&self, access: Access) -> Claim {
        self.allocation.loans(access).fetch_add(1, Ordering::Relaxed);
        Claim { allocation: self.allocation.clone(), access, _keeper: self.keeper.clone() }
    }

    /// Copies it to `to`, which must be as long, and blocks until that is done.
    pub fn read(&self, to: &mut [u8]) -> Result<()> {
        assert_eq!(to.len(), self.len_bytes());
        // SAFETY: the slice is as long, and borrowed until the copy has ended.
        unsafe { self.copy_now(to.as_mut_ptr() as u64, self.address(), Access::Read) }
    }

    /// Copies `from`, which must be as long, to this writable region, and blocks until that is done.
    pub fn write(&self, from: &[u8]) -> Result<()> {
        assert!(self.is_writable() && from.len() == self.len_bytes());
        // SAFETY: as in `read`.
        unsafe { self.copy_now(self.address(), from.as_ptr() as u64, Access::Write) }
    }

    /// # Safety
    /// One side must be this region, and the other valid for as many bytes.
    pub(super) unsafe fn copy_now(&self, to: u64, from: u64, access: Access) -> Result<()> {
        self.unfinished(access).iter().try_for_each(|event| event.wait())?;
        match self.len_bytes() {
            0 => Ok(()),
            // SAFETY: both sides last until `complete` returns.
            len => self.gpu.complete(|stream| unsafe { stream.copy(to, from, len) }),
        }
    }
}
