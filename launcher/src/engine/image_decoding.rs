//! Decodes a task's input images shortly before its prefill.
//!
//! A waiting task keeps its images encoded, since their pixels may take thousands of times more
//! memory.

use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::sync::mpsc::Sender;

use crynux_protocol::images::Picture;
use crynux_protocol::step::TaskId;

use super::driver::Input;
use super::kv_cache::{PictureDigest, picture_digest};

/// Returns the pictures of a job that holds only their sizes. Called shortly before each prefill.
pub type PictureSource = Arc<dyn Fn() -> Result<Vec<Picture>, String> + Send + Sync>;

pub type DecodedPictures = Result<Pictures, String>;

pub struct Pictures {
    pub pictures: Vec<Picture>,
    /// What the prefix cache knows each picture by.
    pub digests: Vec<PictureDigest>,
}

impl From<Vec<Picture>> for Pictures {
    fn from(pictures: Vec<Picture>) -> Self {
        Self { digests: pictures.iter().map(picture_digest).collect(), pictures }
    }
}

/// Decodes on a thread of its own, so that the running tasks do not wait.
pub fn decode(task: TaskId, source: PictureSource, engine: &Sender<Input>) {
    let reply = engine.clone();
    let started = std::thread::Builder::new().spawn(move || {
        let decoded = panic::catch_unwind(AssertUnwindSafe(&*source));
        let decoded = decoded.unwrap_or_else(|_| Err("the decoder has panicked".into()));
        let _ = reply.send(Input::PicturesDecoded(task, decoded.map(Pictures::from)));
    });
    if let Err(error) = started {
        let _ = engine.send(Input::PicturesDecoded(task, Err(error.to_string())));
    }
}
