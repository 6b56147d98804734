//! Holds a load back, and whatever follows it, until both machines' files are known to be equal.

use std::collections::{BTreeMap, VecDeque};

use crynux_protocol::message::Command;
use crynux_protocol::weights::StampedFile;

use super::weight_files;

/// This machine's files, and their digests.
pub type Copies = Result<(Vec<StampedFile>, Vec<String>), String>;

/// For one slot.
#[derive(Default)]
pub struct WeightCheck {
    queue: VecDeque<Command>,
    /// By the load's ticket, as is the next.
    pub own: BTreeMap<u64, Copies>,
    pub leaders: BTreeMap<u64, Result<Vec<String>, String>>,
}

impl WeightCheck {
    pub fn push(&mut self, command: Command) {
        self.queue.push_back(command);
    }

    pub fn is_holding(&self) -> bool {
        !self.queue.is_empty()
    }

    /// The next command that may go to the rank, or the ticket of a load that may not, and why.
    pub fn release(&mut self) -> Option<Result<Command, (u64, String)>> {
        if let Some((load_id, files)) = weight_files::of_load(self.queue.front_mut()?) {
            if !self.own.contains_key(&load_id) || !self.leaders.contains_key(&load_id) {
                return None;
            }
            match compare(self.own.remove(&load_id)?, self.leaders.remove(&load_id)?) {
                Ok(own) => *files = own,
                Err(why) => return self.queue.pop_front().map(|_| Err((load_id, why))),
            }
        }
        self.queue.pop_front().map(Ok)
    }
}

fn compare(own: Copies, leaders: Result<Vec<String>, String>) -> Result<Vec<StampedFile>, String> {
    let leaders = leaders.map_err(|why| format!("the first machine {why}"))?;
    let (files, digests) = own?;
    match (0..files.len()).find(|&index| digests.get(index) != leaders.get(index)) {
        Some(index) => {
            Err(format!("its {} differs from the first machine's", files[index].path.display()))
        }
        None => Ok(files),
    }
}
