//! An image task as the ranks see it. The launcher tokenizes the prompts and computes each
//! denoising step's coefficients, so ranks know nothing of text or samplers.

use serde::{Deserialize, Serialize};

use crate::job::Token;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ImageJob {
    pub width: usize,
    pub height: usize,
    /// The number of images. They draw their noise in turn from one CPU generator, whichever rank
    /// generates them.
    pub images: usize,
    pub seed: u64,
    pub prompt: Conditioning,
    /// The negative prompt, under classifier-free guidance. It has as many chunks as `prompt`.
    pub negative: Option<Conditioning>,
    /// The guidance scale: the prediction is `negative + guidance * (positive - negative)`.
    pub guidance: f64,
    /// The scale of an image's initial noise.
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

/// A chunk's embedding is the weighted sum of its terms' encodings.
pub type Chunk = Vec<Term>;

/// One encoding and its weights. Each list has an entry for every position of the encoder.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Term {
    pub tokens: Vec<Token>,
    /// Which positions may be attended to. `None` gives the encoder no mask.
    pub mask: Option<Vec<bool>>,
    pub factors: Vec<f32>,
}

/// One denoising step: `next = kept * latents + Σ from_estimates[i] * estimate[i] + noise`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DenoiseStep {
    pub timestep: f64,
    /// The factor on the latents that the UNet is given.
    pub input_scale: f64,
    /// The step's *estimate* is `estimate[0] * latents + estimate[1] * prediction`.
    pub estimate: [f64; 2],
    /// Clamps the estimate.
    pub limit: Option<Clamp>,
    /// The coefficient of the current latents.
    pub kept: f64,
    /// The coefficients of the estimates: this step's first, then ever older ones.
    pub from_estimates: Vec<f64>,
    /// Noise is drawn whenever this is present, even with a factor of 0.
    pub noise: Option<Noise>,
}

/// A bound on an estimate.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Clamp {
    Clip(f64),
    /// Dynamic thresholding: the estimate is clipped to, and divided by, this quantile of its
    /// magnitudes, held between 1 and `most`.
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
