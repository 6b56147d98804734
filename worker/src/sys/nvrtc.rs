//! NVRTC, from libtorch's wheels. It needs no card.

use std::ffi::{CString, c_char, c_int};
use std::ptr::null_mut;

use cudarc::nvrtc::sys::nvrtcProgram;

use super::library::{Library, loaded_path, once};
use crate::error::{Error, Result};

#[derive(Clone, Debug)]
pub struct File {
    pub name: &'static str,
    pub text: String,
}

type Text = *const c_char;
type Size = unsafe extern "C" fn(nvrtcProgram, &mut usize) -> c_int;
type Contents = unsafe extern "C" fn(nvrtcProgram, *mut u8) -> c_int;

struct Api {
    version: unsafe extern "C" fn(&mut c_int, &mut c_int) -> c_int,
    create: unsafe extern "C" fn(
        &mut nvrtcProgram,
        Text,
        Text,
        c_int,
        *const Text,
        *const Text,
    ) -> c_int,
    compile: unsafe extern "C" fn(nvrtcProgram, c_int, *const Text) -> c_int,
    destroy: unsafe extern "C" fn(&mut nvrtcProgram) -> c_int,
    log: (Size, Contents),
    binary: (Size, Contents),
}

fn api() -> Result<&'static Api> {
    once!(Api, {
        let runtime = loaded_path("libcudart.so")
            .ok_or_else(|| Error::configuration("this libtorch has no CUDA"))?;
        // NVRTC asks for this one by name, and has no search path that would find it.
        Library::open(&runtime.with_file_name("libnvrtc-builtins.so.13.0"))?;
        let library = Library::open(&runtime.with_file_name("libnvrtc.so.13"))?;
        // SAFETY: each field has the signature that `nvrtc.h` gives the function.
        unsafe {
            Ok(Api {
                version: library.function(c"nvrtcVersion")?,
                create: library.function(c"nvrtcCreateProgram")?,
                compile: library.function(c"nvrtcCompileProgram")?,
                destroy: library.function(c"nvrtcDestroyProgram")?,
                log: (
                    library.function(c"nvrtcGetProgramLogSize")?,
                    library.function(c"nvrtcGetProgramLog")?,
                ),
                binary: (
                    library.function(c"nvrtcGetCUBINSize")?,
                    library.function(c"nvrtcGetCUBIN")?,
                ),
            })
        }
    })
}

pub fn version() -> Result<(i32, i32)> {
    let (mut major, mut minor) = (0, 0);
    // SAFETY: the references are valid for the call.
    unsafe { (api()?.version)(&mut major, &mut minor) };
    Ok((major, minor))
}

/// Returns machine code for the architecture that the options name.
pub fn compile(source: &File, headers: &[File], options: &[String]) -> Result<Vec<u8>> {
    let api = api()?;
    let own = CStrings::new([source.text.as_str(), source.name]);
    let names = CStrings::new(headers.iter().map(|header| header.name));
    let texts = CStrings::new(headers.iter().map(|header| header.text.as_str()));
    let options = CStrings::new(options.iter().map(String::as_str));
    let mut program = null_mut();
    // SAFETY: every pointer is to as many C strings as its count says, and each buffer has the
    // size that NVRTC asked for. A program that could not be made is null, which NVRTC refuses.
    unsafe {
        let (text, name) = (own.pointers[0], own.pointers[1]);
        (api.create)(
            &mut program,
            text,
            name,
            headers.len() as c_int,
            texts.pointers.as_ptr(),
            names.pointers.as_ptr(),
        );
        let status =
            (api.compile)(program, options.pointers.len() as c_int, options.pointers.as_ptr());
        let (size, contents) = if status == 0 { api.binary } else { api.log };
        let mut length = 0;
        size(program, &mut length);
        let mut output = vec![0; length];
        contents(program, output.as_mut_ptr());
        (api.destroy)(&mut program);
        if status == 0 {
            return Ok(output);
        }
        let log = String::from_utf8_lossy(&output);
        Err(Error::configuration(format!(
            "cannot compile {}: {}",
            source.name,
            log.trim_end_matches(['\0', '\n'])
        )))
    }
}

/// An array of C strings.
struct CStrings {
    pointers: Vec<Text>,
    _owners: Vec<CString>,
}

impl CStrings {
    fn new<'a>(texts: impl IntoIterator<Item = &'a str>) -> Self {
        let owners: Vec<_> =
            texts.into_iter().map(|text| CString::new(text).unwrap_or_default()).collect();
        Self { pointers: owners.iter().map(|text| text.as_ptr()).collect(), _owners: owners }
    }
}
