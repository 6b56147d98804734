//! The mask of a prefill in which image tokens attend to their whole picture.

use std::ops::Range;

use crynux_protocol::description::Description;
use crynux_protocol::job::Job;
use tch::{Device, Kind, Tensor};

use crate::error::Result;

/// The positions of each run of image tokens in a prompt.
pub struct PictureRuns(Vec<Range<i64>>);

impl PictureRuns {
    /// `None` for a job without images.
    pub fn of(model: &Description, job: &Job) -> Option<Self> {
        let image_token = job.images.as_ref().and(model.vision.as_ref())?.image_token;
        let (mut runs, mut first) = (Vec::new(), 0);
        for run in job.prompt.chunk_by(|token, next| token == next) {
            let end = first + run.len() as i64;
            runs.extend((run[0] == image_token).then_some(first..end));
            first = end;
        }
        Some(Self(runs))
    }

    /// `[rows, 1, length, length]`. The window hides earlier tokens, even those of one's picture.
    pub fn mask(&self, device: Device, rows: i64, length: i64, window: i64) -> Result<Tensor> {
        let mut mask = Tensor::f_ones([length, length], (Kind::Bool, device))?.f_tril_(0)?;
        for Range { start, end } in self.0.iter().cloned() {
            let _ = mask.f_slice(0, start, end, 1)?.f_slice(1, start, end, 1)?.f_fill_(1)?;
        }
        Ok(mask.f_triu_(1 - window.min(length))?.f_expand([rows, 1, length, length], false)?)
    }
}
