//! A prompt's pictures: each is encoded when a chunk first reaches it, and its features take the
//! place of its image tokens.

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
    /// The positions of each picture's tokens.
    token_positions: Vec<Vec<usize>>,
    /// How many pictures a chunk has reached.
    reached: usize,
    encoded: Vec<ImageFeatures>,
}

impl PromptPictures {
    /// `None` if the job has no images.
    pub fn of(stage: &Stage, job: &Arc<Job>) -> Result<Option<Self>> {
        let both = stage.model.vision.as_ref().zip(job.images.as_ref());
        let Some((vision, images)) = both else { return Ok(None) };
        let positions = vision.positions_by_picture(&job.prompt, &images.pictures);
        let token_positions = positions.map_err(|mismatch| Error::fault(mismatch.to_string()))?;
        Ok(Some(Self { job: job.clone(), token_positions, reached: 0, encoded: Vec::new() }))
    }

    /// The features for a chunk, on a rank that has the tower. A picture that ends before the first
    /// chunk is never encoded.
    pub fn encode(
        &mut self,
        tower: Option<&Tower>,
        group: &Group,
        chunk: &Range<usize>,
    ) -> Result<PassImages<'_>> {
        if let Some((tower, images)) = tower.zip(self.job.images.as_ref()) {
            let (kept, all) = (self.encoded.len(), &self.token_positions);
            let reached = all.partition_point(|positions| positions[0] < chunk.end);
            for index in (self.reached..reached).filter(|&it| reaches(&all[it], chunk.start)) {
                self.encoded.push(tower.encode_picture(
                    group,
                    images,
                    index,
                    all[index].clone(),
                )?);
            }
            self.reached = reached;
            if self.encoded.len() > kept {
                // The plan has room for the tower's activations or for a chunk's, and not for both.
                tower.release_activations()?;
            }
        }
        let (features, token_positions) = (&self.encoded, &self.token_positions);
        Ok(PassImages { features, token_positions, first: chunk.start })
    }

    /// What is still needed after a chunk. The next starts on the page in which this one ends.
    pub fn after(mut self, end: usize) -> Option<Self> {
        let next = end / PAGE_TOKENS * PAGE_TOKENS;
        self.encoded.retain(|features| reaches(&features.token_positions, next));
        let has_more = self.token_positions.last().is_some_and(|last| reaches(last, next));
        (has_more && end < self.job.prompt.len()).then_some(self)
    }
}

fn reaches(token_positions: &[usize], position: usize) -> bool {
    token_positions.last().is_some_and(|&last| last >= position)
}

/// A prompt's pictures and the features of some, for a pass that starts at position `first`.
#[derive(Clone, Copy)]
pub struct PassImages<'a> {
    features: &'a [ImageFeatures],
    token_positions: &'a [Vec<usize>],
    first: usize,
}

impl PassImages<'_> {
    /// For a layer that sees whole pictures, the last position that each of the pass's tokens
    /// attends to: the last of its picture, or else its own. The launcher never ends a chunk within
    /// such a picture, though one may start there.
    pub fn last_visible(&self, tokens: usize) -> Vec<i32> {
        let last_visible = |position: usize| {
            let index = self.token_positions.partition_point(|it| !reaches(it, position));
            let picture = self.token_positions.get(index).filter(|it| it[0] <= position);
            picture.map_or(position, |picture| picture[picture.len() - 1]) as i32
        };
        (self.first..self.first + tokens).map(last_visible).collect()
    }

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
                let features = std::slice::from_ref(&features);
                let images = PassImages { features, token_positions: &[], first };
                images.replace_embeddings(pass).unwrap();
                (0..2).for_each(|layer| images.add_after(layer, pass).unwrap());
            }
            assert!(hidden.equal(&column(&[9.0, 11.0, 22.0, 33.0, 9.0, 9.0, 44.0, 9.0])));
        }
    }

    #[test]
    fn an_image_token_sees_to_the_end_of_its_own_picture() {
        let token_positions = &[vec![1, 2, 3], vec![5, 6]];
        let images = PassImages { features: &[], token_positions, first: 2 };
        assert_eq!(images.last_visible(7), [3, 3, 4, 6, 6, 7, 8]);
    }
}
