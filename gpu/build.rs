//! Compiles the kernels for AMD GPUs, under the feature `hip`. NVIDIA's are checked in as PTX.

use std::env;
use std::path::Path;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var_os("CARGO_FEATURE_HIP").is_none() {
        return;
    }
    println!("cargo::rerun-if-changed=kernels");
    for variable in ["GPU_TARGETS", "HIP_CLANG_PATH", "ROCM_PATH"] {
        println!("cargo::rerun-if-env-changed={variable}");
    }
    let file = Path::new(&env::var_os("OUT_DIR").expect("cargo sets it")).join("kernels.hipfb");
    let status = Command::new("bash").args(["kernels/generate.sh", "--amd"]).arg(file).status();
    if !status.as_ref().is_ok_and(|status| status.success()) {
        panic!("could not compile the kernels for AMD GPUs: {status:?}");
    }
}
