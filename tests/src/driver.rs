//! Builds and controls the stand-in CUDA driver in `tests/driver`.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use libloading::Library;

/// A folder that holds the stand-in as `libcuda.so`. A child process uses it through
/// `LD_LIBRARY_PATH`.
pub fn folder() -> &'static Path {
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
        let folder = std::env::current_exe().unwrap().with_file_name("stand-in-cuda");
        std::fs::create_dir_all(&folder).unwrap();
        // Another test process may be loading the last build, so this one replaces it whole.
        let scratch = tempfile::tempdir_in(&folder).unwrap();
        let built = compile(&Path::new(env!("CARGO_MANIFEST_DIR")).join("driver/cuda.cpp"), scratch.path());
        std::fs::rename(built, folder.join("libcuda.so")).unwrap();
        folder
    });
    &FOLDER
}

/// Compiles `source` into `folder` as `libcuda.so`, with `$CXX` or else `c++`.
pub fn compile(source: &Path, folder: &Path) -> PathBuf {
    let library = folder.join("libcuda.so");
    let output = Command::new(std::env::var_os("CXX").unwrap_or("c++".into()))
        .args(["-std=c++17", "-shared", "-fPIC", "-pthread", "-ffp-contract=off", "-Wl,-soname,libcuda.so"])
        // A misaligned access or an overflow in a kernel stops the test. Trapping needs no library.
        .args([
            "-fsanitize=alignment,bounds,shift,signed-integer-overflow",
            "-fsanitize-undefined-trap-on-error",
        ])
        .args([source, Path::new("-o"), &library])
        .output()
        .expect("the tests need a C++ compiler");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    library
}

/// Makes the stand-in this process's driver, even on a machine with a real one: the loader matches
/// `libcuda.so` against what is loaded before it searches. Call it before opening any GPU.
pub fn load() -> &'static Library {
    // SAFETY: its initialisers only allocate.
    static LIBRARY: LazyLock<Library> =
        LazyLock::new(|| unsafe { Library::new(folder().join("libcuda.so")) }.unwrap());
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

    /// Makes the next kernel to start fault, after which every call on this GPU fails.
    pub fn fault_next(self) {
        self.control("fault_next");
    }

    /// Refuses the next launch alone.
    pub fn refuse_next(self) {
        self.control("refuse_next");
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
