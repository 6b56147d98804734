//! Decodes WebP with libwebp. An animation gives its first frame.

use std::{iter, ptr, slice};

use libwebp_sys as ffi;

use super::{Cause, Format, Header};
use crate::text::vision_input::{DecodeMode, Size};

pub const FORMAT: Format = Format { name: "WebP", header, decode };

const SIGNATURE_BYTES: usize = 12;
const DAMAGED: &str = "it is damaged or truncated";

fn header(bytes: &[u8]) -> Result<Header<'_>, Cause> {
    let (mut width, mut height) = (0, 0);
    // SAFETY: It reads within the slice, and writes the two numbers.
    if unsafe { ffi::WebPGetInfo(bytes.as_ptr(), bytes.len(), &mut width, &mut height) } == 0 {
        return Err(DAMAGED.into());
    }
    let chunk = |wanted| chunks(bytes).find_map(|(name, data)| (name == wanted).then_some(data));
    Ok(Header {
        size: Size { height: height as usize, width: width as usize },
        exif: chunk(b"EXIF"),
        stock_difference: chunk(b"ANIM").map(|_| "the stock worker cannot take an animated WebP"),
    })
}

fn chunks(bytes: &[u8]) -> impl Iterator<Item = (&[u8; 4], &[u8])> {
    let mut rest = bytes.get(SIGNATURE_BYTES..);
    iter::from_fn(move || {
        let (name, after) = rest?.split_first_chunk()?;
        let (length, after) = after.split_first_chunk()?;
        let (data, after) = after.split_at_checked(u32::from_le_bytes(*length) as usize)?;
        rest = after.get(data.len() % 2..);
        Some((name, data))
    })
}

/// The animation decoder reads still images too, and Pillow uses it for both.
fn decode(bytes: &[u8], size: Size, mode: DecodeMode) -> Result<Vec<u8>, Cause> {
    let data = ffi::WebPData { bytes: bytes.as_ptr(), size: bytes.len() };
    let (mut info, mut canvas, mut time) = (ffi::WebPAnimInfo::default(), ptr::null_mut(), 0);
    // SAFETY: The decoder borrows `bytes` and owns the canvas, which with default options is RGBA
    // of the size that it reports. Both are used only until it is deleted.
    unsafe {
        let decoder = ffi::WebPAnimDecoderNew(&data, ptr::null());
        if decoder.is_null() {
            return Err(DAMAGED.into());
        }
        let is_decoded = ffi::WebPAnimDecoderGetInfo(decoder, &mut info) != 0
            && (info.canvas_height as usize, info.canvas_width as usize)
                == (size.height, size.width)
            && ffi::WebPAnimDecoderGetNext(decoder, &mut canvas, &mut time) != 0;
        let rgb = is_decoded.then(|| {
            let pixels = slice::from_raw_parts(canvas.cast::<[u8; 4]>(), size.pixels());
            pixels.iter().flat_map(|&pixel| mode.remove_alpha(pixel)).collect()
        });
        ffi::WebPAnimDecoderDelete(decoder);
        rgb.ok_or_else(|| DAMAGED.into())
    }
}
