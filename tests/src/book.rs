//! Makes doctests of the Rust blocks in the README and the book.

macro_rules! pages {
    ($($module:ident $file:literal)*) => {
        $(
            #[doc = include_str!(concat!("../../book/src/", $file, ".md"))]
            mod $module {}
        )*
    };
}

#[doc = include_str!("../../README.md")]
mod readme {}

pages! {
    failures "failures"
    gpu_calls "gpu-calls"
    gpus "gpus"
    joining "joining"
    plans "plans"
    rdma "rdma"
    services "services"
    start "start"
    storage "storage"
    streams "streams"
    tracing "tracing"
    windows "windows"
}
