//! What `bench decode --shard-of` exchanges when it times one rank's shard.

use std::fmt;

use crynux_protocol::links::Transport;
use serde::Serialize;

use crate::engine::Model;
use crate::planner::Traffic;
use crate::util::units::Bytes;

#[derive(Clone, Copy, Debug, Serialize)]
pub struct ShardExchanges {
    pub shard_of: usize,
    pub collectives_per_token: usize,
    /// The all-gathers' results on each rank, padding and the rank's own part included.
    pub gathered_bytes_per_token: u64,
    /// What the rank sent its parts through, and read them back from as each peer's. A CPU rank
    /// only copies them.
    pub exchange: Option<Transport>,
}

impl ShardExchanges {
    /// `whole` must be planned tensor parallel under `invariant`.
    pub fn of(whole: &Model) -> Self {
        let traffic = Traffic::of(whole.description(), whole.plan());
        Self {
            shard_of: whole.plan().world_size(),
            collectives_per_token: traffic.all_gathers,
            gathered_bytes_per_token: (traffic.layer_bytes + traffic.logit_bytes) as u64,
            exchange: None,
        }
    }
}

impl fmt::Display for ShardExchanges {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { shard_of, collectives_per_token, .. } = self;
        let how = match self.exchange {
            Some(transport) => {
                format!("use the {transport} exchange, with peers that answer at once")
            }
            None => "are left out".into(),
        };
        write!(
            f,
            "This is not the speed of {shard_of} ranks: its {collectives_per_token} all-gathers a \
             token, of {} in all, {how}.",
            Bytes(self.gathered_bytes_per_token)
        )
    }
}
