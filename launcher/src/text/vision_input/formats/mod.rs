//! The image file formats. Colour profiles are ignored, as in transformers.

mod gif;
mod jpeg;
mod libjpeg;
mod png;
mod webp;

use super::{DecodeMode, Size};

/// Why a file cannot be read.
type Cause = String;
/// Decodes to `[height, width, 3]` for the header's size.
type Decode = fn(&[u8], Size, DecodeMode) -> Result<Vec<u8>, Cause>;

pub struct Format {
    pub name: &'static str,
    pub header: fn(&[u8]) -> Result<Header<'_>, Cause>,
    pub decode: Decode,
}

pub struct Header<'a> {
    pub size: Size,
    pub exif: Option<&'a [u8]>,
    /// Why the stock worker would see other pixels, or none.
    pub stock_difference: Option<&'static str>,
}

pub fn detect(bytes: &[u8]) -> Option<&'static Format> {
    match bytes {
        [0x89, b'P', b'N', b'G', ..] => Some(&png::FORMAT),
        [0xff, 0xd8, 0xff, ..] => Some(&jpeg::FORMAT),
        [b'G', b'I', b'F', b'8', ..] => Some(&gif::FORMAT),
        [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', ..] => Some(&webp::FORMAT),
        _ => None,
    }
}
