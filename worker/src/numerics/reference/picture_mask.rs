//! The mask of a prefill in which image tokens attend to their whole picture.

use std::ops::Range;

use crynux_protocol::description::Description;
use crynux_protocol::job::Job;
use tch::{Device, Kind, Tensor};

use crate::error::Result;

/// The positions of each run of image tokens in a prompt.
pub struct PictureRuns(Vec<Range<usize>>);

impl PictureRuns {
    /// `None` for a job without images.
    pub fn of(model: &Description, job: &Job) -> Option<Self> {
        let vision = job.images.as_ref().and(model.vision.as_ref())?;
        Some(Self(vision.image_token_runs(&job.prompt)))
    }

    /// `[rows, 1, length, length]`. The window hides earlier tokens, even those of one's picture.
    pub fn mask(&self, device: Device, rows: i64, length: i64, window: i64) -> Result<Tensor> {
        let mut mask = Tensor::f_ones([length, length], (Kind::Bool, device))?.f_tril_(0)?;
        for [start, end] in self.0.iter().map(|run| [run.start as i64, run.end as i64]) {
            let _ = mask.f_slice(0, start, end, 1)?.f_slice(1, start, end, 1)?.f_fill_(1)?;
        }
        Ok(mask.f_triu_(1 - window.min(length))?.f_expand([rows, 1, length, length], false)?)
    }
}
