//! The messages between the launcher and one rank.
//!
//! A rank has three lifetimes. The process owns a device; `Load` and `Unload` own a shard; `Join`
//! and `Leave` own one generation's communicator, graphs and tasks.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::description::Description;
use crate::diffusion::Pipeline;
use crate::draft::Drafter;
use crate::failure::Failure;
use crate::links::{LinkCheck, LinkOptions};
use crate::measure::{MeasureRequest, Measurement, Timeline};
use crate::plan::{Mode, Plan};
use crate::step::{Step, TaskOutput};
use crate::weights::Weights;

/// Names the socket on which the launcher waits for a rank.
pub const SOCKET_VARIABLE: &str = "CRYNUX_RANK_SOCKET";
/// Names the inherited descriptor of the rank's progress record.
pub const PROGRESS_VARIABLE: &str = "CRYNUX_RANK_PROGRESS_FD";
/// Holds the launcher's build id. A rank of another build refuses to start.
pub const BUILD_VARIABLE: &str = "CRYNUX_RANK_BUILD";

/// Counts the times that a group has formed. A message about an older one is ignored.
pub type Generation = u64;

/// Where one generation's ranks meet. An id that the group does not need is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GroupId {
    /// NCCL's unique id.
    pub nccl: Vec<u8>,
    pub shared_memory: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Device {
    Cpu {
        threads: usize,
    },
    /// A card, by its `GPU-…` identifier.
    Cuda {
        uuid: String,
    },
}

impl Device {
    /// `None` is the CPU.
    pub fn uuid(&self) -> Option<&str> {
        match self {
            Self::Cpu { .. } => None,
            Self::Cuda { uuid } => Some(uuid),
        }
    }

    /// As reports name it: a card's UUID, or `cpu`.
    pub fn label(&self) -> &str {
        self.uuid().unwrap_or("cpu")
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Command {
    /// The first command, answered by `Opened`.
    Open(Device),
    /// For rank 0, answered by `Id`.
    MakeId {
        generation: Generation,
        world_size: usize,
        links: LinkOptions,
    },
    /// Answered by `Joined`, once every link has carried known values.
    Join(JoinRequest),
    /// Aborts whatever the generation is doing, and is answered by `Left`.
    Leave {
        generation: Generation,
    },
    /// Replaces the shard, and is answered by `Loaded`.
    Load(Box<LoadRequest>),
    LoadPipeline(Box<LoadRequest<Pipeline>>),
    Unload,
    /// Answered by `Stepped`.
    Step {
        generation: Generation,
        step: Step,
    },
    /// Answered by `Measured`.
    Measure(MeasureRequest),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JoinRequest {
    pub generation: Generation,
    pub id: GroupId,
    pub rank: usize,
    pub world_size: usize,
    /// Decides which links are used, and so checked.
    pub mode: Mode,
    pub links: LinkOptions,
    /// Whether each step is reported with its timeline.
    pub is_timed: bool,
}

/// A model, its plan, and which of the plan's ranks the receiver is.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LoadRequest<D = Description> {
    /// Tells this load's report from an earlier one's.
    pub load_id: u64,
    pub description: D,
    pub weights: Weights,
    pub plan: Plan,
    pub rank: usize,
    /// The drafter, if the plan has one.
    pub drafter: Option<Drafter>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Report {
    Opened(Runtime),
    Id {
        generation: Generation,
        id: GroupId,
    },
    Joined {
        generation: Generation,
        /// One for each transport that was asked for.
        links: Vec<LinkCheck>,
    },
    Left {
        generation: Generation,
    },
    Loaded {
        load_id: u64,
        weight_bytes: u64,
    },
    /// The step has finished on the device.
    Stepped {
        generation: Generation,
        number: u64,
        sampled: Vec<TaskOutput>,
    },
    /// Comes just before the `Stepped` of a timed generation.
    Timed(Timeline),
    Measured(Measurement),
    /// A failure in a generation ends it for this rank, which then waits for `Leave`.
    Failed {
        during: Activity,
        failure: Failure,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Activity {
    Opening,
    Joining { generation: Generation },
    Leaving,
    Loading { load_id: u64 },
    Step { generation: Generation, number: u64 },
    Measuring,
}

/// What a rank found when it opened its device.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Runtime {
    /// The device that was really opened.
    pub device: Device,
    pub libraries: Vec<LoadedLibrary>,
    /// Whether CUDA offers it direct access to any other card.
    pub has_peer_access: bool,
}

/// libtorch, the CUDA driver or NCCL, as a rank found it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LoadedLibrary {
    pub name: String,
    pub version: String,
    pub path: String,
}

impl LoadedLibrary {
    /// The name of the only library that does no arithmetic.
    pub const DRIVER: &str = "CUDA driver";
}

impl fmt::Display for LoadedLibrary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} ({})", self.name, self.version, self.path)
    }
}
