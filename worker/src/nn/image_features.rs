//! What the vision tower hands to the decoder.

use tch::Tensor;

/// A vision tower's features for one picture, or under `reference` for all of a job's. Each matrix
/// is `[rows × token_positions, hidden]`, on the device and in the model's dtype. `rows` is the
/// job's under `reference`, where transformers repeats the images too, and otherwise 1.
pub struct ImageFeatures {
    /// Where the image tokens are in the prompt, in ascending order.
    pub token_positions: Vec<usize>,
    /// These replace those tokens' embeddings.
    pub embeddings: Tensor,
    /// DeepStack features: the first is added at those tokens after the first layer, and so on.
    pub deepstack: Vec<Tensor>,
}
