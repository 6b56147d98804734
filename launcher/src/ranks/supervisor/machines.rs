//! Ranks on other machines, which may be lost all at once, and return.

use crynux_protocol::message::Device;

use super::faults::Incident;
use super::rank::{Process, Rank};
use super::{Action, Supervisor};

impl Supervisor {
    /// Why the group cannot form, if it waits for a machine.
    pub fn absence(&self) -> Option<&str> {
        let mut plans = self.deployment.iter().flat_map(|deployment| &deployment.plan.ranks);
        plans.find_map(|plan| self.ranks[plan.slot].absence.as_deref())
    }

    /// It costs no restart, since waiting harms nothing.
    pub(super) fn on_departure(&mut self, slot: usize, why: String) {
        if self.ranks[slot].process == Process::Lost {
            return;
        }
        let is_news = self.absence().is_none();
        self.ranks[slot].set_process(Process::Away, self.now);
        self.ranks[slot].absence = Some(why.clone());
        if self.members().contains(&slot) {
            self.interrupt();
            self.incident = Some(Incident::Explained);
            if is_news {
                self.actions.push(Action::Warn(why));
            }
        }
    }

    /// It may be another machine in the same place, so all that was known of it is forgotten.
    pub(super) fn on_return(&mut self, slot: usize, device: Device, machine: String) {
        let rank = &mut self.ranks[slot];
        if rank.process == Process::Away {
            let (machine, spawned) = (Some(machine), rank.spawned);
            *rank = Rank { machine, spawned, ..Rank::new(device, self.now) };
        }
    }
}
