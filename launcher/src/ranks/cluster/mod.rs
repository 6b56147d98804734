//! Runs ranks on several machines. The first launcher is the *leader*: it plans, supervises and
//! serves. Each of the others is a *follower*: it starts and watches processes as it is told, and
//! decides nothing.
//!
//! Starting one launcher on each machine is left to the user, or to `mpirun`, Slurm or Kubernetes.

mod admission;
mod config;
mod follower;
mod handshake;
mod hosts;
mod leader;
mod libraries;
mod message;
mod pending_connections;
mod rank_role;
mod weight_check;
mod weight_files;
mod wire;

pub use config::{ClusterConfig, ClusterOptions};
pub use follower::{FollowerRole, RoleSender, follow};
pub use hosts::Hosts;
pub use leader::{
    FollowerEvent, FollowerInfo, Leader, announce_drain, forward_signal, shut_down_followers,
};
pub use libraries::Libraries;
pub use message::{Attempt, ClusterSlots, FollowerMessage, Hello, LeaderMessage, Purpose};
pub use rank_role::{RankRole, RankSetup};
pub use wire::Sender;

#[derive(Debug, thiserror::Error)]
pub enum ClusterError {
    #[error("{0}")]
    Options(String),
    #[error("cannot wait for the other machines on {address}: {cause}")]
    Listen { address: String, cause: std::io::Error },
    #[error("{0}")]
    Refused(String),
    #[error("{0}; --rendezvous-timeout sets how long to wait")]
    TimedOut(String),
    /// The leader's exit code and error.
    #[error("the first machine has failed: {1}")]
    LeaderFailed(u8, String),
}
