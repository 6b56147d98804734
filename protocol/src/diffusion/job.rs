//! An image task with no text and no named scheduler: the launcher has reduced both to linear sums.

use serde::{Deserialize, Serialize};

use crate::job::Token;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ImageJob {
    pub width: usize,
    pub height: usize,
    /// They draw their noise one after another from one CPU generator, whoever paints them.
    pub images: usize,
    pub seed: u64,
    pub prompt: Conditioning,
    /// With guidance, the other prompt. It has as many chunks as the first.
    pub negative: Option<Conditioning>,
    /// The prediction is the negative one, plus this times the way from it to the other.
    pub guidance: f64,
    /// The factor on an image's first noise.
    pub initial_sigma: f64,
    pub steps: Vec<DenoiseStep>,
    pub checks_safety: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Conditioning {
    /// For each text encoder, its chunks. Chunks are joined end to end, and encoders side by side.
    pub encoders: Vec<Vec<Chunk>>,
    /// What the last encoder pools, in a pipeline that takes a pooled embedding.
    pub pooled: Option<Vec<Token>>,
}

/// The sum of some encodings.
pub type Chunk = Vec<Term>;

/// Each list has an entry for every position of the encoder.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Term {
    pub tokens: Vec<Token>,
    /// Which positions may be attended to. `None` gives the encoder no mask.
    pub mask: Option<Vec<bool>>,
    pub factors: Vec<f32>,
}

/// One step of a scheduler.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DenoiseStep {
    pub timestep: f64,
    /// The factor on the latents that the UNet is given.
    pub input_scale: f64,
    /// The step's *estimate* is the latents times the first, plus the prediction times the second.
    pub estimate: [f64; 2],
    pub limit: Option<Clamp>,
    /// The next latents are the latents times this,
    pub kept: f64,
    /// plus the estimates times these, this step's first and then ever older ones,
    pub from_estimates: Vec<f64>,
    /// plus this. Noise is drawn whenever it is present, even with a factor of 0.
    pub noise: Option<Noise>,
}

/// A bound on an estimate.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Clamp {
    Clip(f64),
    /// Clipped to, and divided by, this quantile of its magnitudes, held between 1 and `most`.
    Threshold {
        quantile: f64,
        most: f64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Noise {
    pub factor: f64,
    /// Whether it is drawn in float32, and not in the pipeline's dtype.
    pub is_float32: bool,
}
