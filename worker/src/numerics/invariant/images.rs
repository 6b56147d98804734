//! A prompt's pictures: each is encoded when a chunk first reaches it, and its features take the
//! place of its image tokens.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use crynux_protocol::job::Job;
use crynux_protocol::step::PAGE_TOKENS;
use tch::Tensor;

use super::stage::Stage;
use crate::collective::Group;
use crate::error::{Error, Result};
use crate::nn::ImageFeatures;
use crate::vision::Tower;

pub struct PromptPictures {
    job: Arc<Job>,
    /// The pictures that no chunk has reached: each one's index, and the positions of its tokens.
    upcoming: VecDeque<(usize, Vec<usize>)>,
    encoded: Vec<ImageFeatures>,
}

impl PromptPictures {
    /// `None` if the job has no images, or the stage does not embed.
    pub fn of(stage: &Stage, job: &Arc<Job>) -> Result<Option<Self>> {
        let both = stage.model.vision.as_ref().zip(job.images.as_ref());
        let Some((vision, images)) = both.filter(|_| stage.shard.embeds) else { return Ok(None) };
        let positions = vision.positions_by_picture(&job.prompt, &images.pictures);
        let positions = positions.map_err(|mismatch| Error::fault(mismatch.to_string()))?;
        let upcoming = positions.into_iter().enumerate().collect();
        Ok(Some(Self { job: job.clone(), upcoming, encoded: Vec::new() }))
    }

    /// The features for a chunk. A picture that ends before the first chunk is never encoded.
    pub fn encode(
        &mut self,
        tower: &Tower,
        group: &Group,
        chunk: &Range<usize>,
    ) -> Result<PassImages<'_>> {
        let kept = self.encoded.len();
        while let Some((index, positions)) = self.upcoming.pop_front_if(|(_, it)| it[0] < chunk.end)
        {
            if let Some(images) =
                self.job.images.as_ref().filter(|_| reaches(&positions, chunk.start))
            {
                self.encoded.push(tower.encode_picture(group, images, index, positions)?);
            }
        }
        if self.encoded.len() > kept {
            // The plan has room for the tower's activations or for a chunk's, and not for both.
            tower.release_activations()?;
        }
        Ok(PassImages { features: &self.encoded, first: chunk.start })
    }

    /// What is still needed after a chunk. Any next one starts on the page in which this one ends.
    pub fn after(mut self, end: usize) -> Option<Self> {
        let next = if end < self.job.prompt.len() { end / PAGE_TOKENS * PAGE_TOKENS } else { end };
        self.encoded.retain(|features| reaches(&features.token_positions, next));
        (!self.encoded.is_empty() || !self.upcoming.is_empty()).then_some(self)
    }
}

fn reaches(token_positions: &[usize], position: usize) -> bool {
    token_positions.last().is_some_and(|&last| last >= position)
}

/// The features of some pictures, for a pass that starts at position `first`.
#[derive(Clone, Copy)]
pub struct PassImages<'a> {
    features: &'a [ImageFeatures],
    first: usize,
}

impl PassImages<'_> {
    pub fn replace_embeddings(&self, hidden: &Tensor) -> Result<()> {
        self.for_runs(
            hidden,
            |picture| Some(&picture.embeddings),
            |run, features| Ok(run.f_copy_(features)?),
        )
    }

    /// Adds a layer's DeepStack features. Each element is one rounded sum, so libtorch's threads
    /// cannot change it.
    pub fn add_after(&self, layer: usize, hidden: &Tensor) -> Result<()> {
        self.for_runs(
            hidden,
            |picture| picture.deepstack.get(layer),
            |run, features| Ok(run.f_add_(features).map(drop)?),
        )
    }

    /// Calls `apply` with each run of neighbouring image tokens in the pass, and their features.
    fn for_runs(
        &self,
        hidden: &Tensor,
        select: impl Fn(&ImageFeatures) -> Option<&Tensor>,
        apply: impl Fn(&mut Tensor, &Tensor) -> Result<()>,
    ) -> Result<()> {
        for picture in self.features {
            let (Some(features), token_positions) = (select(picture), &picture.token_positions)
            else {
                continue;
            };
            let [mut done, end] = [self.first, self.first + hidden.size2()?.0 as usize]
                .map(|position| token_positions.partition_point(|&offset| offset < position));
            for run in token_positions[done..end].chunk_by(|offset, next| offset + 1 == *next) {
                let mut tokens =
                    hidden.f_narrow(0, (run[0] - self.first) as i64, run.len() as i64)?;
                apply(&mut tokens, &features.f_narrow(0, done as i64, run.len() as i64)?)?;
                done += run.len();
            }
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
                let images = PassImages { features: std::slice::from_ref(&features), first };
                images.replace_embeddings(pass).unwrap();
                (0..2).for_each(|layer| images.add_after(layer, pass).unwrap());
            }
            assert!(hidden.equal(&column(&[9.0, 11.0, 22.0, 33.0, 9.0, 9.0, 44.0, 9.0])));
        }
    }
}
