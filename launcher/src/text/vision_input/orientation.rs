//! Reads the EXIF orientation, and turns a stored image upright.

use crynux_protocol::images::Picture;

use super::Size;

const TAG: u32 = 0x0112;
const SHORT: u32 = 3;
const LONG: u32 = 4;
const ENTRY_BYTES: usize = 12;

/// The flips apply to the stored image, before it is transposed.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Orientation {
    flips_rows: bool,
    flips_columns: bool,
    transposes: bool,
}

impl Orientation {
    /// `None` if the block is damaged or does not say.
    pub fn of_exif(exif: &[u8]) -> Option<Self> {
        let tiff = exif.strip_prefix(b"Exif\0\0").unwrap_or(exif);
        let is_big_endian = match tiff.get(..4)? {
            b"MM\0*" => true,
            b"II*\0" => false,
            _ => return None,
        };
        let number = |at: usize, length: usize| {
            let digits = tiff.get(at..at + length)?.iter();
            let push = |number: u32, &digit: &u8| number << 8 | u32::from(digit);
            Some(if is_big_endian { digits.fold(0, push) } else { digits.rfold(0, push) })
        };
        let table = number(4, 4)? as usize;
        let mut entries = (0..number(table, 2)? as usize).map(|it| table + 2 + it * ENTRY_BYTES);
        let entry = entries.rfind(|&entry| number(entry, 2) == Some(TAG))?;
        let value = match number(entry + 2, 2)? {
            SHORT => number(entry + 8, 2)?,
            LONG => number(entry + 8, 4)?,
            _ => return None,
        };
        Some(Self {
            flips_rows: matches!(value, 3 | 4 | 6 | 7),
            flips_columns: matches!(value, 2 | 3 | 7 | 8),
            transposes: matches!(value, 5..=8),
        })
    }

    pub fn size(self, stored: Size) -> Size {
        if self.transposes { Size { height: stored.width, width: stored.height } } else { stored }
    }

    pub fn apply(self, stored: Picture) -> Picture {
        if self == Self::default() {
            return stored;
        }
        let Size { height, width } = self.size(Size { height: stored.height, width: stored.width });
        let (pixels, mut rgb) =
            (stored.rgb.as_chunks::<3>().0, Vec::with_capacity(stored.rgb.len()));
        for (y, x) in (0..height).flat_map(|y| (0..width).map(move |x| (y, x))) {
            let (row, column) = if self.transposes { (x, y) } else { (y, x) };
            let row = if self.flips_rows { stored.height - 1 - row } else { row };
            let column = if self.flips_columns { stored.width - 1 - column } else { column };
            rgb.extend(pixels[row * stored.width + column]);
        }
        Picture { height, width, rgb }
    }
}
