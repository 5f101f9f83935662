//! The GPU checks on the machine's own driver: `cargo test --test gpu_hardware -- --ignored`.
//! With a single GPU, add `--skip two_gpus`.

mod gpu_checks;

gpu_checks!(
    #[ignore = "needs an NVIDIA GPU"]
    fanfold::Gpu::open(0).unwrap()
);
