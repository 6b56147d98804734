//! The raw observations that the checks work from. These names are `doctor`'s JSON keys.

use std::time::Duration;

use crynux_protocol::message::LoadedLibrary;
use serde::{Serialize, Serializer};

use crate::devices::{CardDetails, Cpus, Driver, Link};
use crate::engine::TransportReport;

#[derive(Clone, Debug, Default, Serialize)]
pub struct Facts {
    pub selection: Selection,
    pub driver: Option<Driver>,
    /// Why the selected cards have no details.
    pub nvml_error: Option<String>,
    pub rank_program: String,
    pub libraries: Vec<LoadedLibrary>,
    pub cards: Vec<CardDetails>,
    /// There is one probe for each slot. If no card has run a kernel, the last is on the CPU.
    pub ranks: Vec<RankProbe>,
    pub pairs: Vec<Pair>,
    /// What a group of all the ranks found, or why it could not form.
    pub transports: Vec<TransportReport>,
    pub group_error: Option<String>,
    /// The cards' compute capability, if they are too old for `invariant`.
    #[serde(skip)]
    pub old_architecture: Option<u32>,
    /// Whether the environment has turned NCCL's peer access off.
    pub peer_access_disabled: bool,
    /// The CPUs that the launcher may run on.
    pub allowed_cpus: Option<Cpus>,
    pub shm_free_bytes: Option<u64>,
    /// What a launch on several cards would say of `/dev/shm`.
    #[serde(skip)]
    pub shm_warning: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(tag = "device", content = "reason", rename_all = "snake_case")]
pub enum Selection {
    #[default]
    Cuda,
    /// Ranks run on the CPU. The reason is `None` if the user asked for that.
    Cpu(Option<String>),
    /// Every command would fail with this error.
    None(String),
}

/// A rank that was started and told to run a kernel.
#[derive(Clone, Debug, Serialize)]
pub struct RankProbe {
    /// `None` is the CPU.
    pub uuid: Option<String>,
    pub pinned_to: Option<Cpus>,
    #[serde(flatten)]
    pub kernel: KernelOutcome,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "kernel", content = "detail", rename_all = "snake_case")]
pub enum KernelOutcome {
    Ran,
    NotStarted(String),
    /// How the process ended, and its last output.
    Died(String),
    OutOfMemory(String),
    Failed(String),
    Hung(#[serde(serialize_with = "as_text")] Duration),
}

#[derive(Clone, Debug, Serialize)]
pub struct Pair {
    #[serde(flatten)]
    pub link: Link,
    #[serde(flatten)]
    pub copy: PeerCopy,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "copy", content = "detail", rename_all = "snake_case")]
pub enum PeerCopy {
    Intact,
    /// CUDA offers no direct access.
    Unavailable,
    Corrupt(String),
    Failed(String),
    Hung(#[serde(serialize_with = "as_text")] Duration),
    /// A card of the pair ran no kernel, or an earlier copy hung.
    Untested,
}

fn as_text<S: Serializer>(timeout: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&format_args!("no answer in {timeout:?}"))
}

impl Facts {
    pub fn has_hung_copy(&self) -> bool {
        self.pairs.iter().any(|pair| matches!(pair.copy, PeerCopy::Hung(_)))
    }

    pub fn card_of(&self, probe: &RankProbe) -> Option<&CardDetails> {
        self.cards.iter().find(|card| probe.uuid.as_ref() == Some(&card.uuid))
    }

    /// Names the probe's device, as in `GPU 2` or `the CPU`.
    pub fn device_label(&self, probe: &RankProbe) -> String {
        match self.card_of(probe) {
            Some(card) => format!("GPU {}", card.index),
            None => probe.uuid.clone().unwrap_or_else(|| "the CPU".into()),
        }
    }
}
