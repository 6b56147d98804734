//! The loss and return of a follower, with all of its ranks at once.

use crynux_protocol::message::Device;

use super::Supervisor;
use super::faults::Incident;
use super::rank::{Process, Rank};

impl Supervisor {
    /// Why the group cannot form, if it waits for a machine.
    pub fn lost_machine(&self) -> Option<&str> {
        let mut plans = self.deployment.iter().flat_map(|deployment| &deployment.plan.ranks);
        plans.find_map(|plan| self.ranks[plan.slot].lost_machine.as_deref())
    }

    /// A lost machine costs no restart, since waiting for it harms nothing.
    pub(super) fn on_machine_lost(&mut self, slot: usize, why: String) {
        if self.ranks[slot].process == Process::Lost {
            return;
        }
        let is_first_loss = self.lost_machine().is_none();
        self.ranks[slot].set_process(Process::Unreachable, self.now);
        self.ranks[slot].lost_machine = Some(why.clone());
        if self.members().contains(&slot) {
            self.interrupt();
            self.incident = Some(Incident::Explained);
            if is_first_loss {
                self.warn(&why, None);
            }
        }
    }

    /// The machine may be a replacement with the same number, so the slot's history is dropped.
    pub(super) fn on_machine_returned(&mut self, slot: usize, device: Device, machine: String) {
        let rank = &mut self.ranks[slot];
        if rank.process == Process::Unreachable {
            let (machine, spawned) = (Some(machine), rank.spawned);
            *rank = Rank { machine, spawned, ..Rank::new(device, self.now) };
        }
    }
}
