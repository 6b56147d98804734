//! The libraries of the libtorch wheel, found through the copy of libtorch that is running.
//!
//! cudarc's loader never tries `libnccl.so.2`, and would take a system's `libnccl.so` of another
//! version, whose sums may run in another order.

use std::ffi::{CStr, CString, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crynux_protocol::message::LoadedLibrary;

use crate::error::{Error, Result};

/// Where the process has mapped the library of this file name from.
pub fn loaded_path(name: &str) -> Option<PathBuf> {
    let maps = std::fs::read_to_string("/proc/self/maps").ok()?;
    let mut paths = maps.lines().filter_map(|line| Some(Path::new(&line[line.find('/')?..])));
    let is_named = |path: &&Path| {
        path.file_name().is_some_and(|file| file.as_bytes().starts_with(name.as_bytes()))
    };
    paths.find(is_named).map(Path::to_path_buf)
}

pub fn describe(name: &str, version: String, file_name: &str) -> LoadedLibrary {
    let path = loaded_path(file_name).unwrap_or_default().display().to_string();
    LoadedLibrary { name: name.into(), version, path }
}

/// A library that stays loaded for the life of the process.
pub struct Library(*mut c_void);

impl Library {
    pub fn open(path: &Path) -> Result<Self> {
        let failed = || Error::configuration(format!("cannot load {}", path.display()));
        let path = CString::new(path.as_os_str().as_bytes()).map_err(|_| failed())?;
        // SAFETY: `path` is a C string.
        let handle = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW) };
        if handle.is_null() { Err(failed()) } else { Ok(Self(handle)) }
    }

    /// # Safety
    /// `F` must be the function pointer type of `name`.
    pub unsafe fn function<F: Copy>(&self, name: &CStr) -> Result<F> {
        // SAFETY: the handle is never closed, and `name` is a C string.
        let address = unsafe { libc::dlsym(self.0, name.as_ptr()) };
        if address.is_null() {
            return Err(Error::configuration(format!("a CUDA library lacks {name:?}")));
        }
        // SAFETY: the caller vouches for the type.
        Ok(unsafe { std::mem::transmute_copy(&address) })
    }
}

/// Evaluates a fallible block once for the process, and gives a reference to its result.
macro_rules! once {
    ($kind:ty, $load:block) => {{
        static LOADED: std::sync::OnceLock<$crate::error::Result<$kind>> =
            std::sync::OnceLock::new();
        LOADED.get_or_init(|| $load).as_ref().map_err(Clone::clone)
    }};
}
pub(super) use once;
