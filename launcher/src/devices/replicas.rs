//! Dividing the slots into equal groups.

use super::{DeviceError, DeviceOptions, Machine, OtherMachine};
use crate::util::units::count;

#[derive(clap::Args, Clone, Copy, Debug)]
pub struct Replicas {
    /// Form N equal groups of the devices, each with its own copy of the model
    #[arg(
        long,
        env = "CRYNUX_LAUNCH_REPLICAS",
        value_name = "N",
        default_value_t = 1,
        value_parser = super::options::up_to(1024)
    )]
    pub replicas: usize,
}

#[derive(Debug, thiserror::Error)]
#[error("--replicas {replicas} does not divide {devices}; use {divisors}, or change --ranks")]
pub struct UnevenReplicas {
    replicas: usize,
    devices: String,
    divisors: String,
}

impl Replicas {
    pub const ONE: Self = Self { replicas: 1 };

    /// Like [`Machine::describe`], but with a CPU rank for each replica unless `--ranks` is given.
    pub fn discover(
        self,
        options: &DeviceOptions,
        other: &OtherMachine,
    ) -> Result<Machine, DeviceError> {
        let machine = Machine::describe(options, other)?;
        if machine.is_cuda()
            || options.ranks.is_some()
            || !(2..=super::MAX_RANKS).contains(&self.replicas)
        {
            return Ok(machine);
        }
        let ranks = Some(self.replicas);
        Machine::describe(&DeviceOptions { ranks, ..options.clone() }, other)
    }

    pub fn divide(self, machine: Machine) -> Result<Machine, UnevenReplicas> {
        let (replicas, slots) = (self.replicas, machine.slots.len());
        if slots.is_multiple_of(replicas) {
            return Ok(Machine { replicas, ..machine });
        }
        let divisors = (1..=slots).filter(|&it| slots.is_multiple_of(it)).map(|it| it.to_string());
        let devices = count(slots, if machine.is_cuda() { "GPU" } else { "CPU rank" });
        Err(UnevenReplicas { replicas, devices, divisors: Vec::from_iter(divisors).join(" or ") })
    }
}
