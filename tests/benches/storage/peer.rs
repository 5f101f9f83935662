//! `fio` at its fastest: io_uring with `O_DIRECT`, into registered buffers of huge pages.

use std::path::Path;
use std::process::Command;

use crate::Result;

/// How many blocks a batch of scattered reads has.
pub const SCATTERED_BLOCKS: usize = 20_000;

#[derive(Clone, Copy)]
pub enum Fio {
    /// All of the file, at the better of two depths.
    Read,
    /// Blocks of 4 KiB in any order.
    Scattered,
    /// As many bytes to a new file beside it, and a sync.
    Write,
}

impl Fio {
    pub fn bytes_per_second(self, path: &Path) -> Result<f64> {
        match self {
            Self::Read => {
                let rate = |shape| fio(path, "read", &format!("--rw=read --readonly {shape}"));
                Ok(rate("--bs=2M --iodepth=32")?.max(rate("--bs=2M --iodepth=8")?))
            }
            Self::Scattered => {
                let job =
                    format!("--rw=randread --readonly --bs=4K --iodepth=32 --number_ios={SCATTERED_BLOCKS}");
                fio(path, "read", &job)
            }
            Self::Write => {
                let (len, copy) = (path.metadata()?.len(), path.with_extension("fio"));
                let job = format!("--rw=write --bs=2M --iodepth=32 --size={len} --end_fsync=1 --unlink=1");
                fio(&copy, "write", &job)
            }
        }
    }
}

fn fio(path: &Path, direction: &str, job: &str) -> Result<f64> {
    let mut command = Command::new("fio");
    command.args([
        "--name=peer",
        "--ioengine=io_uring",
        "--direct=1",
        "--fixedbufs",
        "--output-format=json",
        "--filename",
    ]);
    command.env("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1");
    let output = command.arg(path).args(job.split(' ')).output().map_err(|cause| format!("fio: {cause}"))?;
    if !output.status.success() {
        return Err(String::from_utf8_lossy(&output.stderr).into());
    }
    let report: serde_json::Value = serde_json::from_slice(&output.stdout)?;
    Ok(report["jobs"][0][direction]["bw_bytes"].as_f64().ok_or("fio reported no bandwidth")?)
}
