//! Building blocks that the decoder, the numerics and the vision tower share.

mod image_features;
mod linear;
mod ops;
mod rope;
mod tensors;

pub use image_features::ImageFeatures;
pub use linear::{Linear, Quantizer};
pub use ops::{
    WeightAndBias, activate, gate, gate_halves, mean_square, normalize, project, unit_rms,
};
pub use rope::RopeFrequencies;
pub use tensors::{copy_of, stack};
