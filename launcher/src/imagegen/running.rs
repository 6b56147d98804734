//! An image task on the engine, and the images that it gives.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use crynux_protocol::diffusion::{Image, ImageJob, Pipeline};

use crate::engine::{Completion, Engine, EngineError, Model, Task, TaskEvent};
use crate::imagegen::encode_png;
use crate::util::atomic_file::write_together;

/// Dropping it cancels the task.
pub struct RunningImageTask {
    task: Task,
    width: usize,
    height: usize,
    /// Denoising steps, over all its images.
    pub total_steps: usize,
}

pub struct GeneratedImages {
    pub completion: Completion,
    width: usize,
    height: usize,
}

impl RunningImageTask {
    pub(super) fn start(
        engine: &Engine,
        model: &Arc<Model<Pipeline>>,
        job: ImageJob,
    ) -> Result<Self, EngineError> {
        let (width, height, total_steps) = (job.width, job.height, job.images * job.steps.len());
        Ok(Self { task: engine.submit_image(model, job)?, width, height, total_steps })
    }

    /// Blocks until the task ends, and tells `progress` how many steps have been taken.
    pub fn finish(
        mut self,
        mut progress: impl FnMut(usize),
    ) -> Result<GeneratedImages, EngineError> {
        loop {
            match self.task.next_event() {
                TaskEvent::Denoised(steps) => progress(steps),
                TaskEvent::Ended(outcome) => return outcome.map(|done| self.images(done)),
                _ => {}
            }
        }
    }

    /// [`Self::finish`] for async code.
    pub async fn finish_async(mut self) -> Result<GeneratedImages, EngineError> {
        loop {
            let event = std::future::poll_fn(|context| self.task.poll_event(context)).await;
            if let TaskEvent::Ended(outcome) = event {
                return outcome.map(|done| self.images(done));
            }
        }
    }

    fn images(&self, completion: Completion) -> GeneratedImages {
        GeneratedImages { completion, width: self.width, height: self.height }
    }
}

impl GeneratedImages {
    /// The images that the safety checker has turned black.
    pub fn flagged(&self) -> impl Iterator<Item = usize> {
        self.completion.images.iter().filter(|image| image.is_flagged()).map(|image| image.index)
    }

    pub fn pngs(&self) -> Vec<Vec<u8>> {
        self.completion.images.iter().map(|image| self.png(image)).collect()
    }

    /// Writes all of them or none, each to the path for its index, and returns those paths.
    pub fn write(&self, path: impl Fn(usize) -> PathBuf) -> io::Result<Vec<PathBuf>> {
        let files: Vec<_> = (0..).map(path).zip(self.pngs()).collect();
        write_together(&files)?;
        Ok(files.into_iter().map(|(path, _)| path).collect())
    }

    fn png(&self, image: &Image) -> Vec<u8> {
        encode_png(self.width as u32, self.height as u32, &image.rgb)
    }
}
