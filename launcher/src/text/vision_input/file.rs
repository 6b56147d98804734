//! An image file whose header has been read and checked against the limits.

use base64::Engine;
use base64::alphabet::STANDARD;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use crynux_protocol::images::Picture;

use super::formats::{self, Format};
use super::orientation::Orientation;
use super::{ImageError, Size};

/// A file of this size, as base64, reaches the size limit of a task.
pub const MAX_FILE_BYTES: usize = 48 << 20;
pub const MAX_SIDE: usize = 65_500;
pub const MAX_PIXELS: usize = 1 << 26;

/// Like Python's decoder, this one allows non-zero trailing bits.
const BASE64: GeneralPurpose = GeneralPurpose::new(
    &STANDARD,
    GeneralPurposeConfig::new()
        .with_decode_allow_trailing_bits(true)
        .with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// How EXIF orientation and transparency are decoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DecodeMode {
    /// torchvision's `decode_image`, which a processor uses for base64. It ignores EXIF, and
    /// drops alpha, which leaves the colour beneath it.
    Stock,
    /// As a viewer shows it: rotated as its EXIF says, and on white where it is transparent.
    Displayed,
}

impl DecodeMode {
    pub(super) fn remove_alpha(self, [red, green, blue, alpha]: [u8; 4]) -> [u8; 3] {
        let opacity = u32::from(if self == Self::Stock { u8::MAX } else { alpha });
        let on_white = |value: u8| (u32::from(value) * opacity + 255 * (255 - opacity) + 127) / 255;
        [red, green, blue].map(|value| on_white(value) as u8)
    }
}

#[derive(Clone)]
pub struct ImageFile {
    bytes: Vec<u8>,
    format: &'static Format,
    mode: DecodeMode,
    stored: Size,
    orientation: Orientation,
    stock_difference: Option<&'static str>,
}

impl ImageFile {
    /// Reads the header, and decodes no pixels.
    pub fn open(bytes: Vec<u8>, mode: DecodeMode) -> Result<Self, ImageError> {
        if bytes.len() > MAX_FILE_BYTES {
            return Err(ImageError::FileTooLarge);
        }
        let format = formats::detect(&bytes).ok_or(ImageError::UnknownFormat)?;
        let header = (format.header)(&bytes);
        let header = header.map_err(|cause| ImageError::unreadable(format.name, cause))?;
        let (stored, stock_difference) = (header.size, header.stock_difference);
        if stored.pixels() == 0 {
            return Err(ImageError::unreadable(format.name, "it has no pixels"));
        }
        if stored.pixels() > MAX_PIXELS || stored.height.max(stored.width) > MAX_SIDE {
            return Err(ImageError::TooManyPixels(stored));
        }
        let exif = header.exif.filter(|_| mode == DecodeMode::Displayed);
        let orientation = exif.and_then(Orientation::of_exif).unwrap_or_default();
        Ok(Self { bytes, format, mode, stored, orientation, stock_difference })
    }

    pub fn from_base64(text: &str, mode: DecodeMode) -> Result<Self, ImageError> {
        Self::open(BASE64.decode(text).map_err(|_| ImageError::Base64)?, mode)
    }

    pub fn to_base64(&self) -> String {
        BASE64.encode(&self.bytes)
    }

    pub fn format(&self) -> &'static str {
        self.format.name
    }

    /// The size of the decoded image, after any rotation.
    pub fn size(&self) -> Size {
        self.orientation.size(self.stored)
    }

    /// Why the stock worker would not see the image that we decode.
    pub fn differs_from_stock(&self) -> Option<&'static str> {
        self.stock_difference
    }

    pub fn decode(&self) -> Result<Picture, ImageError> {
        let unreadable = |cause| ImageError::unreadable(self.format.name, cause);
        let rgb = (self.format.decode)(&self.bytes, self.stored, self.mode).map_err(unreadable)?;
        let Size { height, width } = self.stored;
        Ok(self.orientation.apply(Picture { height, width, rgb }))
    }
}
