//! An image file whose header has been read, and found to be within the limits.

use std::fmt;

use base64::Engine;
use base64::alphabet::STANDARD;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use crynux_protocol::images::Picture;

use super::ImageError;
use super::formats::{self, Format};
use super::orientation::Orientation;

/// As base64, this fills a task.
pub const MAX_FILE_BYTES: usize = 48 << 20;
pub const MAX_SIDE: usize = 65_500;
pub const MAX_PIXELS: usize = 1 << 26;

/// Like Python's, it lets the last digit's spare bits be set.
const BASE64: GeneralPurpose = GeneralPurpose::new(
    &STANDARD,
    GeneralPurposeConfig::new()
        .with_decode_allow_trailing_bits(true)
        .with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// How a file becomes pixels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reading {
    /// torchvision's `decode_image`, which a processor uses for base64. It ignores EXIF, and
    /// drops alpha, which leaves the colour beneath it.
    Stock,
    /// As a viewer shows it: turned as its EXIF says, and on white where it is transparent.
    Displayed,
}

impl Reading {
    pub(super) fn opaque(self, [red, green, blue, alpha]: [u8; 4]) -> [u8; 3] {
        let cover = u32::from(if self == Self::Stock { u8::MAX } else { alpha });
        let on_white = |value: u8| (u32::from(value) * cover + 255 * (255 - cover) + 127) / 255;
        [red, green, blue].map(|value| on_white(value) as u8)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size {
    pub height: usize,
    pub width: usize,
}

impl Size {
    pub fn pixels(self) -> usize {
        self.height.saturating_mul(self.width)
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}×{}", self.width, self.height)
    }
}

pub struct ImageFile {
    bytes: Vec<u8>,
    format: &'static Format,
    reading: Reading,
    stored: Size,
    orientation: Orientation,
    doubt: Option<&'static str>,
}

impl ImageFile {
    /// Decodes no pixels.
    pub fn open(bytes: Vec<u8>, reading: Reading) -> Result<Self, ImageError> {
        if bytes.len() > MAX_FILE_BYTES {
            return Err(ImageError::LargeFile);
        }
        let format = formats::of(&bytes).ok_or(ImageError::UnknownFormat)?;
        let header = (format.header)(&bytes);
        let header = header.map_err(|cause| ImageError::unreadable(format.name, cause))?;
        let (stored, doubt) = (header.size, header.doubt);
        if stored.pixels() == 0 {
            return Err(ImageError::unreadable(format.name, "it has no pixels"));
        }
        if stored.pixels() > MAX_PIXELS || stored.height.max(stored.width) > MAX_SIDE {
            return Err(ImageError::TooManyPixels(stored));
        }
        let exif = header.exif.filter(|_| reading == Reading::Displayed);
        let orientation = exif.and_then(Orientation::of_exif).unwrap_or_default();
        Ok(Self { bytes, format, reading, stored, orientation, doubt })
    }

    pub fn from_base64(text: &str, reading: Reading) -> Result<Self, ImageError> {
        Self::open(BASE64.decode(text).map_err(|_| ImageError::Base64)?, reading)
    }

    pub fn to_base64(&self) -> String {
        BASE64.encode(&self.bytes)
    }

    pub fn format(&self) -> &'static str {
        self.format.name
    }

    /// That of the decoded picture.
    pub fn size(&self) -> Size {
        self.orientation.size(self.stored)
    }

    /// Why the stock worker would not see the picture that we decode.
    pub fn differs_from_stock(&self) -> Option<&'static str> {
        self.doubt
    }

    pub fn decode(&self) -> Result<Picture, ImageError> {
        let unreadable = |cause| ImageError::unreadable(self.format.name, cause);
        let rgb =
            (self.format.decode)(&self.bytes, self.stored, self.reading).map_err(unreadable)?;
        let Size { height, width } = self.stored;
        Ok(self.orientation.apply(Picture { height, width, rgb }))
    }
}
