//! The sizes that an image may have.

use std::fmt;
use std::str::FromStr;

const MAX_SIDE: usize = 4096;
pub const MAX_PIXELS: usize = 2048 * 2048;
/// diffusers refuses any other side, whatever the VAE.
const SIDE_MULTIPLE: usize = 8;

/// A width and a height that are within the limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ImageSize {
    width: usize,
    height: usize,
}

impl ImageSize {
    /// The error continues a sentence that names the option or field.
    pub fn new(width: i128, height: i128) -> Result<Self, String> {
        let side = |side: i128| {
            let side = usize::try_from(side).ok()?;
            ((1..=MAX_SIDE).contains(&side) && side.is_multiple_of(SIDE_MULTIPLE)).then_some(side)
        };
        match side(width).zip(side(height)) {
            Some((width, height)) if width * height <= MAX_PIXELS => Ok(Self { width, height }),
            Some(_) => Err(format!("must come to at most {MAX_PIXELS} pixels, as 2048x2048 does")),
            None => Err(format!(
                "must have sides that are multiples of {SIDE_MULTIPLE} up to {MAX_SIDE}"
            )),
        }
    }

    pub fn width(self) -> usize {
        self.width
    }

    pub fn height(self) -> usize {
        self.height
    }

    pub fn pixels(self) -> usize {
        self.width * self.height
    }
}

/// Stable Diffusion 1.x's size.
impl Default for ImageSize {
    fn default() -> Self {
        Self { width: 512, height: 512 }
    }
}

impl FromStr for ImageSize {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let side = |side: &str| side.trim().parse().ok();
        let sides = text.split_once(['x', 'X', '×']).and_then(|(w, h)| side(w).zip(side(h)));
        let (width, height) = sides.ok_or("must be a width and a height, such as 512x512")?;
        Self::new(width, height)
    }
}

impl fmt::Display for ImageSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}", self.width, self.height)
    }
}
