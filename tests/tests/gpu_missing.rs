//! A driver that is absent, broken or old is an error. A process finds its driver once, so each
//! case runs in a child.

use std::ffi::OsStr;
use std::process::Command;

use fanfold::Gpu;
use fanfold_tests::driver;

const CHILD: &str = "FANFOLD_TEST_OPEN_GPU";

/// The error from opening GPU 0 in a process with these variables.
fn open_with(variables: &[(&str, &OsStr)]) -> String {
    let output = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", "no_visible_gpu_is_an_error", "--nocapture"])
        .envs([(CHILD, "1"), ("HIP_VISIBLE_DEVICES", "-1")])
        .envs(variables.iter().copied())
        .output()
        .unwrap();
    let message = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{message}");
    message
}

#[test]
fn no_visible_gpu_is_an_error() {
    if std::env::var_os(CHILD).is_some() {
        assert_eq!(Gpu::count(), 0);
        return eprint!("{}", Gpu::open(0).unwrap_err());
    }
    let hidden = ("CUDA_VISIBLE_DEVICES", OsStr::new("-1"));
    // This machine as it is, with a driver or without.
    let message = open_with(&[hidden]);
    assert!(message.starts_with("GPU 0: ") && message.contains("NVIDIA driver"), "{message}");
    assert_eq!(
        message.contains("could not start the AMD driver: hipError"),
        cfg!(feature = "hip"),
        "{message}"
    );

    let message = open_with(&[hidden, ("LD_LIBRARY_PATH", driver::folder().as_ref())]);
    assert!(message.contains("CUDA_ERROR_NO_DEVICE"), "{message}");
}

#[test]
fn a_library_that_does_not_load_is_an_error() {
    let folder = tempfile::tempdir().unwrap();
    for name in ["libcuda.so", "libcuda.so.1"] {
        std::fs::write(folder.path().join(name), "").unwrap();
    }
    let message = open_with(&[("LD_LIBRARY_PATH", folder.path().as_ref())]);
    assert!(message.contains("no NVIDIA driver was found") && message.contains("libcuda.so.1"), "{message}");
}

#[test]
fn a_missing_symbol_is_an_error() {
    let folder = tempfile::tempdir().unwrap();
    let source = folder.path().join("bare.cpp");
    std::fs::write(&source, r#"extern "C" int cuInit(unsigned) { return 0; }"#).unwrap();
    driver::compile(&source, folder.path());
    let message = open_with(&[("LD_LIBRARY_PATH", folder.path().as_ref())]);
    assert!(message.contains("the NVIDIA driver lacks cu"), "{message}");
}

#[test]
fn an_old_driver_is_an_error() {
    let old = ("STAND_IN_CUDA_VERSION", OsStr::new("11010"));
    let message = open_with(&[old, ("LD_LIBRARY_PATH", driver::folder().as_ref())]);
    assert!(message.contains("is for CUDA 11.1: install one for CUDA 11.2 or later"), "{message}");
}
