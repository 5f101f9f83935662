//! Builds and controls the stand-in CUDA driver in `tests/driver`.

use std::fs::File;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use libloading::Library;

const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/driver");

/// A folder that holds the stand-in as `libcuda.so`. A child process uses it through
/// `LD_LIBRARY_PATH`. It is compiled once for each version of its sources.
pub fn folder() -> &'static Path {
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
        let folder = std::env::current_exe().unwrap().with_file_name(format!("stand-in-{:016x}", version()));
        let lock = File::create(folder.with_extension("lock")).unwrap();
        lock.lock().unwrap();
        if !folder.exists() {
            let scratch = tempfile::tempdir_in(folder.parent().unwrap()).unwrap();
            compile(&Path::new(SOURCES).join("cuda.cpp"), scratch.path());
            std::fs::rename(scratch.keep(), &folder).unwrap();
        }
        folder
    });
    &FOLDER
}

fn version() -> u64 {
    let folders = [SOURCES.into(), Path::new(SOURCES).join("../../gpu/kernels")];
    let files = folders.iter().flat_map(|folder| folder.read_dir().unwrap()).map(|file| file.unwrap().path());
    let hasher = BuildHasherDefault::<DefaultHasher>::default();
    files.map(|path| hasher.hash_one(std::fs::read(path).unwrap())).fold(0, u64::wrapping_add)
}

/// Compiles `source` into `folder` as `libcuda.so`.
pub fn compile(source: &Path, folder: &Path) -> PathBuf {
    let library = folder.join("libcuda.so");
    let output = Command::new(Path::new(SOURCES).join("build")).args([source, &library]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    library
}

/// Makes the stand-in this process's driver, even on a machine with a real one: the loader matches
/// `libcuda.so` against what is loaded before it searches. Call it before opening any GPU.
///
/// `tests/driver/check` preloads the stand-in for HIP instead, and names it in `STAND_IN_HIP`.
pub fn load() -> &'static Library {
    static LIBRARY: LazyLock<Library> = LazyLock::new(|| {
        let path = std::env::var_os("STAND_IN_HIP").unwrap_or_else(|| folder().join("libcuda.so").into());
        // SAFETY: its initialisers only allocate.
        unsafe { Library::new(path) }.unwrap()
    });
    &LIBRARY
}

/// One of the stand-in's GPUs, by ordinal.
#[derive(Clone, Copy)]
pub struct StandIn(pub usize);

impl StandIn {
    /// Two GPUs that no other test has. They can reach each other's memory and nobody else's.
    ///
    /// GPUs 0 and 1 are never given out, and any test may share them.
    pub fn pair() -> [Self; 2] {
        static NEXT: AtomicUsize = AtomicUsize::new(2);
        load();
        let first = NEXT.fetch_add(2, Ordering::Relaxed);
        assert!(first + 1 < fanfold::Gpu::count(), "the stand-in needs more GPUs");
        [Self(first), Self(first + 1)]
    }

    /// Holds back kernels that have not started.
    pub fn pause(self) {
        self.control("pause");
    }

    /// Lets them go.
    pub fn resume(self) {
        self.control("resume");
    }

    /// Makes the next kernel or copy to start fault, after which every call on this GPU fails.
    pub fn fault_next(self) {
        self.control("fault_next");
    }

    /// Refuses the next launch alone.
    pub fn refuse_next(self) {
        self.control("refuse_next");
    }

    /// Gives a block all the threads that its launch asks for, and not just three. That is slow.
    pub fn use_whole_blocks(self) {
        self.control("use_whole_blocks");
    }

    /// How many kernels have been queued.
    pub fn launches(self) -> u64 {
        self.control("launches")
    }

    /// How many copies have been queued.
    pub fn copies(self) -> u64 {
        self.control("copies")
    }

    /// How many thread blocks are running.
    pub fn resident_blocks(self) -> u64 {
        self.control("resident_blocks")
    }

    /// How many allocations are live.
    pub fn allocations(self) -> u64 {
        self.control("allocations")
    }

    /// How often its events have been queried.
    pub fn queries(self) -> u64 {
        self.control("queries")
    }

    /// How many contexts, of any GPU, are on the calling thread's stack.
    pub fn contexts_on_this_thread(self) -> u64 {
        self.control("contexts_on_this_thread")
    }

    fn control(self, name: &str) -> u64 {
        // SAFETY: every control has this signature.
        let control =
            unsafe { load().get::<extern "C" fn(usize) -> u64>(format!("stand_in_{name}").as_str()) };
        control.unwrap()(self.0)
    }
}
