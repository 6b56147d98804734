//! The order in which patches pass through the tower, and which of them see each other.
//!
//! In Qwen's towers the patches of a token are neighbours, and tokens go row by row, within each
//! window if there are windows. In the others patches go row by row.

use std::iter::repeat;

use crynux_protocol::description::{TowerKind, Vision};
use crynux_protocol::images::Picture;

pub struct PatchLayout {
    /// Each picture's rows and columns of patches.
    pub grids: Vec<[usize; 2]>,
    /// The side of the squares whose patches are neighbours.
    merge: usize,
    pub windows: Option<Windows>,
    /// How many patches each picture is padded to.
    pub padded_length: Option<usize>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Windows {
    /// The tokens of all pictures, window by window.
    pub order: Vec<i64>,
    /// How many patches each window has.
    pub lengths: Vec<i64>,
}

impl PatchLayout {
    /// A batch is padded as in transformers.
    pub fn new(vision: &Vision, pictures: &[&Picture], is_batched: bool) -> Self {
        let grids: Vec<_> = pictures.iter().map(|picture| vision.grid(picture)).collect();
        let windows = match vision.design {
            TowerKind::Windowed { window, .. } => Some(Windows::new(&grids, vision.merge, window)),
            _ => None,
        };
        let (merge, padded_length) = match vision.design {
            TowerKind::Windowed { .. } | TowerKind::Interpolated { .. } => (vision.merge, None),
            TowerKind::Gemma4(tower) if is_batched => {
                (1, Some(tower.max_tokens * vision.merge * vision.merge))
            }
            _ => (1, None),
        };
        Self { grids, merge, windows, padded_length }
    }

    /// The row and column of every picture's patches. Both are -1 for padding.
    pub fn all_coordinates(&self) -> impl Iterator<Item = [i64; 2]> {
        self.grids.iter().flat_map(|&grid @ [rows, columns]| {
            let padded = self.coordinates(grid).chain(repeat([-1; 2]));
            padded.take(self.padded_length.unwrap_or(rows * columns))
        })
    }

    /// How many patches each picture has, without padding.
    pub fn lengths(&self) -> Vec<i64> {
        self.grids.iter().map(|[rows, columns]| (rows * columns) as i64).collect()
    }

    /// The row and column of each patch of a picture, token by token.
    pub fn coordinates(&self, [rows, columns]: [usize; 2]) -> impl Iterator<Item = [i64; 2]> {
        let merge = self.merge;
        (0..rows * columns).map(move |patch| {
            let (token, within) = (patch / (merge * merge), patch % (merge * merge));
            let (row, column) = (token / (columns / merge), token % (columns / merge));
            [row * merge + within / merge, column * merge + within % merge].map(|at| at as i64)
        })
    }
}

impl Windows {
    /// Windows at a picture's right and lower edges may be smaller than `side` tokens.
    fn new(grids: &[[usize; 2]], merge: usize, side: usize) -> Self {
        let mut windows = Self::default();
        for grid in grids {
            let (first, [rows, columns]) = (windows.order.len(), grid.map(|size| size / merge));
            let spans =
                |size: usize| (0..size).step_by(side).map(move |at| at..size.min(at + side));
            for down in spans(rows) {
                for across in spans(columns) {
                    windows.lengths.push((down.len() * across.len() * merge * merge) as i64);
                    for row in down.clone() {
                        let token = |column| (first + row * columns + column) as i64;
                        windows.order.extend(across.clone().map(token));
                    }
                }
            }
        }
        windows
    }
}
