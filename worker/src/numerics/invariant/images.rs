//! Puts a vision tower's features in place of a prompt's image tokens.

use tch::Tensor;

use crate::error::Result;
use crate::nn::ImageFeatures;

/// A prompt's features, for a pass that starts at position `first`.
#[derive(Clone, Copy)]
pub struct PassImages<'a> {
    pub features: &'a ImageFeatures,
    pub first: usize,
}

impl PassImages<'_> {
    pub fn replace_embeddings(&self, hidden: &Tensor) -> Result<()> {
        self.for_runs(hidden, &self.features.embeddings, |run, features| Ok(run.f_copy_(features)?))
    }

    /// Adds a layer's DeepStack features. Each element is one rounded sum, so libtorch's threads
    /// cannot change it.
    pub fn add_after(&self, layer: usize, hidden: &Tensor) -> Result<()> {
        let Some(deepstack) = self.features.deepstack.get(layer) else { return Ok(()) };
        self.for_runs(hidden, deepstack, |run, features| Ok(run.f_add_(features).map(drop)?))
    }

    /// Calls `apply` with each run of neighbouring image tokens in the pass, and their features.
    fn for_runs(
        &self,
        hidden: &Tensor,
        features: &Tensor,
        apply: impl Fn(&mut Tensor, &Tensor) -> Result<()>,
    ) -> Result<()> {
        let token_positions = &self.features.token_positions;
        let [mut done, end] = [self.first, self.first + hidden.size2()?.0 as usize]
            .map(|position| token_positions.partition_point(|&offset| offset < position));
        for run in token_positions[done..end].chunk_by(|offset, next| offset + 1 == *next) {
            let mut tokens = hidden.f_narrow(0, (run[0] - self.first) as i64, run.len() as i64)?;
            apply(&mut tokens, &features.f_narrow(0, done as i64, run.len() as i64)?)?;
            done += run.len();
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn features_reach_their_tokens_however_a_prompt_is_chunked() {
        let column = |values: &[f32]| Tensor::from_slice(values).view([-1, 1]);
        let features = ImageFeatures {
            token_positions: vec![1, 2, 3, 6],
            embeddings: column(&[1.0, 2.0, 3.0, 4.0]),
            deepstack: vec![column(&[10.0, 20.0, 30.0, 40.0])],
        };
        for pass_tokens in 1..=8 {
            let hidden = column(&[9.0; 8]);
            for (pass, first) in
                hidden.split(pass_tokens, 0).iter().zip((0..).step_by(pass_tokens as usize))
            {
                let images = PassImages { features: &features, first };
                images.replace_embeddings(pass).unwrap();
                (0..2).for_each(|layer| images.add_after(layer, pass).unwrap());
            }
            assert!(hidden.equal(&column(&[9.0, 11.0, 22.0, 33.0, 9.0, 9.0, 44.0, 9.0])));
        }
    }
}
