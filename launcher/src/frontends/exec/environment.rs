//! The environment variables that torchrun would give each rank.

use std::ffi::OsString;
use std::process::Command;

use crate::devices::card_uuids;
use crate::ranks::cluster::{Attempt, ClusterConfig, ClusterSlots};
use crate::ranks::host;

pub struct Program {
    pub name: OsString,
    pub arguments: Vec<OsString>,
    pub max_restarts: u32,
    /// The threads for each rank, if the user chose a number.
    pub threads: Option<usize>,
    pub job: JobOptions,
}

/// What the launcher chooses itself, unless the user has.
#[derive(Default)]
pub struct JobOptions {
    /// For a machine that works alone. Several machines use the host of their rendezvous.
    pub master_addr: Option<String>,
    pub master_port: Option<u16>,
    pub run_id: Option<String>,
    pub role: Option<String>,
    /// Whose output is shown, by their position on this machine. Empty means all.
    pub shown_local_ranks: Vec<usize>,
}

pub struct Environment<'a> {
    pub program: &'a Program,
    pub cluster: ClusterSlots,
    /// `None` on a machine that works alone.
    pub cluster_config: Option<&'a ClusterConfig>,
}

impl Environment<'_> {
    pub fn command(&self, rank: usize, attempt: &Attempt) -> Command {
        let mut command = Command::new(&self.program.name);
        command.args(&self.program.arguments).envs(self.variables(rank, attempt));
        let is_unset = |(name, _): &(&str, String)| std::env::var_os(name).is_none();
        command.envs(self.defaults(rank).into_iter().filter(is_unset));
        host::pin_near(&self.cluster.slots[rank].device, &mut command);
        command
    }

    pub fn shows_output(&self, rank: usize) -> bool {
        let shown = &self.program.job.shown_local_ranks;
        shown.is_empty() || shown.contains(&(rank - self.cluster.own.start))
    }

    fn variables(&self, rank: usize, attempt: &Attempt) -> Vec<(&'static str, String)> {
        let (world_size, own) = (self.cluster.slots.len(), &self.cluster.own);
        let job = &self.program.job;
        let shares_a_card = self.cluster.machine().shares_a_card();
        let (machine, machines, first) = match self.cluster_config {
            Some(cluster_config) => (
                cluster_config.number,
                cluster_config.machines,
                cluster_config.rendezvous.host.as_str(),
            ),
            None => (0, 1, job.master_addr.as_deref().unwrap_or("127.0.0.1")),
        };
        let mut variables = vec![
            ("RANK", rank.to_string()),
            // Scripts take it for the number of their card among the visible ones.
            ("LOCAL_RANK", if shares_a_card { 0 } else { rank - own.start }.to_string()),
            ("CUDA_VISIBLE_DEVICES", self.cards().join(",")),
            ("WORLD_SIZE", world_size.to_string()),
            ("LOCAL_WORLD_SIZE", own.len().to_string()),
            ("GROUP_RANK", machine.to_string()),
            ("GROUP_WORLD_SIZE", machines.to_string()),
            ("ROLE_NAME", job.role.as_deref().unwrap_or("default").into()),
            ("ROLE_RANK", rank.to_string()),
            ("ROLE_WORLD_SIZE", world_size.to_string()),
            ("MASTER_ADDR", first.into()),
            ("MASTER_PORT", attempt.port.to_string()),
            ("TORCHELASTIC_RESTART_COUNT", attempt.restarts.to_string()),
            ("TORCHELASTIC_MAX_RESTARTS", self.program.max_restarts.to_string()),
            ("TORCHELASTIC_RUN_ID", attempt.run_id.clone()),
            // A launcher among the processes would take these variables for torchrun's.
            ("CRYNUX_LAUNCH_NNODES", "1".into()),
            ("CRYNUX_LAUNCH_NODE_RANK", "0".into()),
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
    fn defaults(&self, rank: usize) -> Vec<(&'static str, String)> {
        let mut defaults = vec![
            ("OMP_NUM_THREADS", self.threads_per_rank(rank).to_string()),
            // Python buffers what it prints to a pipe, and a killed rank would lose it.
            ("PYTHONUNBUFFERED", "1".into()),
            ("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1".into()),
        ];
        if !self.cluster.is_networked {
            defaults
                .extend(["NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"].map(|it| (it, "lo".into())));
        }
        defaults
    }

    fn threads_per_rank(&self, rank: usize) -> usize {
        let (own, pinning) =
            (&self.cluster.own, |rank: usize| host::pinning(&self.cluster.slots[rank].device));
        let of_all = std::thread::available_parallelism().map_or(1, usize::from) / own.len();
        let of_its_node = pinning(rank).map(|cpus| {
            cpus.0.len()
                / own.clone().filter(|&it| pinning(it).as_ref() == Some(&cpus)).count().max(1)
        });
        of_all.min(of_its_node.unwrap_or(of_all)).max(1)
    }

    fn cards(&self) -> Vec<&str> {
        card_uuids(&self.cluster.slots[self.cluster.own.clone()])
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use crynux_protocol::message::Device;

    use super::*;
    use crate::devices::Slot;

    fn second_rank_on(
        cards: [&str; 2],
        own: std::ops::Range<usize>,
    ) -> BTreeMap<&'static str, String> {
        let device = |uuid: &str| Device::Cuda { uuid: uuid.into() };
        let slots = cards.map(|uuid| Slot {
            device: device(uuid),
            name: "A".into(),
            architecture: None,
            free_bytes: 1,
            host: crate::devices::HostMemory::UNKNOWN,
        });
        let cluster =
            ClusterSlots { slots: slots.into(), own, models: Vec::new(), is_networked: false };
        let program = Program {
            name: "true".into(),
            arguments: Vec::new(),
            max_restarts: 0,
            threads: None,
            job: JobOptions::default(),
        };
        Environment { program: &program, cluster, cluster_config: None }
            .variables(1, &Attempt::default())
            .into_iter()
            .collect()
    }

    #[test]
    fn the_local_rank_is_the_number_of_a_visible_card() {
        let own = second_rank_on(["GPU-b", "GPU-a"], 0..2);
        assert_eq!([&own["CUDA_VISIBLE_DEVICES"], &own["LOCAL_RANK"]], ["GPU-b,GPU-a", "1"]);
        assert!(!own.contains_key("NCCL_HOSTID"));
        let apart = second_rank_on(["GPU-b", "GPU-a"], 1..2);
        assert_eq!([&apart["CUDA_VISIBLE_DEVICES"], &apart["LOCAL_RANK"]], ["GPU-a", "0"]);

        let shared = second_rank_on(["GPU-b", "GPU-b"], 0..2);
        assert_eq!([&shared["CUDA_VISIBLE_DEVICES"], &shared["LOCAL_RANK"]], ["GPU-b", "0"]);
        assert_eq!([&shared["RANK"], &shared["NCCL_HOSTID"]], ["1", "crynux-slot-1"]);
    }
}
