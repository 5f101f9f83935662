//! One allocation of the driver's, or one mapping of another process's.

use std::any::{Any, TypeId};
use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, OnceLock};

use bytemuck::{Pod, Zeroable};
use fanfold_core::{Result, random_bits};
use parking_lot::Mutex;

use super::pool;
use crate::Device;
use crate::driver::{IpcHandle, Status, returned};

/// Where memory is allocated.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// On the GPU.
    Device,
    /// On the GPU, where a running kernel sees what other GPUs store.
    Coherent,
    /// On the host, where every GPU can use it at the host's address.
    Pinned,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Origin {
    Allocated(Kind),
    Imported,
}

/// Tells this process from every other, on any host.
pub fn process_id() -> u128 {
    static RANDOM: LazyLock<[u64; 2]> = LazyLock::new(|| [random_bits(), random_bits()]);
    // A forked child has the same random bits.
    bytemuck::cast::<_, u128>(*RANDOM) ^ u128::from(std::process::id())
}

/// What another process on the host needs to map a [`Segment`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Exported {
    pub(super) process: [u64; 2],
    pub(super) id: u64,
    len_bytes: u64,
    handle: IpcHandle,
}

/// One allocation or mapping. Dropping it may wait for the GPU to go idle.
pub struct Segment {
    device: &'static Device,
    origin: Origin,
    id: u64,
    address: u64,
    len_bytes: usize,
    handle: OnceLock<IpcHandle>,
    is_retired: AtomicBool,
    attached: Mutex<Vec<Attachment>>,
}

type Attachment = ((TypeId, u64), Arc<dyn Any + Send + Sync>);

impl Segment {
    fn new(device: &'static Device, origin: Origin, address: u64, len_bytes: usize) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        let (handle, is_retired, attached) = Default::default();
        Self { device, origin, id, address, len_bytes, handle, is_retired, attached }
    }

    pub(super) fn allocate(device: &'static Device, kind: Kind, len_bytes: usize) -> Result<Self, Status> {
        // SAFETY: the pointer is valid.
        let address = device.enter(|driver| unsafe {
            returned(|address| match kind {
                Kind::Device => driver.allocate(address, len_bytes),
                Kind::Coherent => driver.allocate_coherent(address, len_bytes),
                Kind::Pinned => driver.allocate_pinned(address, len_bytes),
            })
        })?;
        Ok(Self::new(device, Origin::Allocated(kind), address, len_bytes))
    }

    /// Maps another process's segment for `device`. The mapping is shared, and kept for a while after use.
    pub fn import(device: &'static Device, exported: &Exported) -> Result<Arc<Self>> {
        pool::import(device, exported, || {
            let address = device.enter(|driver| driver.import(exported.handle))?;
            Ok(Self::new(device, Origin::Imported, address, exported.len_bytes as usize))
        })
        .map_err(|status| device.failure("map another process's memory", status))
    }

    /// The GPU that allocated or mapped it.
    pub fn device(&self) -> &'static Device {
        self.device
    }

    /// Where it was allocated, if by this process's driver.
    pub fn kind(&self) -> Option<Kind> {
        if let Origin::Allocated(kind) = self.origin { Some(kind) } else { None }
    }

    /// A number that no other segment of this process ever has.
    pub(super) fn id(&self) -> u64 {
        self.id
    }

    /// Where kernels find its first byte.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// Its size, which for an allocation is a multiple of 2 MiB.
    pub fn len_bytes(&self) -> usize {
        self.len_bytes
    }

    /// Lets other processes on the host [map](Self::import) this device memory.
    pub fn export(&self) -> Result<Exported> {
        let handle = match self.handle.get() {
            Some(handle) => *handle,
            None => {
                let made = self.device.attempt("share memory with another process", |driver| {
                    // SAFETY: the pointer is valid, and the driver checks the address.
                    returned(|handle| unsafe { driver.export(handle, self.address) })
                })?;
                *self.handle.get_or_init(|| made)
            }
        };
        Ok(Exported {
            process: bytemuck::cast(process_id()),
            id: self.id,
            len_bytes: self.len_bytes as u64,
            handle,
        })
    }

    /// Whether another process may have it mapped.
    pub fn is_exported(&self) -> bool {
        self.handle.get().is_some()
    }

    /// Keeps every part of it from being handed out again, since another process may yet write there.
    pub fn retire(&self) {
        self.is_retired.store(true, Ordering::Relaxed);
    }

    pub(super) fn is_retired(&self) -> bool {
        self.is_retired.load(Ordering::Relaxed)
    }

    /// A dma-buf of all of this device memory, for a NIC to register.
    pub fn dmabuf(&self) -> Result<OwnedFd> {
        let file =
            self.device.attempt("export a dma-buf", |driver| driver.dmabuf(self.address, self.len_bytes))?;
        // SAFETY: the driver made the descriptor for this call.
        Ok(unsafe { OwnedFd::from_raw_fd(file) })
    }

    /// What `make` returned when this was first called with `T` and `key`, such as a registration with
    /// a NIC. The segment lets go of it just before its memory is freed.
    pub fn attached<T: Any + Send + Sync>(
        &self,
        key: u64,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<Arc<T>> {
        let (key, mut attached) = ((TypeId::of::<T>(), key), self.attached.lock());
        let known = attached.iter().find(|(other, _)| *other == key);
        if let Some(value) = known.and_then(|(_, value)| value.clone().downcast().ok()) {
            return Ok(value);
        }
        let value = Arc::new(make()?);
        attached.push((key, value.clone()));
        Ok(value)
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        self.attached.get_mut().clear();
        // SAFETY: whoever queues work keeps its memory alive, so nothing uses it any more.
        let _ = self.device.enter(|driver| unsafe {
            match self.origin {
                Origin::Allocated(Kind::Pinned) => driver.free_pinned(self.address),
                Origin::Allocated(_) => driver.free(self.address),
                Origin::Imported => driver.close_import(self.address),
            }
            .result()
        });
    }
}
