//! Finds out which routes work in a folder.

use std::path::Path;

use fanfold_actors::storage::{file_error, uring_refusal};
use serde::Serialize;

use super::{Choice, File, Transfer};
use crate::{DeviceBuffer, Gpu};

/// A whole chunk, since less would be written through the page cache.
const TRIAL_BYTES: usize = 2 << 20;

/// What [`probe`] found.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Probe {
    /// Why this process cannot use io_uring, if it cannot.
    pub uring_refusal: Option<String>,
    /// The route between the folder's files and host memory.
    pub host: Choice,
    /// The route between them and the GPU, if one was given.
    pub device: Option<Choice>,
}

/// Finds the routes that files in `folder` take, by writing 2 MiB to a temporary file there.
pub fn probe(folder: impl AsRef<Path>, gpu: Option<&Gpu>) -> Transfer<'static, Probe> {
    let (folder, gpu) = (folder.as_ref().to_owned(), gpu.cloned());
    Transfer::blocking("probe", move || {
        let scratch =
            tempfile::NamedTempFile::with_prefix_in(".fanfold-probe", &folder).map_err(|cause| {
                // The cause itself names the temporary file.
                let why =
                    if folder.exists() { cause.kind().to_string() } else { "there is no such folder".into() };
                file_error(&folder, format_args!("no file can be made there: {why}"))
            })?;
        let file = File::create(scratch.path()).wait()?;
        file.write_at(&vec![0u8; TRIAL_BYTES], 0).wait()?;
        let on_device = |gpu| {
            file.write_at(&DeviceBuffer::<u8>::zeroed(&gpu, TRIAL_BYTES)?, 0).wait()?;
            file.device_choice(&gpu).wait()
        };
        Ok(Probe {
            uring_refusal: uring_refusal(),
            host: file.choice(),
            device: gpu.map(on_device).transpose()?,
        })
    })
}
