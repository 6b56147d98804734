//! The environment variables that a rank starts with.

use std::process::Command;

use crynux_protocol::message::Device;
use crynux_protocol::plan::{Numerics, Plan};
use serde::{Deserialize, Serialize};

use crate::devices::{Machine, ring_order_matters};
use crate::util::units::Bytes;

/// NCCL's shared-memory transport takes tens of megabytes for each pair of ranks.
const WANTED_SHARED_MEMORY: Bytes = Bytes(512 << 20);

/// What NCCL may use. It reads its variables once, so a change restarts every rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NcclSettings {
    pub peer_access: bool,
    /// CUDA's newer ways to allocate buffers, in host memory and anywhere.
    pub cumem_host: bool,
    pub cumem: bool,
}

impl Default for NcclSettings {
    fn default() -> Self {
        Self { peer_access: true, cumem_host: true, cumem: true }
    }
}

impl NcclSettings {
    /// Those that turn off what NCCL may not use, with their values.
    pub fn variables(self) -> impl Iterator<Item = (&'static str, &'static str)> {
        let switches = [
            (self.peer_access, ("NCCL_P2P_DISABLE", "1")),
            (self.cumem_host, ("NCCL_CUMEM_HOST_ENABLE", "0")),
            (self.cumem, ("NCCL_CUMEM_ENABLE", "0")),
        ];
        switches.into_iter().filter(|(is_on, _)| !is_on).map(|(_, off)| off)
    }

    /// Whether the plan's sums may run in another order than by default. Peer access decides
    /// NCCL's rings, and the way that it allocates does not.
    pub fn may_reorder_sums(self, plan: &Plan) -> bool {
        !self.peer_access && ring_order_matters(plan.numerics, plan.mode, plan.world_size())
    }
}

/// Owners of machines whose direct copies are broken set this, so our own exchange obeys it too.
pub fn is_peer_access_disabled() -> bool {
    std::env::var("NCCL_P2P_DISABLE").is_ok_and(|value| value == "1")
}

/// What a rank's process is started with, besides its slot.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RankEnvironment {
    pub numerics: Numerics,
    pub nccl: NcclSettings,
    /// The slots on its machine that it may form a group with.
    pub neighbours: Vec<usize>,
}

/// This machine's name, and an id of its running kernel.
pub fn identity() -> (String, String) {
    let read = |name| std::fs::read_to_string(format!("/proc/sys/kernel/{name}"));
    ["hostname", "random/boot_id"].map(|name| read(name).unwrap_or_default().trim().into()).into()
}

pub fn shared_memory_warning() -> Option<String> {
    warn_if_small(Bytes(crate::util::os::free_bytes(c"/dev/shm")?))
}

fn warn_if_small(free: Bytes) -> Option<String> {
    (free < WANTED_SHARED_MEMORY).then(|| {
        format!(
            "/dev/shm has only {free} free, which NCCL may exhaust; in Docker, pass --shm-size=1g \
             (shm_size: 1g in Compose)"
        )
    })
}

impl RankEnvironment {
    pub(super) fn apply(
        &self,
        command: &mut Command,
        machine: &Machine,
        slot: usize,
        is_networked: bool,
    ) {
        let threads = match machine.slots[slot].device {
            Device::Cpu { threads } => threads,
            Device::Cuda { .. } => 1,
        };
        // Its own card comes first. NCCL asks CUDA about peer access only for cards that it sees.
        let mut visible = Vec::new();
        for &slot in [slot].iter().chain(&self.neighbours) {
            visible.extend(machine.slots[slot].device.uuid().filter(|it| !visible.contains(it)));
        }
        command.env("CUDA_VISIBLE_DEVICES", visible.join(","));
        command
            .envs(["OMP_NUM_THREADS", "MKL_NUM_THREADS"].map(|name| (name, threads.to_string())));
        // The workspace's size decides which kernels cuBLAS picks.
        command.env("CUBLAS_WORKSPACE_CONFIG", ":16:8");
        // These would override the id that rank 0 makes, make a join impossible to abort, and
        // forbid graphs.
        for name in ["NCCL_COMM_ID", "NCCL_COMM_BLOCKING", "CUDA_LAUNCH_BLOCKING"] {
            command.env_remove(name);
        }

        // Nothing needs NCCL's diagnostics listener, and a single machine only needs loopback.
        let local = [("NCCL_SOCKET_IFNAME", "lo"), ("NCCL_IB_DISABLE", "1")];
        let local = local.into_iter().filter(|_| !is_networked);
        command.envs(
            local
                .chain([("NCCL_RAS_ENABLE", "0")])
                .filter(|(name, _)| std::env::var_os(name).is_none()),
        );
        // These fix the order of an all-reduce's sum. Under `invariant` NCCL only carries bytes.
        if !self.numerics.is_split_invariant() {
            command.envs([
                ("NCCL_ALGO", "Ring"),
                ("NCCL_PROTO", "Simple"),
                ("NCCL_NVLS_ENABLE", "0"),
            ]);
        }
        // NCCL 2.28 hangs in a ring all-gather that follows one of PAT's, which it picks for some
        // sizes where each machine has one rank.
        command.env("NCCL_PAT_ENABLE", "0");
        if machine.shares_a_card() {
            // NCCL refuses two ranks on one card unless it takes them for different machines.
            command.env("NCCL_HOSTID", format!("crynux-slot-{slot}"));
        }
        command.envs(self.nccl.variables());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dockers_default_shared_memory_is_named_with_its_fix() {
        let warning = warn_if_small(Bytes(64 << 20)).unwrap();
        assert!(warning.contains("64 MiB") && warning.contains("--shm-size=1g"), "{warning}");
        assert_eq!(warn_if_small(Bytes(1 << 30)), None);
    }
}
