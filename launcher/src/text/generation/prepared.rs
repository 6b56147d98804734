//! A job with what stays in the launcher: its image files, its stop strings and its grammar.

use std::sync::Arc;

use crynux_protocol::images::VisionInput;
use crynux_protocol::job::{Job, Token};

use super::{GenerationDefaults, GenerationError, SamplingParams, StopCriteria, build_job};
use crate::engine::Request;
use crate::text::grammar::Grammar;
use crate::text::vision_input::{PendingImages, PromptError};

pub struct TokenizedPrompt {
    pub tokens: Vec<Token>,
    /// The images' sizes and positions, and their files, which are not decoded yet.
    pub images: Option<(VisionInput, PendingImages)>,
}

impl From<Vec<Token>> for TokenizedPrompt {
    fn from(tokens: Vec<Token>) -> Self {
        Self { tokens, images: None }
    }
}

#[derive(Clone, Debug)]
pub struct PreparedJob {
    pub job: Job,
    pub stop_criteria: Option<StopCriteria>,
    /// Constrains every row's answer.
    pub grammar: Option<Grammar>,
    /// Set while the job has only the sizes of its images.
    pending_images: Option<Arc<PendingImages>>,
}

impl PreparedJob {
    /// See [`build_job`].
    pub fn new(
        prompt: TokenizedPrompt,
        params: &SamplingParams,
        defaults: &GenerationDefaults,
        fallback_pad: Option<Token>,
    ) -> Result<Self, GenerationError> {
        let (images, pending_images) = prompt.images.unzip();
        let job = Job { images, ..build_job(params, defaults, prompt.tokens, fallback_pad)? };
        Ok(Self {
            job,
            stop_criteria: None,
            grammar: None,
            pending_images: pending_images.map(Arc::new),
        })
    }

    /// Decodes the images now, for a job that runs at once.
    pub fn decode_images(&mut self) -> Result<(), PromptError> {
        if let (Some(pending), Some(images)) = (self.pending_images.take(), &mut self.job.images) {
            images.pictures = pending.decode()?;
        }
        Ok(())
    }

    /// Finds a damaged image in a job that may wait. Its images stay encoded until its turn.
    pub fn check_images(&self) -> Result<(), PromptError> {
        self.pending_images.iter().try_for_each(|pending| pending.check())
    }

    /// What the engine needs. The images and the grammar move into it, so this is called once.
    pub fn take_request(&mut self) -> Request {
        let stop_condition = self.stop_criteria.as_ref().map(|it| it.stop_condition(&self.job));
        let pictures = self.pending_images.take().map(PendingImages::into_source);
        let grammar = self.grammar.take().map(|grammar| grammar.matcher(&self.job.eos_tokens));
        let kept = self.job.without_pixels();
        Request {
            stop_condition,
            grammar,
            pictures,
            ..std::mem::replace(&mut self.job, kept).into()
        }
    }
}
