//! A safe wrapper around libjpeg-turbo's decoder, as MozJPEG ships it.
//!
//! The library reports an error by calling a function that must not return. Ours unwinds through
//! it to [`read`].

use std::ffi::{CStr, c_int};
use std::panic::{self, AssertUnwindSafe};
use std::{mem, slice};

use mozjpeg_sys::{self as ffi, J_COLOR_SPACE, jpeg_common_struct, jpeg_decompress_struct};

use super::Cause;
use crate::text::vision_input::Size;

/// Each scan may visit every block. Encoders write about ten.
const MAX_SCANS: c_int = 64;
/// Warnings about markers that do not affect the pixels. Any other warning means lost data.
const HARMLESS_WARNINGS: [ffi::J_MESSAGE_CODE; 4] = [
    ffi::JWRN_ADOBE_XFORM,
    ffi::JWRN_EXTRANEOUS_DATA,
    ffi::JWRN_JFIF_MAJOR,
    ffi::JWRN_NOT_SEQUENTIAL,
];

/// A file whose header has been read.
pub struct Decoder(jpeg_decompress_struct);

struct Failure(Cause);

pub fn read<T>(bytes: &[u8], work: impl FnOnce(&mut Decoder) -> T) -> Result<T, Cause> {
    // SAFETY: All three structures are valid as zeros, and stay in place until the decoder is
    // destroyed, as does `bytes`. Destroying is allowed in any state.
    let outcome = unsafe {
        let mut errors: ffi::jpeg_error_mgr = mem::zeroed();
        let mut progress: ffi::jpeg_progress_mgr = mem::zeroed();
        let mut decoder = Decoder(mem::zeroed());
        ffi::jpeg_std_error(&mut errors);
        errors.error_exit = Some(on_error);
        errors.emit_message = Some(on_message);
        progress.progress_monitor = Some(on_progress);
        decoder.0.common.err = &raw mut errors;
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
            ffi::jpeg_create_decompress(&mut decoder.0);
            decoder.0.common.progress = &raw mut progress;
            ffi::jpeg_mem_src(&mut decoder.0, bytes.as_ptr(), bytes.len() as _);
            ffi::jpeg_read_header(&mut decoder.0, 1);
            work(&mut decoder)
        }));
        ffi::jpeg_destroy_decompress(&mut decoder.0);
        outcome
    };
    outcome.map_err(|payload| match payload.downcast::<Failure>() {
        Ok(failure) => failure.0,
        Err(other) => panic::resume_unwind(other),
    })
}

impl Decoder {
    pub fn size(&self) -> Size {
        Size { height: self.0.image_height as usize, width: self.0.image_width as usize }
    }

    /// Whether some component is subsampled to half the height at the full width.
    pub fn is_440_subsampled(&self) -> bool {
        // SAFETY: The header has described this many components.
        let components =
            unsafe { slice::from_raw_parts(self.0.comp_info, self.0.num_components as usize) };
        let finest = (self.0.max_h_samp_factor, self.0.max_v_samp_factor);
        components.iter().any(|it| (it.h_samp_factor, 2 * it.v_samp_factor) == finest)
    }

    /// Whether [`Self::samples`] gives inverted CMYK, and not RGB.
    pub fn is_cmyk(&self) -> bool {
        self.0.num_components == 4
    }

    pub fn samples(&mut self) -> Vec<u8> {
        self.0.out_color_space =
            if self.is_cmyk() { J_COLOR_SPACE::JCS_CMYK } else { J_COLOR_SPACE::JCS_RGB };
        // SAFETY: Each row has the length that the decoder states. A call out of order is an error.
        unsafe {
            ffi::jpeg_start_decompress(&mut self.0);
            let row_bytes = self.0.output_width as usize * self.0.output_components as usize;
            let mut samples = vec![0; row_bytes * self.0.output_height as usize];
            for row in samples.chunks_exact_mut(row_bytes) {
                ffi::jpeg_read_scanlines(&mut self.0, &mut row.as_mut_ptr(), 1);
            }
            samples
        }
    }

    /// Whether every scan came, and `accepts` holds for all blocks and their quantisation tables.
    pub fn all_blocks(&mut self, accepts: impl Fn(&[i16; 64], &[u16; 64]) -> bool) -> bool {
        // SAFETY: The decoder keeps an array of blocks for each component, and for a progressive
        // file a table of each coefficient's missing bits. Rows are asked for within their counts.
        unsafe {
            let arrays = ffi::jpeg_read_coefficients(&mut self.0);
            let count = self.0.num_components as usize;
            let missing = self.0.coef_bits.cast::<c_int>();
            if !missing.is_null()
                && slice::from_raw_parts(missing, count * 64).iter().any(|&it| it != 0)
            {
                return false;
            }
            let access = (*self.0.common.mem).access_virt_barray.expect("libjpeg sets it");
            (0..count).all(|index| {
                let component = &*self.0.comp_info.add(index);
                let Some(table) = component.quant_table.as_ref() else { return false };
                (0..component.height_in_blocks).all(|row| {
                    let row = *access(&mut self.0.common, *arrays.add(index), row, 1, 0);
                    let blocks = slice::from_raw_parts(row, component.width_in_blocks as usize);
                    blocks.iter().all(|block| accepts(block, &table.quantval))
                })
            })
        }
    }
}

/// Unlike a panic, this prints nothing.
fn fail(cause: impl Into<Cause>) -> ! {
    panic::resume_unwind(Box::new(Failure(cause.into())))
}

unsafe extern "C-unwind" fn on_error(common: &mut jpeg_common_struct) {
    type Format = unsafe extern "C-unwind" fn(*mut jpeg_common_struct, *mut u8);
    // The library's `JMSG_LENGTH_MAX`.
    let mut message = [0; 200];
    // SAFETY: `read` has set `err`. The binding declares the buffer as constant and too short, so
    // the function is given its real type.
    unsafe {
        let format = (*common.err).format_message.expect("libjpeg sets it");
        mem::transmute::<*const (), Format>(format as *const ())(common, message.as_mut_ptr());
    }
    fail(CStr::from_bytes_until_nul(&message).unwrap_or_default().to_string_lossy())
}

unsafe extern "C-unwind" fn on_message(common: &mut jpeg_common_struct, level: c_int) {
    // SAFETY: `read` has set `err`.
    unsafe {
        if level < 0 && !HARMLESS_WARNINGS.contains(&((*common.err).msg_code as _)) {
            on_error(common);
        }
    }
}

unsafe extern "C-unwind" fn on_progress(common: &mut jpeg_common_struct) {
    // SAFETY: It is only set on a decoder, whose first field this is.
    if unsafe { (*(&raw const *common).cast::<jpeg_decompress_struct>()).input_scan_number }
        > MAX_SCANS
    {
        fail(format!("it has over {MAX_SCANS} scans"));
    }
}
