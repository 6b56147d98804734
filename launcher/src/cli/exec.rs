//! `exec`: runs a program once per device, as torchrun does.

use std::ffi::OsString;
use std::io;

use anyhow::{Context, Result};

use super::compat::TorchrunOptions;
use super::exit::Failure;
use crate::devices::{DeviceOptions, Machine};
use crate::frontends::exec::{self, ExecError, Program, ProgramRole};
use crate::ranks::cluster::{self, ClusterOptions, ClusterSlots, Hello, Leader, Purpose};
use crate::ranks::host;
use crate::util::units::count;

#[derive(clap::Args)]
pub struct Args {
    /// How many times every rank is started again after one has failed
    #[arg(long, env = "CRYNUX_LAUNCH_MAX_RESTARTS", value_name = "N", default_value_t = 0)]
    max_restarts: u32,

    /// A Python script and its arguments, as in: train.py --epochs 3. Or any command, as in:
    /// -- python train.py
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,

    #[command(flatten, next_help_heading = "As in torchrun")]
    torchrun: TorchrunOptions,

    #[command(flatten, next_help_heading = "Devices")]
    devices: DeviceOptions,

    #[command(flatten, next_help_heading = "Several machines")]
    cluster: ClusterOptions,
}

pub fn main(args: &Args, follows_separator: bool) -> Result<()> {
    let command = args.torchrun.command(&args.command, follows_separator);
    let (name, arguments) = command.split_first().context("no program was given")?;
    let program = Program {
        name: name.clone(),
        arguments: arguments.to_vec(),
        max_restarts: args.max_restarts,
        threads: args.devices.threads,
        job: args.torchrun.job(),
    };
    let cluster_config = args.torchrun.cluster(&args.cluster)?.config().map_err(Failure::from)?;
    let machine = Machine::discover(&args.torchrun.devices(&args.devices)?)?;
    let ranks = count(machine.slots.len(), if machine.is_cuda() { "GPU rank" } else { "CPU rank" });
    tracing::info!("{ranks} ({})", machine.slots[0].name);
    let (shown, last) = (&program.job.shown_local_ranks, machine.slots.len() - 1);
    if let Some(absent) = shown.iter().find(|&&rank| rank > last) {
        let hides_all = shown.iter().all(|&rank| rank > last);
        tracing::warn!(
            "--local-ranks-filter names rank {absent}, but the last on this machine is {last}{}",
            if hides_all { ", so no output is shown" } else { "" }
        );
    }
    if machine.is_cuda() && machine.slots.len() > 1 {
        host::shared_memory_warning().inspect(|warning| tracing::warn!("{warning}"));
    }
    let outcome = match &cluster_config {
        None => exec::run(&program, ClusterSlots::alone(&machine), None),
        Some(cluster_config) => {
            let hello =
                Hello::new(Purpose::Program, cluster_config, &machine, args.devices.share_gpu);
            if cluster_config.number > 0 {
                let new_role = |slots, leader, send_event| {
                    ProgramRole::new(&program, cluster_config, slots, leader, send_event)
                };
                return Ok(
                    cluster::follow(cluster_config, &hello, new_role).map_err(Failure::from)?
                );
            }
            let leader =
                Leader::wait_for_followers(cluster_config, hello).map_err(Failure::from)?;
            exec::run(&program, leader.cluster_slots(), Some(&leader))
        }
    };
    outcome.map_err(|error| match error {
        ExecError::Stdout(error) if error.kind() == io::ErrorKind::BrokenPipe => error.into(),
        error => Failure::from(error).into(),
    })
}
