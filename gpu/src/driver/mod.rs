//! The one trait behind which both vendors' drivers sit.

mod calls;
mod cuda;
#[cfg(feature = "hip")]
mod hip;

use std::fmt;
use std::sync::OnceLock;

pub(crate) use self::calls::{Calls, Handle, IpcHandle};

/// A vendor's programming interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Backend {
    Cuda,
    #[cfg(feature = "hip")]
    Hip,
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Cuda { "CUDA" } else { "HIP" })
    }
}

/// What a call returned. The codes named here are the same in both drivers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub(crate) struct Status(pub i32);

impl Status {
    pub const SUCCESS: Self = Self(0);
    pub const OUT_OF_MEMORY: Self = Self(2);
    pub const ALREADY_MAPPED: Self = Self(208);
    pub const NOT_READY: Self = Self(600);
    pub const PEER_ACCESS_ALREADY_ENABLED: Self = Self(704);
    pub const NOT_SUPPORTED: Self = Self(801);

    pub fn result(self) -> Result<(), Self> {
        if self == Self::SUCCESS { Ok(()) } else { Err(self) }
    }
}

/// What `call` stores through its argument.
pub(crate) fn returned<T: bytemuck::Zeroable>(call: impl FnOnce(*mut T) -> Status) -> Result<T, Status> {
    let mut value = T::zeroed();
    call(&mut value).result().map(|()| value)
}

/// The [`Calls`] that the vendors share, and what they do differently.
pub(crate) trait Driver: Calls + Sync {
    fn backend(&self) -> Backend;

    /// The kernels, for `load_module`.
    fn image(&self) -> &'static [u8];

    /// The driver's own words for a failure.
    fn describe(&self, status: Status) -> String;

    /// The context that every library in the process shares on `device`. It is never released.
    fn context(&self, device: i32) -> Result<Handle, Status>;

    /// Makes `context` current on this thread, and returns what `leave` needs to undo that.
    fn enter(&self, context: Handle) -> Result<Handle, Status>;

    fn leave(&self, previous: Handle);

    /// Maps another process's allocation into the current context.
    fn import(&self, handle: IpcHandle) -> Result<u64, Status>;

    /// A new descriptor for a whole allocation.
    fn dmabuf(&self, _address: u64, _len: usize) -> Result<i32, Status> {
        Err(Status::NOT_SUPPORTED)
    }
}

/// The process's driver and how many GPUs it has, or why there is none. NVIDIA's is tried first.
pub(crate) fn find() -> Result<(&'static dyn Driver, usize), &'static str> {
    static FOUND: OnceLock<Result<(&dyn Driver, usize), String>> = OnceLock::new();
    let found = FOUND.get_or_init(|| {
        let found = cuda::load().and_then(|driver| start(driver, "NVIDIA"));
        #[cfg(feature = "hip")]
        let found =
            found.or_else(|first| start(&hip::Hip, "AMD").map_err(|second| format!("{second}; {first}")));
        found
    });
    found.as_ref().copied().map_err(String::as_str)
}

fn start(driver: &'static dyn Driver, vendor: &str) -> Result<(&'static dyn Driver, usize), String> {
    // SAFETY: the pointer is valid.
    let count = unsafe { driver.init().result().and_then(|()| returned(|count| driver.device_count(count))) };
    let failed = |status| format!("could not start the {vendor} driver: {}", driver.describe(status));
    count.map(|count| (driver, count as usize)).map_err(failed)
}
