//! Checks a job's pictures against the vision tower and the prompt's image tokens.

use std::ops::Range;

use super::{TowerKind, Vision};
use crate::images::{MAX_JOB_PIXELS, Picture};
use crate::job::Token;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ImageMismatch {
    #[error("a vision tower with tokens of {token} pixels cannot take a {width}×{height} picture")]
    Size { token: usize, height: usize, width: usize },
    #[error("the resized images have {0} pixels, which is over the limit of {MAX_JOB_PIXELS}")]
    Pixels(usize),
    #[error("the prompt has {tokens} image tokens, and its images make {embeddings} embeddings")]
    Count { tokens: usize, embeddings: usize },
    #[error("this model needs each image's tokens in one run, with text between two images")]
    Runs,
}

impl Vision {
    /// Where the prompt's image tokens are, if the pictures make exactly that many embeddings.
    pub fn image_token_positions(
        &self,
        prompt: &[Token],
        pictures: &[Picture],
    ) -> Result<Vec<usize>, ImageMismatch> {
        let pixels = pictures.iter().map(|picture| picture.height * picture.width).sum();
        if pixels > MAX_JOB_PIXELS {
            return Err(ImageMismatch::Pixels(pixels));
        }
        let (token, mut embeddings) = (self.merge * self.patch, 0);
        for picture @ &Picture { height, width, .. } in pictures {
            let has_whole_tokens = height.is_multiple_of(token) && width.is_multiple_of(token);
            let fits = match self.design {
                TowerKind::Tiled { .. } => {
                    [height, width] == [pictures[0].height; 2] && height % token < self.patch
                }
                TowerKind::Siglip { side } => {
                    [height, width] == [pictures[0].height; 2] && height / self.patch == side
                }
                TowerKind::Gemma4(tower) => {
                    has_whole_tokens
                        && self.tokens_of(picture) <= tower.max_tokens
                        && height.max(width) / self.patch <= tower.positions
                }
                _ => has_whole_tokens,
            };
            if !fits || height.min(width) < token {
                return Err(ImageMismatch::Size { token, height, width });
            }
            embeddings += self.tokens_of(picture);
        }
        let runs = self.image_token_runs(prompt);
        let positions = Vec::from_iter(runs.iter().cloned().flatten());
        if positions.len() != embeddings || embeddings == 0 {
            return Err(ImageMismatch::Count { tokens: positions.len(), embeddings });
        }
        // Gemma's masks take each run of image tokens for one picture.
        let lengths = runs.iter().map(Range::len);
        if matches!(self.design, TowerKind::Siglip { .. } | TowerKind::Gemma4(_))
            && !lengths.eq(pictures.iter().map(|picture| self.tokens_of(picture)))
        {
            return Err(ImageMismatch::Runs);
        }
        Ok(positions)
    }

    /// The same positions, picture by picture.
    pub fn positions_by_picture(
        &self,
        prompt: &[Token],
        pictures: &[Picture],
    ) -> Result<Vec<Vec<usize>>, ImageMismatch> {
        let mut positions = self.image_token_positions(prompt, pictures)?.into_iter();
        let of_picture = |picture| positions.by_ref().take(self.tokens_of(picture)).collect();
        Ok(pictures.iter().map(of_picture).collect())
    }

    /// The positions of each run of neighbouring image tokens.
    pub fn image_token_runs(&self, tokens: &[Token]) -> Vec<Range<usize>> {
        let (mut runs, mut start) = (Vec::new(), 0);
        for run in tokens.chunk_by(|token, next| token == next) {
            let end = start + run.len();
            runs.extend((run[0] == self.image_token).then_some(start..end));
            start = end;
        }
        runs
    }

    fn tokens_of(&self, picture: &Picture) -> usize {
        let token = self.merge * self.patch;
        (picture.height / token) * (picture.width / token)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::description::{Activation, Norm, NormKind};

    fn image_token_positions(
        design: TowerKind,
        prompt: &[u32],
        sizes: &[[usize; 2]],
    ) -> Result<Vec<usize>, ImageMismatch> {
        let vision = Vision {
            image_token: 9,
            patch: 3,
            merge: 2,
            frames: 1,
            depth: 1,
            hidden: 8,
            intermediate: 8,
            heads: 1,
            attention_scale: 1.0,
            norm: Norm { kind: NormKind::Layer, epsilon: 1e-6 },
            activation: Activation::Gelu,
            output: 8,
            design,
        };
        let picture = |&[height, width]: &[usize; 2]| Picture::size_only(height, width);
        vision.image_token_positions(prompt, &sizes.iter().map(picture).collect::<Vec<_>>())
    }

    #[test]
    fn pictures_must_fill_the_image_tokens_exactly() {
        let interpolated = || TowerKind::Interpolated { side: 2, deep: Vec::new() };
        assert_eq!(
            image_token_positions(interpolated(), &[9, 9, 1, 9], &[[6, 12], [6, 6]]).unwrap(),
            [0, 1, 3]
        );
        let error =
            image_token_positions(interpolated(), &[9, 1], &[[6, 12]]).unwrap_err().to_string();
        assert!(error.contains("1 image tokens, and its images make 2"), "{error}");
        assert!(image_token_positions(interpolated(), &[9], &[[6, 8]]).is_err());
        assert_eq!(
            image_token_positions(interpolated(), &[9], &[[6000; 2]; 2]),
            Err(ImageMismatch::Pixels(72_000_000))
        );

        let tiled = || TowerKind::Tiled { side: 2 };
        assert_eq!(image_token_positions(tiled(), &[1, 9, 9], &[[8, 8], [8, 8]]).unwrap(), [1, 2]);
        assert!(image_token_positions(tiled(), &[9, 9], &[[8, 8], [6, 6]]).is_err());
        assert!(image_token_positions(tiled(), &[9], &[[9, 9]]).is_err());
    }

    #[test]
    fn each_of_gemmas_pictures_is_a_run_of_its_own() {
        let positions = |prompt: &[u32], size| {
            image_token_positions(TowerKind::Siglip { side: 2 }, prompt, &[[size; 2]; 2])
        };
        assert_eq!(positions(&[9, 1, 9], 8), Ok(vec![0, 2]));
        assert_eq!(positions(&[9, 9, 1], 8), Err(ImageMismatch::Runs));
        assert!(matches!(positions(&[9, 1, 9], 9), Err(ImageMismatch::Size { .. })));
    }
}
