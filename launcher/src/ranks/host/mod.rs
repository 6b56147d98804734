//! The thin layer between the pure supervisor and the machine: rank processes and their channels.

mod address;
mod affinity;
mod environment;
mod link;
mod ranks;

pub use affinity::{allowed_cpus, pin_near, pinning};
pub use environment::{
    NcclSettings, RankEnvironment, identity, is_peer_access_disabled, shared_memory_warning,
};
pub use ranks::{Host, HostEvent, Observation, RankSnapshot};
