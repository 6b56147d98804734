//! What each kind of processor makes of an image: its pictures, and its text in the prompt.

use crynux_protocol::images::Picture;
use crynux_resize::{Filter, resize};

use super::gemma::{Markers, cells_within};
use super::grid::Grid;
use super::pixtral::Rows;
use super::tiles::Tiles;
use crate::text::vision_input::{ImageError, Size};

pub enum ImageLayout {
    Tiles(Tiles),
    Grid(Grid),
    /// Gemma 3's. The square has `side` pixels and `across` tokens a side.
    Square {
        side: usize,
        across: usize,
        markers: Markers,
    },
    /// Gemma 4's. A token is `cell` pixels wide.
    Budget {
        cell: usize,
        max_tokens: usize,
        markers: Markers,
    },
    Rows(Rows),
}

/// What an image expands to, which depends only on its size.
pub struct ImageExpansion {
    image: Size,
    /// How many pictures it gives. Each has this size, and these rows and columns of tokens.
    count: usize,
    size: Size,
    pub cells: Size,
}

impl ImageLayout {
    pub fn expansion(&self, image: Size) -> Result<ImageExpansion, ImageError> {
        let square = |side| Size { height: side, width: side };
        let whole = |cells: Size, cell: usize| {
            (1, Size { height: cells.height * cell, width: cells.width * cell }, cells)
        };
        let (count, size, cells) = match *self {
            Self::Tiles(ref tiles) => {
                (tiles.count(image), tiles.tile(), square(tiles.tokens.isqrt()))
            }
            Self::Grid(ref grid) => whole(grid.cells(image)?, grid.cell),
            Self::Square { side, across, .. } => (1, square(side), square(across)),
            Self::Budget { cell, max_tokens, .. } => {
                whole(cells_within(max_tokens, cell, image), cell)
            }
            Self::Rows(ref rows) => whole(rows.cells(image)?, rows.cell),
        };
        Ok(ImageExpansion { image, count, size, cells })
    }

    /// What a chat template writes for an image. `token` is the image token's text.
    pub fn placeholder<'a>(&'a self, token: &'a str) -> &'a str {
        match self {
            Self::Square { markers, .. } => &markers.begin,
            _ => token,
        }
    }

    /// What replaces an image's placeholder.
    pub fn text(&self, expansion: &ImageExpansion, token: &str) -> String {
        let tokens = || token.repeat(expansion.tokens());
        let marked = |Markers { begin, end }: &Markers| format!("{begin}{}{end}", tokens());
        match self {
            Self::Tiles(tiles) => tiles.text(expansion.image, token),
            Self::Grid(_) => tokens(),
            Self::Square { markers, .. } => format!("\n\n{}\n\n", marked(markers)),
            Self::Budget { markers, .. } => marked(markers),
            Self::Rows(rows) => rows.text(expansion.cells, token),
        }
    }

    pub fn pictures(&self, image: Picture, filter: Filter) -> Result<Vec<Picture>, ImageError> {
        if let Self::Tiles(tiles) = self {
            return Ok(tiles.pictures(image, filter));
        }
        let size = self.expansion(Size { height: image.height, width: image.width })?.size;
        Ok(vec![resize(image, size, filter)])
    }
}

impl ImageExpansion {
    pub fn tokens(&self) -> usize {
        self.count * self.cells.pixels()
    }

    pub fn pixels(&self) -> usize {
        self.count.saturating_mul(self.size.pixels())
    }

    /// With their sizes but no pixels.
    pub fn pictures(&self) -> Vec<Picture> {
        vec![Picture::size_only(self.size.height, self.size.width); self.count]
    }
}
