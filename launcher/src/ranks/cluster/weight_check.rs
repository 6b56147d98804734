//! Holds back a load, and the commands after it, until the follower's weight files are known to
//! equal the leader's.

use std::collections::{BTreeMap, VecDeque};

use crynux_protocol::message::Command;
use crynux_protocol::weights::StampedFile;

use super::weight_files;

/// This machine's files, and their digests.
pub type LocalFiles = Result<(Vec<StampedFile>, Vec<String>), String>;

/// The commands that are held back for one slot, and the digests that they wait for.
#[derive(Default)]
pub struct WeightCheck {
    queue: VecDeque<Command>,
    /// Both maps are keyed by load id.
    pub local: BTreeMap<u64, LocalFiles>,
    pub leader_digests: BTreeMap<u64, Result<Vec<String>, String>>,
}

impl WeightCheck {
    pub fn push(&mut self, command: Command) {
        self.queue.push_back(command);
    }

    pub fn is_holding(&self) -> bool {
        !self.queue.is_empty()
    }

    /// The next command that may go to the rank, or the id of a rejected load and the reason.
    pub fn pop_ready(&mut self) -> Option<Result<Command, (u64, String)>> {
        if let Some((load_id, files)) = weight_files::files_to_load(self.queue.front_mut()?) {
            if !self.local.contains_key(&load_id) || !self.leader_digests.contains_key(&load_id) {
                return None;
            }
            match compare(self.local.remove(&load_id)?, self.leader_digests.remove(&load_id)?) {
                Ok(local) => files.into_iter().zip(local).for_each(|(file, own)| *file = own),
                Err(why) => return self.queue.pop_front().map(|_| Err((load_id, why))),
            }
        }
        self.queue.pop_front().map(Ok)
    }
}

fn compare(
    local: LocalFiles,
    leader_digests: Result<Vec<String>, String>,
) -> Result<Vec<StampedFile>, String> {
    let leader_digests = leader_digests.map_err(|why| format!("the first machine {why}"))?;
    let (files, digests) = local?;
    match (0..files.len()).find(|&index| digests.get(index) != leader_digests.get(index)) {
        Some(index) => {
            Err(format!("its {} differs from the first machine's", files[index].path.display()))
        }
        None => Ok(files),
    }
}
