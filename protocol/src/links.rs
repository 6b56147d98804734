//! The transports between cards, and what a group finds when it checks them.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The most ranks that one launcher starts, and that our own exchange joins.
pub const MAX_RANKS: usize = 64;

/// A way to move bytes between cards. Which one carries them changes no result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Transport {
    /// Our own exchange, which writes into the other cards' memory.
    Peer,
    /// Our own exchange, through pinned host memory.
    Host,
    /// The only one that sums, and that reaches other machines.
    Nccl,
}

impl Transport {
    pub const ALL: [Self; 3] = [Self::Peer, Self::Host, Self::Nccl];
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Peer => "peer",
            Self::Host => "host",
            Self::Nccl => "nccl",
        })
    }
}

/// How a group's ranks are to reach each other.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LinkOptions {
    /// Those to check and to choose from, the preferred first. CPU ranks have none. A lone rank
    /// with one stands for a shard, and exchanges with itself in place of its peers.
    pub transports: Vec<Transport>,
    /// A card's deadline for a peer is a multiple of it.
    pub step_timeout: Duration,
}

/// The speed of an all-gather.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct LinkSpeed {
    /// The time for one token's activations.
    pub latency_s: f64,
    /// What a rank receives from the others in a large one, while it sends its own part.
    pub bytes_per_s: f64,
}

/// What one transport did with known values.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LinkCheck {
    pub transport: Transport,
    /// Why it cannot be used.
    pub failure: Option<String>,
    /// The slowest rank's. A device map does not time its links.
    pub speed: Option<LinkSpeed>,
    /// Whether the group uses it for a decode step's messages, and for larger ones.
    pub carries_small: bool,
    pub carries_large: bool,
}

impl LinkCheck {
    pub fn unchosen(transport: Transport, outcome: Result<Option<LinkSpeed>, String>) -> Self {
        let (speed, failure) = (outcome.clone().unwrap_or_default(), outcome.err());
        Self { transport, failure, speed, carries_small: false, carries_large: false }
    }
}
