//! NCCL's all-reduce, from a library that is loaded at run time. The declarations follow `nccl.h` 2.32.

use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::ptr;

use cudarc::driver::CudaStream;
use fanfold::{Communicator, DataType};
use libloading::Library;

use crate::Result;

/// The first version that lets several ranks share a GPU, as `ncclGetVersion` gives it.
const SHARES_A_GPU: c_int = 23000;
const SUM: c_int = 0;
const FLOAT32: c_int = 7;
const BFLOAT16: c_int = 9;

#[derive(Clone, Copy)]
#[repr(C)]
struct UniqueId([u8; 128]);

type Handle = *mut c_void;
type AllReduce =
    unsafe extern "C" fn(*const c_void, *mut c_void, usize, c_int, c_int, Handle, *mut c_void) -> c_int;

pub struct Nccl {
    library: &'static Library,
    version: c_int,
}

/// One rank's communicator. It lasts as long as the process.
pub struct Rank<'a> {
    nccl: &'a Nccl,
    handle: Handle,
    all_reduce: AllReduce,
}

impl Nccl {
    pub fn load(path: &OsStr) -> Result<Self> {
        // SAFETY: the user has named it as NCCL, whose initialisers have no conditions.
        let library =
            unsafe { Library::new(path) }.map_err(|cause| format!("NCCL does not load: {cause}"))?;
        let mut nccl = Self { library: Box::leak(Box::new(library)), version: 0 };
        let mut version = 0;
        // SAFETY: this is its signature, and the pointer is valid.
        nccl.check(unsafe {
            nccl.find::<unsafe extern "C" fn(*mut c_int) -> c_int>("ncclGetVersion")?(&mut version)
        })?;
        nccl.version = version;
        Ok(nccl)
    }

    pub fn name(&self) -> String {
        format!("NCCL {}.{}.{}", self.version / 10000, self.version / 100 % 100, self.version % 100)
    }

    pub fn check_shares_a_gpu(&self) -> Result<()> {
        let too_old = || format!("{} is older than 2.30, so its ranks cannot share a GPU", self.name());
        if self.version >= SHARES_A_GPU { Ok(()) } else { Err(too_old().into()) }
    }

    /// Joins with the other ranks of `comm`, on the GPU whose context is current.
    pub fn join(&self, comm: &Communicator) -> Result<Rank<'_>> {
        type Init = unsafe extern "C" fn(*mut Handle, c_int, UniqueId, c_int) -> c_int;
        let (mut id, mut handle) = (UniqueId([0; 128]), ptr::null_mut());
        // SAFETY: these are their signatures, and the pointers are valid.
        unsafe {
            if comm.rank() == 0 {
                self.check(self.find::<unsafe extern "C" fn(*mut UniqueId) -> c_int>("ncclGetUniqueId")?(
                    &mut id,
                ))?;
            }
            comm.broadcast(&mut id.0, 0).wait()?;
            let init = self.find::<Init>("ncclCommInitRank")?;
            self.check(init(&mut handle, comm.world_size() as c_int, id, comm.rank() as c_int))?;
            Ok(Rank { nccl: self, handle, all_reduce: self.find("ncclAllReduce")? })
        }
    }

    /// # Safety
    /// `F` must be the function's type.
    unsafe fn find<F: Copy>(&self, name: &str) -> Result<F> {
        // SAFETY: the caller gives the type, and the library is never unloaded.
        Ok(*unsafe { self.library.get::<F>(name) }?)
    }

    fn check(&self, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: this is its signature, and it returns a static string.
        let text = unsafe {
            CStr::from_ptr(self.find::<unsafe extern "C" fn(c_int) -> *const c_char>("ncclGetErrorString")?(
                status,
            ))
        };
        Err(format!("NCCL failed: {}", text.to_string_lossy()).into())
    }
}

impl Rank<'_> {
    /// Enqueues a sum of `f32` or `bf16`.
    ///
    /// # Safety
    /// Both addresses must hold `count` elements until the stream has run it.
    pub unsafe fn all_reduce(
        &self,
        [input, output]: [u64; 2],
        count: usize,
        dtype: DataType,
        stream: &CudaStream,
    ) -> Result<()> {
        let (dtype, stream) =
            (if dtype == DataType::F32 { FLOAT32 } else { BFLOAT16 }, stream.cu_stream().cast());
        // SAFETY: the communicator and the stream are alive, and the caller answers for the memory.
        self.nccl.check(unsafe {
            (self.all_reduce)(input as _, output as _, count, dtype, SUM, self.handle, stream)
        })
    }
}
