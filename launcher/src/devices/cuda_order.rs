//! CUDA's own reading of `CUDA_VISIBLE_DEVICES`.
//!
//! NVML numbers cards in bus order, but CUDA by default puts first the card that it guesses is
//! fastest. On a machine of mixed cards, only CUDA knows which ones a list of integers means.

use std::ffi::{CStr, c_int, c_uint, c_void};
use std::mem::transmute;
use std::time::Duration;

use super::timeout::with_timeout;

const TIMEOUT: Duration = Duration::from_secs(30);

type Init = unsafe extern "C" fn(flags: c_uint) -> c_int;
type GetDevice = unsafe extern "C" fn(device: *mut c_int, ordinal: c_int) -> c_int;
type GetUuid = unsafe extern "C" fn(uuid: *mut [u8; 16], device: c_int) -> c_int;

/// The UUIDs of the cards that CUDA shows this process, in its order. Creates no context.
pub(super) fn visible_uuids() -> Option<Vec<String>> {
    with_timeout(TIMEOUT, || enumerate(c"libcuda.so.1")).flatten()
}

pub(super) fn enumerate(library: &CStr) -> Option<Vec<String>> {
    // SAFETY: the name ends in a NUL. The library is never closed, so its symbols stay valid.
    let library = unsafe { libc::dlopen(library.as_ptr(), libc::RTLD_LAZY) };
    if library.is_null() {
        return None;
    }
    let symbol = |name: &CStr| {
        // SAFETY: the handle is open and the name ends in a NUL.
        Some(unsafe { libc::dlsym(library, name.as_ptr()) }).filter(|found| !found.is_null())
    };
    // SAFETY: these are the functions' signatures in cuda.h.
    let (init, get_device, get_uuid) = unsafe {
        (
            transmute::<*mut c_void, Init>(symbol(c"cuInit")?),
            transmute::<*mut c_void, GetDevice>(symbol(c"cuDeviceGet")?),
            transmute::<*mut c_void, GetUuid>(symbol(c"cuDeviceGetUuid")?),
        )
    };
    let uuid_at = |ordinal| {
        let (mut device, mut uuid) = (0, [0; 16]);
        // SAFETY: both calls write only to the locals that they are given.
        let found =
            unsafe { get_device(&mut device, ordinal) == 0 && get_uuid(&mut uuid, device) == 0 };
        found.then(|| format_uuid(uuid))
    };
    // SAFETY: the flags must be zero.
    (unsafe { init(0) } == 0).then(|| (0..).map_while(uuid_at).collect())
}

fn format_uuid(uuid: [u8; 16]) -> String {
    let hex = format!("{:032x}", u128::from_be_bytes(uuid));
    format!("GPU-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
}
