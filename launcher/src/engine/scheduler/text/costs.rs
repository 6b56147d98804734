//! How long a pass of a prompt takes. It is estimated from the arithmetic, in the time that one
//! token takes at the start of a prompt.

use crynux_protocol::description::Description;

/// Attention's kernel runs at a lower rate than the matmuls do.
const ATTENTION_WEIGHT: f64 = 4.0 / 3.0;

/// In the default, every token takes the same time.
#[derive(Clone, Copy, Debug, Default)]
pub struct Costs {
    /// What each earlier position adds to a token. Sliding windows and linear attention add nothing.
    pub per_position: f64,
    /// The vision tower's matmuls for one image token.
    pub per_image_token: f64,
    /// Its attention for two tokens of one picture.
    pub per_image_pair: f64,
}

impl Costs {
    pub fn of(model: &Description) -> Self {
        let tensors = model.tensors_with(0..model.layers.len());
        let in_layers = tensors.iter().filter(|tensor| tensor.id.layer.is_some());
        let active = in_layers.map(|tensor| {
            let weights = tensor.shape.iter().product::<usize>();
            let experts = model.experts_of(tensor.id);
            experts.map_or(weights, |experts| weights * experts.active / experts.count)
        });
        let per_token = active.sum::<usize>() as f64;
        let full = model.attentions().filter(|it| it.window.is_none());
        let attention: usize = full.map(|it| 2 * it.heads * it.head_dim).sum();
        let [matmuls, pairs] = model.vision.as_ref().map_or([0; 2], |tower| {
            let (patches, width) = (tower.merge * tower.merge, tower.depth * tower.hidden);
            [
                patches * width * (4 * tower.hidden + 2 * tower.intermediate),
                patches * patches * 2 * width,
            ]
        });
        Self {
            per_position: ATTENTION_WEIGHT * attention as f64 / per_token,
            per_image_token: matmuls as f64 / per_token,
            per_image_pair: ATTENTION_WEIGHT * pairs as f64 / per_token,
        }
    }

    pub fn tokens(&self, position: usize, count: usize) -> usize {
        count + (self.per_position * (position * count) as f64) as usize
    }

    /// Encoding a picture of this many tokens.
    pub fn picture(&self, tokens: usize) -> usize {
        (tokens as f64 * (self.per_image_token + self.per_image_pair * tokens as f64)) as usize
    }
}
