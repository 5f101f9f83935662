//! Builds and runs the crate in `examples/tensor_parallel`, which holds this example's code.
//!
//! That crate stands apart so that only those who run it wait for candle to build.

use std::env;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};
use fanfold::Gpu;

fn main() -> Result<()> {
    let mut cargo = Command::new(env!("CARGO"));
    let manifest = concat!(env!("CARGO_MANIFEST_DIR"), "/tensor_parallel/Cargo.toml");
    cargo.args(["run", "--release", "--locked", "--manifest-path", manifest]);
    if Gpu::count() > 0 {
        match Command::new("nvcc").arg("--version").output() {
            Ok(_) => _ = cargo.arg("--features=cuda"),
            Err(cause) => eprintln!("running on the CPU, because candle needs nvcc to use a GPU: {cause}"),
        }
    }
    Err(cargo.arg("--").args(env::args_os().skip(1)).exec()).context("cannot run cargo")
}
