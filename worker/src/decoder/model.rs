//! The interface between the executor and a loaded model shard.

use crynux_protocol::job::Job;
use crynux_protocol::measure::HostReads;
use crynux_protocol::step::{TaskId, Work};
use sha2::{Digest, Sha256};
use tch::{Device, Tensor};

use super::logprobs::Distribution;
use crate::collective::Group;
use crate::error::Result;
use crate::sys::host_memory::bytes;

/// A shard and the tasks in flight on it. A rank that does not sample returns no tokens.
pub trait Model {
    fn run(&mut self, group: &Group, work: &Work) -> Result<Vec<SampledTokens>>;
    /// Forgets every task and graph, and keeps the weights.
    fn end_generation(&mut self);
    /// Waits for the device, and starts the counts again. The link's rate is left at 0.
    fn take_host_reads(&self) -> Result<HostReads> {
        Ok(HostReads::default())
    }
}

/// A task's next tokens, which the device may still be computing.
pub struct SampledTokens {
    pub task: TaskId,
    /// The tokens, which are in host memory once the step has finished. A negative one means that
    /// the row's probabilities were not finite.
    pub tokens: Tensor,
    /// A beam search's record, likewise in host memory. Each row has its parent, whether the search
    /// is over, and a hypothesis's length, parent and token.
    pub beams: Option<Tensor>,
    pub recorded: RecordedLogits,
}

/// What a job has asked to have recorded of its logits.
#[derive(Clone, Default)]
pub struct RecordedLogits {
    pub digest: Option<[u8; 32]>,
    pub logits: Vec<u8>,
    /// One per row, if the job wants logprobs.
    pub distributions: Vec<Distribution>,
}

/// Gathers a task's [`RecordedLogits`].
pub struct LogitsRecorder {
    digest: Option<Sha256>,
    keeps_logits: bool,
    logprobs: Option<usize>,
}

impl LogitsRecorder {
    pub fn of(job: &Job) -> Self {
        let digest = job.digest.then(Sha256::new);
        Self { digest, keeps_logits: job.keep_logits, logprobs: job.logprobs }
    }

    /// A replay only has to bring the digest up to date.
    pub fn is_enabled(&self, is_replay: bool) -> bool {
        self.digest.is_some() || (!is_replay && (self.keeps_logits || self.logprobs.is_some()))
    }

    /// Records one step's logits. If the job asked for anything, this waits for the device.
    pub fn record(&mut self, logits: &Tensor, is_replay: bool) -> Result<RecordedLogits> {
        if !self.is_enabled(is_replay) {
            return Ok(RecordedLogits::default());
        }
        let logits = logits.f_to(Device::Cpu)?.f_contiguous()?;
        let digest = self.digest.as_mut().map(|digest| {
            digest.update(bytes(&logits));
            digest.clone().finalize().into()
        });
        if is_replay {
            return Ok(RecordedLogits { digest, ..RecordedLogits::default() });
        }
        let mut distributions = Vec::new();
        if let Some(alternatives) = self.logprobs {
            for row in logits.f_unbind(0)? {
                distributions.push(Distribution::new(row.try_into()?, alternatives));
            }
        }
        let logits = if self.keeps_logits { bytes(&logits).to_vec() } else { Vec::new() };
        Ok(RecordedLogits { digest, logits, distributions })
    }
}
