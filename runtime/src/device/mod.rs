//! GPUs, and buffers in their memory.

pub(crate) mod interop;
mod stream;

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Range, RangeBounds};

use fanfold_actors::gpu::{DeviceRegion, DeviceStorage, GpuActor};
use fanfold_core::{Element, Error, Result};

pub use self::stream::{StreamCommunicator, StreamData, StreamDataMut};
use crate::range::{bytes, within};

/// A GPU, with streams on it. Clones share the streams.
#[derive(Clone)]
pub struct Gpu(GpuActor);

impl Gpu {
    /// How many GPUs this process can use. Without a working driver that is none, and
    /// [`open`](Self::open) says why.
    pub fn count() -> usize {
        fanfold_gpu::Device::count()
    }

    /// Opens the GPU numbered `ordinal`, counting from 0 among those that the driver shows.
    ///
    /// Each call has its own streams, so ranks that share a GPU should each open it. The first call
    /// for a GPU blocks while the driver starts and compiles the kernels.
    pub fn open(ordinal: usize) -> Result<Self> {
        GpuActor::open(ordinal).map(Self)
    }

    /// The number that it was opened by.
    pub fn ordinal(&self) -> usize {
        self.actor().device().ordinal()
    }

    /// Its model, as the driver names it.
    pub fn name(&self) -> &str {
        self.actor().device().name()
    }

    /// Gives the driver back the memory of this GPU's dropped buffers now, for other libraries to use.
    ///
    /// It blocks until the GPU's running kernels have ended, and for up to four seconds more if another
    /// process could have the memory mapped.
    pub fn release_idle_memory(&self) {
        self.actor().device().release_idle_memory();
    }

    pub(crate) fn actor(&self) -> &GpuActor {
        &self.0
    }
}

/// Elements in the memory of a [`Gpu`].
///
/// Making one and copying to or from it block until the GPU has done so. It has cudarc's
/// [`DevicePtr`](cudarc::driver::DevicePtr) and [`DevicePtrMut`](cudarc::driver::DevicePtrMut), and calls
/// and copies wait for the work that is queued through those. If a call on it was dropped or leaked, it
/// moves to a fresh allocation when next touched, out of the way of any kernel that is still running.
///
/// ```no_run
/// use fanfold::{DeviceBuffer, Gpu};
///
/// let gpu = Gpu::open(0)?;
/// let mut x = DeviceBuffer::<f32>::zeroed(&gpu, 4)?;
/// x.range_mut(1..3)?.copy_from_slice(&[1.0, 2.0])?;
/// assert_eq!(x.to_vec()?, [0.0, 1.0, 2.0, 0.0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct DeviceBuffer<T> {
    gpu: Gpu,
    storage: DeviceStorage,
    elements: Range<usize>,
    element: PhantomData<T>,
}

/// Part of a [`DeviceBuffer`], to read.
#[derive(Clone)]
pub struct DeviceRange<'a, T> {
    storage: &'a DeviceStorage,
    elements: Range<usize>,
    element: PhantomData<T>,
}

/// Part of a [`DeviceBuffer`], to read and write.
pub struct DeviceRangeMut<'a, T> {
    storage: &'a mut DeviceStorage,
    elements: Range<usize>,
    element: PhantomData<T>,
}

impl<T: Element> DeviceBuffer<T> {
    /// Allocates `len` zeros on `gpu`.
    pub fn zeroed(gpu: &Gpu, len: usize) -> Result<Self> {
        let bytes = len as u128 * size_of::<T>() as u128;
        if bytes > isize::MAX as u128 {
            return Err(Error::OutOfMemory { bytes, cause: "that is more than can be addressed".into() });
        }
        Ok(Self::new(gpu, DeviceStorage::zeroed(gpu.actor(), bytes as usize)?, len))
    }

    /// Allocates a copy of `values` on `gpu`.
    pub fn from_slice(gpu: &Gpu, values: &[T]) -> Result<Self> {
        Ok(Self::new(
            gpu,
            DeviceStorage::from_bytes(gpu.actor(), bytemuck::cast_slice(values))?,
            values.len(),
        ))
    }

    fn new(gpu: &Gpu, storage: DeviceStorage, len: usize) -> Self {
        Self { gpu: gpu.clone(), storage, elements: 0..len, element: PhantomData }
    }

    /// The GPU that it is on.
    pub fn gpu(&self) -> &Gpu {
        &self.gpu
    }
}

impl DeviceBuffer<u8> {
    /// The same bytes as whole elements of `T`.
    pub(crate) fn cast<T: Element>(self) -> DeviceBuffer<T> {
        let len = self.len() / size_of::<T>();
        DeviceBuffer::new(&self.gpu, self.storage, len)
    }
}

macro_rules! readable {
    ($($name:ident $(<$life:lifetime>)?),*) => {$(
        impl<T: Element> $name<$($life,)? T> {
            /// The number of elements.
            pub fn len(&self) -> usize {
                self.elements.len()
            }

            /// Whether it has no elements.
            pub fn is_empty(&self) -> bool {
                self.elements.is_empty()
            }

            /// The elements in `range`, or [`Error::Range`] if that is not inside.
            pub fn range(&self, range: impl RangeBounds<usize>) -> Result<DeviceRange<'_, T>> {
                let elements = within(&self.elements, range)?;
                Ok(DeviceRange { storage: &self.storage, elements, element: PhantomData })
            }

            /// Copies the elements to `host`, which must be as long.
            pub fn copy_to_slice(&self, host: &mut [T]) -> Result<()> {
                same_length(self.len(), host.len())?;
                self.region()?.read(bytemuck::cast_slice_mut(host))
            }

            /// Copies the elements to the host.
            pub fn to_vec(&self) -> Result<Vec<T>> {
                let mut host = bytemuck::try_zeroed_vec(self.len()).map_err(|()| Error::OutOfMemory {
                    bytes: bytes::<T>(&self.elements).len() as u128,
                    cause: "the host has too little free".into(),
                })?;
                self.copy_to_slice(&mut host).map(|()| host)
            }

            /// The memory, for one call to read.
            pub(crate) fn region(&self) -> Result<DeviceRegion> {
                self.storage.region(bytes::<T>(&self.elements))
            }
        }

        impl<T: Element> fmt::Debug for $name<$($life,)? T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{}<{}>({:?})", stringify!($name), T::TYPE, self.elements)
            }
        }
    )*};
}

macro_rules! writable {
    ($($name:ident $(<$life:lifetime>)?),*) => {$(
        impl<T: Element> $name<$($life,)? T> {
            /// The elements in `range`, to write, or [`Error::Range`] if that is not inside.
            pub fn range_mut(&mut self, range: impl RangeBounds<usize>) -> Result<DeviceRangeMut<'_, T>> {
                let elements = within(&self.elements, range)?;
                Ok(DeviceRangeMut { storage: &mut self.storage, elements, element: PhantomData })
            }

            /// Overwrites the elements with `host`, which must be as long.
            pub fn copy_from_slice(&mut self, host: &[T]) -> Result<()> {
                same_length(self.len(), host.len())?;
                self.region_mut()?.write(bytemuck::cast_slice(host))
            }

            /// The memory, for one call to read and write.
            pub(crate) fn region_mut(&mut self) -> Result<DeviceRegion> {
                self.storage.region_mut(bytes::<T>(&self.elements))
            }
        }
    )*};
}

readable!(DeviceBuffer, DeviceRange<'_>, DeviceRangeMut<'_>);
writable!(DeviceBuffer, DeviceRangeMut<'_>);

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gpu").field("ordinal", &self.ordinal()).field("name", &self.name()).finish()
    }
}

fn same_length(device: usize, host: usize) -> Result<()> {
    if device == host { Ok(()) } else { Err(Error::CopyLength { device, host }) }
}
