//! The variables that tell a process its place in the group.

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::process::Command;

use crynux_protocol::message::Device;

use super::Program;
use crate::devices::Machine;

pub struct Environment<'a> {
    program: &'a Program,
    machine: &'a Machine,
    /// The same in every attempt.
    run_id: String,
    restarts: u32,
    port: u16,
}

impl<'a> Environment<'a> {
    pub fn new(program: &'a Program, machine: &'a Machine) -> Self {
        let run_id = format!("{:016x}", RandomState::new().hash_one(std::process::id()));
        Self { program, machine, run_id, restarts: 0, port: 0 }
    }

    /// Picks a free port other than the last, to which a stray process may still be connecting.
    pub fn start_attempt(&mut self, restarts: u32) -> io::Result<()> {
        let bind = || TcpListener::bind((Ipv4Addr::LOCALHOST, 0));
        let first = bind()?;
        let listener = if first.local_addr()?.port() == self.port { bind()? } else { first };
        (self.restarts, self.port) = (restarts, listener.local_addr()?.port());
        Ok(())
    }

    pub fn command(&self, rank: usize) -> Command {
        let mut command = Command::new(&self.program.name);
        command.args(&self.program.arguments).envs(self.variables(rank));
        let is_unset = |(name, _): &(&str, String)| std::env::var_os(name).is_none();
        command.envs(self.defaults().into_iter().filter(is_unset));
        crate::host::pin_near(&self.machine.slots[rank].device, &mut command);
        command
    }

    fn variables(&self, rank: usize) -> Vec<(&'static str, String)> {
        let (world_size, shares_a_card) = (self.machine.slots.len(), self.machine.shares_a_card());
        let mut variables = vec![
            ("RANK", rank.to_string()),
            // Scripts take it for the number of their card among the visible ones.
            ("LOCAL_RANK", if shares_a_card { 0 } else { rank }.to_string()),
            ("CUDA_VISIBLE_DEVICES", self.cards().join(",")),
            ("WORLD_SIZE", world_size.to_string()),
            ("LOCAL_WORLD_SIZE", world_size.to_string()),
            ("GROUP_RANK", "0".into()),
            ("GROUP_WORLD_SIZE", "1".into()),
            ("ROLE_NAME", "default".into()),
            ("ROLE_RANK", rank.to_string()),
            ("ROLE_WORLD_SIZE", world_size.to_string()),
            ("MASTER_ADDR", Ipv4Addr::LOCALHOST.to_string()),
            ("MASTER_PORT", self.port.to_string()),
            ("TORCHELASTIC_RESTART_COUNT", self.restarts.to_string()),
            ("TORCHELASTIC_MAX_RESTARTS", self.program.max_restarts.to_string()),
            ("TORCHELASTIC_RUN_ID", self.run_id.clone()),
            // Rank 0 must host the store, since the launcher does not.
            ("TORCHELASTIC_USE_AGENT_STORE", "False".into()),
        ];
        if let Some(threads) = self.program.threads {
            let names = ["OMP_NUM_THREADS", "MKL_NUM_THREADS"];
            variables.extend(names.map(|name| (name, threads.to_string())));
        }
        if shares_a_card {
            // NCCL refuses two ranks on one card unless it takes them for different machines.
            variables.push(("NCCL_HOSTID", format!("crynux-slot-{rank}")));
        }
        variables
    }

    /// The user's own values win over these.
    fn defaults(&self) -> [(&'static str, String); 5] {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        [
            ("OMP_NUM_THREADS", (cores / self.machine.slots.len()).max(1).to_string()),
            // Python holds back what it prints to a pipe, and a killed rank would lose it.
            ("PYTHONUNBUFFERED", "1".into()),
            ("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1".into()),
            ("NCCL_SOCKET_IFNAME", "lo".into()),
            ("GLOO_SOCKET_IFNAME", "lo".into()),
        ]
    }

    fn cards(&self) -> Vec<&str> {
        let cards = self.machine.slots.iter().filter_map(|slot| match &slot.device {
            Device::Cuda { uuid } => Some(uuid.as_str()),
            Device::Cpu { .. } => None,
        });
        let mut cards: Vec<_> = cards.collect();
        cards.dedup();
        cards
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::devices::{Platform, Slot};

    fn second_rank_on(cards: [&str; 2]) -> BTreeMap<&'static str, String> {
        let device = |uuid: &str| Device::Cuda { uuid: uuid.into() };
        let slots =
            cards.map(|uuid| Slot { device: device(uuid), name: "A".into(), free_bytes: 1 });
        let machine = Machine { slots: slots.into(), platform: Platform::Linux };
        let program =
            Program { name: "true".into(), arguments: Vec::new(), max_restarts: 0, threads: None };
        Environment::new(&program, &machine).variables(1).into_iter().collect()
    }

    #[test]
    fn the_local_rank_is_the_number_of_a_visible_card() {
        let own = second_rank_on(["GPU-b", "GPU-a"]);
        assert_eq!([&own["CUDA_VISIBLE_DEVICES"], &own["LOCAL_RANK"]], ["GPU-b,GPU-a", "1"]);
        assert!(!own.contains_key("NCCL_HOSTID"));

        let shared = second_rank_on(["GPU-b", "GPU-b"]);
        assert_eq!([&shared["CUDA_VISIBLE_DEVICES"], &shared["LOCAL_RANK"]], ["GPU-b", "0"]);
        assert_eq!([&shared["RANK"], &shared["NCCL_HOSTID"]], ["1", "crynux-slot-1"]);
    }
}
