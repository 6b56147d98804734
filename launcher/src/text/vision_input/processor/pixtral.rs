//! Mistral 3: an image keeps its shape, and a marker ends each row of its tokens.

use crate::text::vision_input::{ImageError, Size};

pub struct Rows {
    /// The side of one token's square, in pixels.
    pub cell: usize,
    /// A larger image is scaled down to fit this.
    pub max_size: Size,
    /// What follows a row, and what follows the last.
    pub row_end: String,
    pub image_end: String,
}

impl Rows {
    pub fn cells(&self, image: Size) -> Result<Size, ImageError> {
        let Size { height, width } = self.max_size;
        let excess = (image.height as f64 / height as f64).max(image.width as f64 / width as f64);
        let cells = |side: usize| ((side as f64 / excess.max(1.0)) as usize).div_ceil(self.cell);
        let cells = Size { height: cells(image.height), width: cells(image.width) };
        (cells.pixels() > 0)
            .then_some(cells)
            .ok_or(ImageError::AspectRatio(image, height.max(width)))
    }

    pub fn text(&self, cells: Size, token: &str) -> String {
        vec![token.repeat(cells.width); cells.height].join(&self.row_end) + &self.image_end
    }
}
