//! An image task on the engine, and what it leaves.

use std::io;
use std::path::{Path, PathBuf};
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
    /// Over all its images.
    pub strides: usize,
}

pub struct Pictures {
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
        let (width, height, strides) = (job.width, job.height, job.images * job.steps.len());
        Ok(Self { task: engine.submit_image(model, job)?, width, height, strides })
    }

    /// Blocks until the task ends, and tells `progress` how many strides have been taken.
    pub fn finish(mut self, mut progress: impl FnMut(usize)) -> Result<Pictures, EngineError> {
        loop {
            match self.task.next_event() {
                TaskEvent::Denoised(strides) => progress(strides),
                TaskEvent::Ended(outcome) => return outcome.map(|done| self.pictures(done)),
                _ => {}
            }
        }
    }

    /// The same for async code.
    pub async fn finished(mut self) -> Result<Pictures, EngineError> {
        loop {
            let event = std::future::poll_fn(|context| self.task.poll_event(context)).await;
            if let TaskEvent::Ended(outcome) = event {
                return outcome.map(|done| self.pictures(done));
            }
        }
    }

    fn pictures(&self, completion: Completion) -> Pictures {
        Pictures { completion, width: self.width, height: self.height }
    }
}

impl Pictures {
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

    /// Where a node looks for an image.
    pub fn numbered(folder: &Path, index: usize) -> PathBuf {
        folder.join(format!("{index}.png"))
    }

    fn png(&self, image: &Image) -> Vec<u8> {
        encode_png(self.width as u32, self.height as u32, &image.rgb)
    }
}
