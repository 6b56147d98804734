//! The environment variables that a rank starts with.

use std::process::Command;

use crynux_protocol::message::Device;
use crynux_protocol::plan::Numerics;
use serde::{Deserialize, Serialize};

use crate::util::units::Bytes;

/// NCCL's shared-memory transport takes tens of megabytes for each pair of ranks.
const WANTED_SHARED_MEMORY: Bytes = Bytes(512 << 20);

/// The transports that NCCL may use. It reads them once, so a change restarts every rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Transport {
    pub peer_access: bool,
    pub cumem_host: bool,
}

impl Default for Transport {
    fn default() -> Self {
        Self { peer_access: true, cumem_host: true }
    }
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

pub(super) struct RankSettings<'a> {
    pub slot: usize,
    pub device: &'a Device,
    pub shares_a_card: bool,
    pub numerics: Numerics,
    pub transport: Transport,
    pub is_networked: bool,
}

impl RankSettings<'_> {
    pub fn apply(&self, command: &mut Command) {
        let (visible, threads) = match self.device {
            Device::Cpu { threads } => ("", *threads),
            Device::Cuda { uuid } => (uuid.as_str(), 1),
        };
        command.env("CUDA_VISIBLE_DEVICES", visible);
        command
            .envs(["OMP_NUM_THREADS", "MKL_NUM_THREADS"].map(|name| (name, threads.to_string())));
        // The workspace's size decides which kernels cuBLAS picks.
        command.env("CUBLAS_WORKSPACE_CONFIG", ":16:8");
        // One would override the id that rank 0 makes, and the other forbids graphs.
        command.env_remove("NCCL_COMM_ID").env_remove("CUDA_LAUNCH_BLOCKING");

        // Nothing needs NCCL's diagnostics listener, and a single machine only needs loopback.
        let local = [("NCCL_SOCKET_IFNAME", "lo"), ("NCCL_IB_DISABLE", "1")];
        let local = local.into_iter().filter(|_| !self.is_networked);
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
        if self.shares_a_card {
            // NCCL refuses two ranks on one card unless it takes them for different machines.
            command.env("NCCL_HOSTID", format!("crynux-slot-{}", self.slot));
        }
        if !self.transport.peer_access {
            command.env("NCCL_P2P_DISABLE", "1");
        }
        if !self.transport.cumem_host {
            command.env("NCCL_CUMEM_HOST_ENABLE", "0");
        }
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
