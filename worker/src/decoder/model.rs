//! What the executor asks of a loaded shard.

use crynux_protocol::job::Job;
use crynux_protocol::step::{Feed, TaskId};
use sha2::{Digest, Sha256};
use tch::{Device, Tensor};

use crate::collective::Group;
use crate::error::Result;
use crate::sys::host_memory::bytes;

/// A shard and the tasks in flight on it. A rank that does not sample picks nothing.
pub trait Model {
    fn admit(&mut self, group: &Group, task: TaskId, job: &Job) -> Result<Vec<Picked>>;
    fn decode(&mut self, group: &Group, feeds: &[Feed]) -> Result<Vec<Picked>>;
    fn release(&mut self, task: TaskId);
    /// Forgets every task and graph, and keeps the weights.
    fn end_generation(&mut self);
}

/// A task's next tokens, which the device may still be computing.
pub struct Picked {
    pub task: TaskId,
    /// In host memory once the step has finished. A negative one says that the row's
    /// probabilities were not finite.
    pub tokens: Tensor,
    pub digest: Option<[u8; 32]>,
}

/// The running hash of a task's logits.
#[derive(Default)]
pub struct LogitsDigest(Sha256);

impl LogitsDigest {
    /// Adds a step and returns the hash so far. It waits for the device.
    pub fn add(&mut self, logits: &Tensor) -> Result<[u8; 32]> {
        self.0.update(bytes(&logits.f_to(Device::Cpu)?.f_contiguous()?));
        Ok(self.0.clone().finalize().into())
    }
}
