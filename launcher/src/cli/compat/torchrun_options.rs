//! torchrun's options, and what they mean to `exec`.

use std::ffi::OsString;
use std::path::Path;
use std::thread::available_parallelism;

use anyhow::Result;

use crate::cli::exit::Failure;
use crate::devices::{DeviceKind, DeviceOptions, MAX_RANKS, Machine};
use crate::frontends::exec::JobOptions;
use crate::ranks::cluster::ClusterOptions;

/// The launchers meet this far from `--master-port`, so that jobs whose ports differ do not meet
/// each other. torchrun's default of 29500 thus gives ours.
const RENDEZVOUS_PORT_OFFSET: u16 = 100;

#[derive(clap::Args)]
pub struct TorchrunOptions {
    /// The ranks on this machine: a number, gpu for one on each selected GPU, cpu for one on each
    /// core, or auto for gpu where there are GPUs and else cpu
    #[arg(long, value_name = "N", value_parser = parse_processes)]
    nproc_per_node: Option<Processes>,

    /// Work alone, whatever started this launcher
    #[arg(long)]
    standalone: bool,

    /// Machine 0's address, which becomes MASTER_ADDR
    #[arg(long, value_name = "HOST")]
    master_addr: Option<String>,

    /// MASTER_PORT [default: a free port]. Several machines meet at this port plus 100
    #[arg(long, value_name = "PORT")]
    master_port: Option<u16>,

    /// As --rendezvous, but unused on one machine
    #[arg(long, value_name = "HOST[:PORT]", hide_short_help = true)]
    rdzv_endpoint: Option<String>,

    /// Both mean the same here: machine 0 waits for the others
    #[arg(long, value_name = "NAME", value_parser = ["static", "c10d"], hide_short_help = true)]
    rdzv_backend: Option<String>,

    /// TORCHELASTIC_RUN_ID [default: random]
    #[arg(long, value_name = "ID", hide_short_help = true)]
    rdzv_id: Option<String>,

    /// ROLE_NAME [default: default]
    #[arg(long, value_name = "NAME", hide_short_help = true)]
    role: Option<String>,

    /// Show the output of only these ranks of each machine, as in 0,1
    #[arg(long, value_name = "LIST", value_parser = parse_ranks, hide_short_help = true)]
    local_ranks_filter: Option<Box<[usize]>>,

    /// Run PROGRAM as a Python module, as python -m does
    #[arg(short, long, conflicts_with = "no_python")]
    module: bool,

    /// Run PROGRAM itself even if its name ends in .py
    #[arg(long)]
    no_python: bool,
}

#[derive(Clone, Copy)]
enum Processes {
    Count(usize),
    Gpu,
    Cpu,
    Auto,
}

fn parse_processes(text: &str) -> Result<Processes, String> {
    match (text, text.parse()) {
        ("gpu", _) => Ok(Processes::Gpu),
        ("cpu", _) => Ok(Processes::Cpu),
        ("auto", _) => Ok(Processes::Auto),
        (_, Ok(count @ 1..=MAX_RANKS)) => Ok(Processes::Count(count)),
        _ => Err(format!("it must be a number from 1 to {MAX_RANKS}, gpu, cpu or auto")),
    }
}

/// The list may be empty, as it is by default in torchrun.
fn parse_ranks(text: &str) -> Result<Box<[usize]>, &'static str> {
    let ranks = text.split_terminator(',').map(|rank| rank.trim().parse().ok());
    ranks.collect::<Option<_>>().ok_or("it must be a list of ranks, such as 0,1")
}

/// `N`, or torchrun's `MIN:MAX` with both the same.
pub fn parse_nnodes(text: &str) -> Result<usize, &'static str> {
    let (least, most) = text.split_once(':').unwrap_or((text, text));
    match (least.parse::<usize>(), most.parse::<usize>()) {
        (Ok(least), Ok(most)) if least == most => Ok(least),
        (Ok(_), Ok(_)) => Err("a job cannot grow or shrink, so give one number of machines"),
        _ => Err("it must be a number of machines"),
    }
}

impl TorchrunOptions {
    /// The whole command. One that follows `--` is whole already, unless it is a module.
    pub fn command(&self, words: &[OsString], follows_separator: bool) -> Vec<OsString> {
        let is_script =
            words.first().and_then(|it| Path::new(it).extension()) == Some("py".as_ref());
        if !self.module && (!is_script || follows_separator || self.no_python) {
            return words.to_vec();
        }
        let python = std::env::var_os("PYTHON_EXEC").filter(|it| !it.is_empty());
        let mut command = vec![python.unwrap_or("python3".into()), "-u".into()];
        command.extend(self.module.then(|| "-m".into()));
        command.extend_from_slice(words);
        command
    }

    pub fn job(&self) -> JobOptions {
        JobOptions {
            // torchrun, too, drops these two for a standalone job.
            master_addr: self.master_addr.as_deref().filter(|_| !self.standalone).map(unbracketed),
            master_port: self.master_port.filter(|&port| port != 0 && !self.standalone),
            run_id: self.rdzv_id.clone(),
            role: self.role.clone(),
            shown_local_ranks: self.local_ranks_filter.clone().unwrap_or_default().into(),
        }
    }

    /// `devices`, with the number of ranks that `--nproc-per-node` asks for.
    pub fn devices(&self, devices: &DeviceOptions) -> Result<DeviceOptions> {
        let with = |device, ranks| DeviceOptions { device, ranks, ..devices.clone() };
        let cores = Some(available_parallelism().map_or(1, usize::from).min(MAX_RANKS));
        Ok(match (self.nproc_per_node, devices.device) {
            (None, _) => devices.clone(),
            (Some(Processes::Count(count)), device) => with(device, Some(count)),
            (Some(Processes::Gpu), DeviceKind::Cpu) | (Some(Processes::Cpu), DeviceKind::Cuda) => {
                return Err(Failure::usage("--nproc-per-node and --device disagree").into());
            }
            (Some(Processes::Gpu), _) => with(DeviceKind::Cuda, None),
            (Some(Processes::Cpu), _) => with(DeviceKind::Cpu, cores),
            (Some(Processes::Auto), device) => {
                let has_gpus = Machine::discover(&with(device, None))?.is_cuda();
                with(device, cores.filter(|_| !has_gpus))
            }
        })
    }

    /// `cluster`, with the machines and the rendezvous that these options ask for.
    pub fn cluster(&self, cluster: &ClusterOptions) -> Result<ClusterOptions, Failure> {
        let mut cluster = cluster.clone();
        let is_first = cluster.node_rank.unwrap_or(0) == 0;
        if self.standalone && !(is_first && cluster.nnodes.unwrap_or(1) == 1) {
            return Err(Failure::usage(
                "--standalone is for one machine, and --nnodes or --node-rank asks for several",
            ));
        }
        let has_no_size = cluster.nnodes.is_none() && !ClusterOptions::has_parent_launcher();
        if self.standalone || (has_no_size && is_first && cluster.rendezvous.is_none()) {
            cluster.nnodes = Some(1);
        }
        let port = self.job().master_port.map(|port| {
            port.checked_add(RENDEZVOUS_PORT_OFFSET)
                .unwrap_or_else(|| port - RENDEZVOUS_PORT_OFFSET)
        });
        let endpoint = self.rdzv_endpoint.clone().filter(|it| !it.is_empty());
        cluster.rendezvous = endpoint.or(match (self.job().master_addr, port) {
            (Some(host), Some(port)) => Some(format!("[{host}]:{port}")),
            (Some(host), None) => Some(host),
            (None, port) => cluster.rendezvous.take().or(port.map(|port| format!(":{port}"))),
        });
        Ok(cluster)
    }
}

/// torchrun wants an IPv6 address in brackets, and `MASTER_ADDR` has none.
fn unbracketed(host: &str) -> String {
    host.trim_matches(['[', ']']).into()
}
