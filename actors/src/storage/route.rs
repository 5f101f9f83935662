//! The routes that a file's bytes can take.

use std::fmt::{self, Display};

use serde::Serialize;

/// How a file's bytes reach memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub enum Route {
    /// GPUDirect Storage, between the disk and a GPU. It is never cuFile's compatibility mode.
    CuFile,
    /// io_uring with `O_DIRECT`, and pinned chunks on the way to or from a GPU.
    Uring,
    /// `pread` and `pwrite` through the page cache.
    Plain,
}

/// The route that a file takes, and why.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Choice {
    /// The route of large transfers that are not served from the page cache.
    pub route: Route,
    /// Why it was chosen, or a faster one was not.
    pub reason: String,
}

impl Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::CuFile => "cuFile",
            Self::Uring => "io_uring with O_DIRECT",
            Self::Plain => "plain reads and writes",
        })
    }
}

impl Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.route, self.reason)
    }
}
