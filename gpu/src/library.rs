//! NVIDIA's libraries and profilers, which are loaded at run time and never unloaded.

use std::error::Error;
use std::ffi::OsStr;

#[derive(Clone, Copy)]
pub(crate) struct Library(&'static libloading::Library);

impl Library {
    /// The library, or the loader's reason why not.
    pub fn load(name: impl AsRef<OsStr>) -> Result<Self, String> {
        // SAFETY: the initialisers of these libraries have no preconditions.
        match unsafe { libloading::Library::new(name.as_ref()) } {
            Ok(library) => Ok(Self(Box::leak(Box::new(library)))),
            Err(error) => Err(error.source().unwrap_or(&error).to_string()),
        }
    }

    /// The function called `name`, or else that name.
    ///
    /// # Safety
    /// `F` must be its type.
    pub unsafe fn function<F: Copy>(self, name: &str) -> Result<F, &str> {
        // SAFETY: the caller vouches for the type, and the library stays loaded.
        unsafe { self.0.get::<F>(name) }.map(|symbol| *symbol).map_err(|_| name)
    }
}
