//! Qwen2.5-VL, Qwen3-VL and Qwen3.5: an image keeps its shape, as a grid with a token in each cell.

use crynux_protocol::images::MropePositions;
use crynux_protocol::job::Token;

use crate::text::vision_input::{ImageError, Size};

const MAX_ASPECT_RATIO: usize = 200;

pub struct Grid {
    /// The side of one token's square, in pixels.
    pub cell: usize,
    pub min_pixels: usize,
    pub max_pixels: usize,
}

impl Grid {
    /// The rows and columns of cells, as transformers' `smart_resize` chooses them.
    pub fn cells(&self, image: Size) -> Result<Size, ImageError> {
        if image.height.max(image.width) > MAX_ASPECT_RATIO * image.height.min(image.width) {
            return Err(ImageError::AspectRatio(image, MAX_ASPECT_RATIO));
        }
        let (cell, pixels) = (self.cell as f64, image.pixels() as f64);
        let each = |cells: &dyn Fn(f64) -> f64| Size {
            height: cells(image.height as f64) as usize,
            width: cells(image.width as f64) as usize,
        };
        let nearest = each(&|side| (side / cell).round_ties_even());
        Ok(match self.resized(nearest).pixels() {
            kept if kept > self.max_pixels => {
                let downscale = (pixels / self.max_pixels as f64).sqrt();
                each(&|side| (side / downscale / cell).floor().max(1.0))
            }
            kept if kept < self.min_pixels => {
                let upscale = (self.min_pixels as f64 / pixels).sqrt();
                each(&|side| (side * upscale / cell).ceil())
            }
            _ => nearest,
        })
    }

    fn resized(&self, cells: Size) -> Size {
        Size { height: cells.height * self.cell, width: cells.width * self.cell }
    }
}

/// The M-RoPE positions. Text advances on all axes. An image has one temporal position, and
/// advances by the number of cells on its longer side. `None` unless each image is one run of
/// tokens, with text after it.
pub fn mrope_positions(
    prompt: &[Token],
    image_token: Token,
    grids: &[Size],
) -> Option<MropePositions> {
    let (mut positions, mut next, mut grids) = (Vec::with_capacity(prompt.len()), 0, grids.iter());
    for run in prompt.chunk_by(|&left, &right| left == image_token && right == image_token) {
        if run[0] != image_token {
            positions.push([next; 3]);
            next += 1;
            continue;
        }
        let grid = grids.next().filter(|grid| grid.pixels() == run.len())?;
        let (rows, columns) = (grid.height as u32, grid.width as u32);
        positions
            .extend((0..rows * columns).map(|at| [next, next + at / columns, next + at % columns]));
        next += rows.max(columns);
    }
    (prompt.last() != Some(&image_token)).then_some(MropePositions { prompt: positions, next })
}
