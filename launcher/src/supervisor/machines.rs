//! Ranks on other machines, which may be lost all at once, return, or have other libraries.

use crynux_protocol::message::{Device, Runtime};

use super::faults::Incident;
use super::rank::{Process, Rank};
use super::{Action, Halt, Supervisor};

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
                self.actions.push(Action::Warn(format!("{why}; the group waits for it")));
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

    /// Their paths may differ, and so may the driver, which does no arithmetic.
    pub(super) fn compare_libraries(&mut self, slot: usize, runtime: &Runtime) {
        let computing = runtime.libraries.iter().filter(|it| !it.starts_with("CUDA driver"));
        let versions = computing.map(|it| it.split(" (").next().unwrap_or(it).to_owned());
        self.ranks[slot].libraries = versions.collect();
        let own = &self.ranks[slot];
        let differs = |other: &Rank| {
            other.process == Process::Up
                && other.machine != own.machine
                && other.libraries != own.libraries
        };
        if let Some(other) = self.ranks.iter().position(differs) {
            let [own, other] = [slot, other].map(|slot| {
                format!("{} has {}", self.name(slot), self.ranks[slot].libraries.join(" and "))
            });
            self.halt(Halt::Configuration(format!("{own}, but {other}; they must be the same")));
        }
    }
}
