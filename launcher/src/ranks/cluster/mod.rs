//! Several machines as one. The first launcher *leads*: it plans, supervises and serves. Each of
//! the others *follows*: it starts and watches processes as it is told, and decides nothing.
//!
//! Whatever started the launchers, such as `mpirun` or Kubernetes, has placed them already.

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

pub use config::{ClusterOptions, Place};
pub use follower::{FollowerRole, RoleSender, follow};
pub use hosts::Hosts;
pub use leader::{FollowerEvent, Leader, Member, announce_drain, dismiss, pass_on};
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
    /// With the leader's exit code.
    #[error("the first machine has failed: {1}")]
    LeaderFailed(u8, String),
}
