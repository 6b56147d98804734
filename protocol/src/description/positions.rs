//! Rotary position embeddings (RoPE), and their kinds of scaling.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rope {
    pub theta: f64,
    pub scaling: RopeScaling,
    /// How many of a head's first dimensions rotate. The others pass unchanged.
    pub dimensions: usize,
    /// M-RoPE: for each rotating pair, which of a token's three positions it follows (time, row or
    /// column). Empty where a token has only one position.
    pub axes: Vec<u8>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum RopeScaling {
    None,
    Linear {
        factor: f64,
    },
    /// Linear scaling of the first `pairs`. The others have a frequency of 0.
    Proportional {
        factor: f64,
        pairs: usize,
    },
    Llama3 {
        factor: f64,
        low_freq_factor: f64,
        high_freq_factor: f64,
        original_positions: usize,
    },
    Yarn {
        factor: f64,
        /// The factor on cosines and sines, with the configuration's defaults already applied.
        attention_factor: f64,
        beta_fast: f64,
        beta_slow: f64,
        truncate: bool,
        original_positions: usize,
    },
    /// LongRoPE: each pair's period is stretched by its own factor, from the list that the job
    /// chooses.
    Long {
        short: Vec<f64>,
        long: Vec<f64>,
        attention_factor: f64,
        original_positions: usize,
    },
}
