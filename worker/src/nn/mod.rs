//! Building blocks that the decoder, the numerics and the vision tower share.

mod image_features;
mod ops;
mod rope;

pub use image_features::Features;
pub use ops::{Affine, activate, gate_halves, mean_square, normalize, project};
pub use rope::Frequencies;
