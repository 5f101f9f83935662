//! An open file, and the route that its bytes take.

use std::fmt::Display;
use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use fanfold_core::{Error, Result};
use fanfold_gpu::{Device, cufile};
use parking_lot::Mutex;

use super::cache::Cached;
use super::thread::run;
use super::{Choice, Route, uring_refusal};

/// What a file is opened for.
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs, reason = "the flags are those of `OpenOptions`")]
pub struct Access {
    pub read: bool,
    pub write: bool,
    pub create: bool,
    pub truncate: bool,
    /// The route to take or else fail.
    pub route: Option<Route>,
}

/// A regular file, open both through the page cache and, if that is allowed, around it.
pub struct OpenFile {
    path: PathBuf,
    pub(super) access: Access,
    pub(super) cached: Cached,
    direct: Option<File>,
    /// Why io_uring is not used. A file system may accept `O_DIRECT` and then refuse a transfer.
    not_uring: OnceLock<String>,
    registration: OnceLock<Option<cufile::Handle>>,
    not_cufile: OnceLock<String>,
    /// The writes that were dropped while pieces of theirs were under way.
    strays: Mutex<Vec<Weak<()>>>,
}

/// An [`Error::File`].
pub fn file_error(path: &Path, problem: impl Display) -> Error {
    Error::File { path: path.display().to_string(), problem: problem.to_string() }
}

impl OpenFile {
    /// Opens `path`. This blocks.
    pub fn open(path: &Path, access: Access) -> Result<Arc<Self>> {
        let failed = |cause| file_error(path, cause);
        if !access.write && (access.create || access.truncate) {
            return Err(file_error(path, "it cannot be created or truncated unless it is opened to write"));
        }
        let mut options = OpenOptions::new();
        options.read(access.read).write(access.write);
        // Without the flag, opening a pipe would wait for its other end.
        let file = options
            .clone()
            .create(access.create)
            .custom_flags(libc::O_NONBLOCK)
            .open(path)
            .map_err(failed)?;
        let identity = file.metadata().map_err(failed)?;
        if !identity.is_file() {
            return Err(file_error(path, "it is not a regular file"));
        }

        let direct = options.custom_flags(libc::O_DIRECT).open(path).and_then(|direct| {
            let is_same =
                direct.metadata().map(|it| (it.dev(), it.ino()) == (identity.dev(), identity.ino()))?;
            if is_same { Ok(direct) } else { Err(io::Error::other("the file was replaced meanwhile")) }
        });
        let not_uring = match (&direct, access.route) {
            (_, Some(Route::Plain)) => Some("asked for".into()),
            (Err(cause), _) => Some(format!("the file system refuses O_DIRECT: {cause}")),
            (Ok(_), _) => uring_refusal(),
        };
        let file = Self {
            path: path.into(),
            access,
            cached: Cached::new(file),
            direct: direct.ok(),
            not_uring: not_uring.map_or_else(OnceLock::new, OnceLock::from),
            registration: OnceLock::new(),
            not_cufile: OnceLock::new(),
            strays: Mutex::default(),
        };
        file.not_uring.get().map_or(Ok(()), |reason| file.refuse(Route::Uring, reason))?;
        // Last, so that a refused route destroys nothing.
        if access.truncate {
            file.plain().set_len(0).map_err(failed)?;
        }
        Ok(Arc::new(file))
    }

    /// The path that it was opened by.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The file, through the page cache.
    pub fn plain(&self) -> &File {
        &self.cached.file
    }

    /// Its size now.
    pub fn len_bytes(&self) -> Result<u64> {
        self.plain().metadata().map(|metadata| metadata.len()).map_err(|cause| self.error(cause))
    }

    /// An error that names this file.
    pub fn error(&self, problem: impl Display) -> Error {
        file_error(&self.path, problem)
    }

    /// Makes what has been written durable. This blocks.
    pub fn sync(&self) -> Result<()> {
        self.plain().sync_all().map_err(|cause| self.error(format_args!("could not be synced: {cause}")))
    }

    /// The route to and from host memory.
    pub fn choice(&self) -> Choice {
        match (self.not_uring.get(), self.access.route) {
            (Some(reason), _) => Choice { route: Route::Plain, reason: reason.clone() },
            (None, Some(Route::Uring)) => Choice { route: Route::Uring, reason: "asked for".into() },
            (None, _) => {
                Choice { route: Route::Uring, reason: "the kernel and the file system allow it".into() }
            }
        }
    }

    /// The route to and from the memory of `device`. This blocks.
    pub fn device_choice(&self, device: &'static Device) -> Result<Choice> {
        if self.cufile(device)?.is_some() {
            let reason = "the file is registered, and the compatibility mode is off".into();
            return Ok(Choice { route: Route::CuFile, reason });
        }
        let mut choice = self.choice();
        if let Some(reason) = self.not_cufile.get() {
            choice.reason = format!("{}; not cuFile: {reason}", choice.reason);
        }
        Ok(choice)
    }

    /// The descriptor for io_uring, if that is the route.
    pub(super) fn direct(&self) -> Option<&File> {
        self.direct.as_ref().filter(|_| self.not_uring.get().is_none())
    }

    /// Whether [`Self::cufile`] is worth a call.
    pub(super) fn may_use_cufile(&self) -> bool {
        match self.access.route {
            None => self.not_cufile.get().is_none(),
            Some(route) => route == Route::CuFile,
        }
    }

    /// The file as cuFile knows it, if that is the route. The first call blocks.
    pub(super) fn cufile(&self, device: &'static Device) -> Result<Option<&cufile::Handle>> {
        if !self.may_use_cufile() {
            return Ok(None);
        }
        let handle = self.registration.get_or_init(|| {
            let direct = self.direct.as_ref().ok_or_else(|| "it needs O_DIRECT".to_owned());
            let registered = direct.and_then(|direct| cufile::Handle::register(direct, device));
            registered.map_err(|reason| self.not_cufile.set(reason)).ok()
        });
        match self.not_cufile.get() {
            Some(reason) => self.refuse(Route::CuFile, reason).map(|()| None),
            None => Ok(handle.as_ref()),
        }
    }

    /// Gives up `route` for this file, which is an error if it was asked for.
    pub(super) fn refuse(&self, route: Route, reason: &str) -> Result<()> {
        if self.access.route == Some(route) {
            return Err(self.error(format_args!("{route} was asked for, but {reason}")));
        }
        let _ = if route == Route::CuFile { &self.not_cufile } else { &self.not_uring }.set(reason.into());
        Ok(())
    }

    /// Has later calls wait until `write` has no other holder.
    pub(super) fn add_stray(&self, write: &Arc<()>) {
        let mut strays = self.strays.lock();
        if strays.last().is_none_or(|last| last.as_ptr() != Arc::as_ptr(write)) {
            strays.push(Arc::downgrade(write));
        }
    }

    /// Waits for the pieces of dropped writes, which could otherwise land on top of a later one.
    pub async fn settle(self: &Arc<Self>) -> Result<()> {
        if !self.has_strays() {
            return Ok(());
        }
        let file = Arc::clone(self);
        run(async move || {
            while file.has_strays() {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
            Ok(())
        })
        .await
    }

    fn has_strays(&self) -> bool {
        let mut strays = self.strays.lock();
        strays.retain(|write| write.strong_count() > 0);
        !strays.is_empty()
    }
}
