//! Device memory, which needs the GPU actor's asynchronous copies.

use std::sync::Arc;

use fanfold_core::{Error, Result};

use super::runs::Cursor;
use crate::gpu::DeviceRegion;

fn unsupported<T>() -> Result<T> {
    Err(Error::Unsupported { problem: "windows do not reach device memory yet".into() })
}

pub trait Interim: Sized {
    fn keeping(self, _: Arc<dyn std::any::Any + Send + Sync>) -> Self {
        self
    }
    fn part(&self, _: std::ops::Range<usize>) -> Result<Self> {
        unsupported()
    }
    fn ready(&self) -> Result<std::future::Ready<Result<()>>> {
        unsupported()
    }
}

impl Interim for DeviceRegion {}

pub struct Download;

impl Download {
    pub fn start(_: &DeviceRegion, _: Cursor<'_>, _: usize) -> Result<Self> {
        unsupported()
    }

    pub async fn next(&mut self) -> Result<Option<&[u8]>> {
        unsupported()
    }
}

pub struct Upload;

impl Upload {
    pub fn new(_: &DeviceRegion, _: Cursor<'_>, _: usize) -> Self {
        Self
    }

    pub async fn next(&mut self) -> Result<Option<&mut [u8]>> {
        unsupported()
    }
}

pub async fn copy_between(_: (&DeviceRegion, Cursor<'_>), _: (&DeviceRegion, Cursor<'_>)) -> Result<()> {
    unsupported()
}
