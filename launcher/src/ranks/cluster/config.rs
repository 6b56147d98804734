//! The cluster's size, this machine's number and the rendezvous address, from the options or from
//! the program that started this launcher.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::PathBuf;
use std::time::Duration;

use super::ClusterError;
use super::handshake::PresharedKey;
use crate::util::secrets::SECRET_VARIABLE;
use crate::util::text_file;

const MIN_SECRET_LENGTH: usize = 16;
/// torchrun's own is 29500, and its agent keeps that.
const DEFAULT_PORT: u16 = 29600;
const MAX_MACHINES: usize = 128;

#[derive(clap::Args, Clone, Debug)]
pub struct ClusterOptions {
    /// How many machines run this command, at most 128 [default: as mpirun, srun, torchrun or a
    /// LeaderWorkerSet says, or else 1]
    #[arg(long, env = "CRYNUX_LAUNCH_NNODES", value_name = "N")]
    pub nnodes: Option<usize>,

    /// This machine's number. Machine 0 serves, and the others run ranks for it
    #[arg(long, env = "CRYNUX_LAUNCH_NODE_RANK", value_name = "N")]
    pub node_rank: Option<usize>,

    /// Where machine 0 waits for the others; the port is 29600 unless given
    #[arg(long, env = "CRYNUX_LAUNCH_RENDEZVOUS", value_name = "HOST[:PORT]")]
    pub rendezvous: Option<String>,

    /// Holds the secret that the machines share, in place of CRYNUX_LAUNCH_SECRET
    #[arg(long, env = "CRYNUX_LAUNCH_SECRET_FILE", value_name = "FILE")]
    secret_file: Option<PathBuf>,

    /// How long machines wait for each other
    #[arg(
        long,
        env = "CRYNUX_LAUNCH_RENDEZVOUS_TIMEOUT",
        value_name = "SECONDS",
        default_value = "600",
        value_parser = crate::util::units::parse_seconds,
        hide_short_help = true
    )]
    rendezvous_timeout: Duration,
}

#[derive(Clone)]
pub struct ClusterConfig {
    pub machines: usize,
    pub number: usize,
    pub rendezvous: Rendezvous,
    pub rendezvous_timeout: Duration,
    pub(super) key: PresharedKey,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rendezvous {
    pub host: String,
    pub port: u16,
}

/// A program such as `mpirun` that starts launchers, and the names of the variables that it sets.
struct ParentLauncher {
    name: &'static str,
    /// A variable that only this program sets.
    marker: &'static str,
    size: &'static str,
    rank: &'static str,
    host: &'static str,
}

const fn launcher(name: &'static str, variables: [&'static str; 4]) -> ParentLauncher {
    let [marker, size, rank, host] = variables;
    ParentLauncher { name, marker, size, rank, host }
}

/// The innermost first: torchrun and mpirun are often run by srun, whose variables stay set.
const PARENT_LAUNCHERS: [ParentLauncher; 5] = [
    launcher("torchrun", ["TORCHELASTIC_RUN_ID", "WORLD_SIZE", "RANK", "MASTER_ADDR"]),
    launcher("mpirun", [OPEN_MPI, OPEN_MPI, "OMPI_COMM_WORLD_RANK", "MASTER_ADDR"]),
    launcher("mpiexec", ["MPI_LOCALNRANKS", "PMI_SIZE", "PMI_RANK", "MASTER_ADDR"]),
    launcher("srun", [SLURM, SLURM, "SLURM_PROCID", SLURM_HOSTS]),
    launcher("a LeaderWorkerSet", [LWS, LWS, "LWS_WORKER_INDEX", "LWS_LEADER_ADDRESS"]),
];
const OPEN_MPI: &str = "OMPI_COMM_WORLD_SIZE";
/// Unlike `SLURM_NTASKS`, it is not set for the batch script itself.
const SLURM: &str = "SLURM_STEP_NUM_TASKS";
const SLURM_HOSTS: &str = "SLURM_STEP_NODELIST";
const LWS: &str = "LWS_GROUP_SIZE";

impl ClusterOptions {
    /// `None` on a machine that works alone.
    pub fn config(&self) -> Result<Option<ClusterConfig>, ClusterError> {
        self.read(variable).map_err(ClusterError::Options)
    }

    /// Whether a program such as `srun` has started this launcher.
    pub fn has_parent_launcher() -> bool {
        PARENT_LAUNCHERS.iter().any(|parent| variable(parent.marker).is_some())
    }

    fn read(
        &self,
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Option<ClusterConfig>, String> {
        if self.nnodes == Some(1) && self.node_rank.unwrap_or(0) == 0 {
            return Ok(None);
        }
        let parent = PARENT_LAUNCHERS.iter().find(|parent| variable(parent.marker).is_some());
        let number_in = |given: Option<usize>, name: Option<&str>| match (given, name) {
            (None, Some(name)) => variable(name)
                .map(|text| text.trim().parse().map_err(|_| format!("{name} is not a number")))
                .transpose(),
            _ => Ok(given),
        };
        let machines = number_in(self.nnodes, parent.map(|it| it.size))?;
        let number = number_in(self.node_rank, parent.map(|it| it.rank))?;
        let (machines, number) = match (machines, number) {
            (None, None) if self.rendezvous.is_none() => return Ok(None),
            (Some(1), Some(0)) => return Ok(None),
            (None, _) => return Err("--node-rank and --rendezvous need --nnodes".into()),
            (Some(machines), _) if !(1..=MAX_MACHINES).contains(&machines) => {
                return Err(format!("there can be 1 to {MAX_MACHINES} machines, not {machines}"));
            }
            (_, None) => return Err("--nnodes needs this machine's --node-rank".into()),
            (Some(machines), Some(number)) if number >= machines => {
                return Err(format!("--node-rank {number} must be below --nnodes {machines}"));
            }
            (Some(machines), Some(number)) => (machines, number),
        };
        let explained = |why: String| match parent.filter(|_| self.nnodes.is_none()) {
            Some(ParentLauncher { name, .. }) => format!(
                "{name} has started {machines} launchers, but {why} (with --nnodes 1 each works alone)"
            ),
            None => why,
        };
        let known_host = parent.and_then(|parent| match (parent.host, variable(parent.host)?) {
            (SLURM_HOSTS, list) => Some(first_host(&list)),
            (_, host) => Some(host),
        });
        let rendezvous = Rendezvous::parse(self.rendezvous.as_deref().unwrap_or(""), known_host)
            .map_err(explained)?;
        let key = PresharedKey::derive(&self.secret(variable(SECRET_VARIABLE)).map_err(explained)?);
        Ok(Some(ClusterConfig {
            machines,
            number,
            rendezvous,
            rendezvous_timeout: self.rendezvous_timeout,
            key,
        }))
    }

    fn secret(&self, from_variable: Option<String>) -> Result<String, String> {
        let secret = match &self.secret_file {
            Some(path) => text_file::read(path, 4096).map_err(|error| {
                format!("cannot read the secret in {}: {error}", path.display())
            })?,
            None => from_variable.unwrap_or_default(),
        };
        if secret.trim().len() < MIN_SECRET_LENGTH {
            return Err(format!(
                "the machines need one secret of at least {MIN_SECRET_LENGTH} characters, in \
                 {SECRET_VARIABLE} or --secret-file; `openssl rand -hex 32` makes one"
            ));
        }
        Ok(secret.trim().into())
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|it| !it.is_empty())
}

/// The first host of a Slurm list such as `gpu[03-05,9],big1`.
fn first_host(list: &str) -> String {
    let (mut host, mut rest) = (String::new(), list);
    loop {
        let end = rest.find([',', '[']).unwrap_or(rest.len());
        host += &rest[..end];
        let Some((numbers, after)) =
            rest[end..].strip_prefix('[').and_then(|it| it.split_once(']'))
        else {
            return host;
        };
        host += numbers.split([',', '-']).next().unwrap_or_default();
        rest = after;
    }
}

impl Rendezvous {
    /// `HOST`, `HOST:PORT` or `:PORT`, where `known_host` stands in for a missing one.
    fn parse(text: &str, known_host: Option<String>) -> Result<Self, String> {
        let text = text.trim();
        let is_bare = text.parse::<Ipv6Addr>().is_ok() || text.ends_with(']');
        let (host, port) = match text.rsplit_once(':').filter(|_| !is_bare) {
            Some((host, port)) => (host, port.parse().ok().filter(|&port| port != 0)),
            None => (text, Some(DEFAULT_PORT)),
        };
        let Some(port) = port.filter(|_| !host.contains(['/', ' '])) else {
            return Err(format!("--rendezvous must be HOST or HOST:PORT, and is {text:?}"));
        };
        let host = Some(host.trim_matches(['[', ']']).to_owned()).filter(|host| !host.is_empty());
        let host = host.or(known_host).ok_or("--rendezvous must name the first machine")?;
        Ok(Self { host, port })
    }

    pub fn is_loopback(&self) -> bool {
        self.listening_addresses()[0].is_loopback()
    }

    /// The addresses to bind, in order of preference. A host name means every interface, since a
    /// machine's own name often resolves to loopback there, and a pod's resolves only once it runs.
    pub(super) fn listening_addresses(&self) -> Vec<IpAddr> {
        match self.host.parse() {
            Ok(address) => vec![address],
            Err(_) if self.host == "localhost" => vec![Ipv4Addr::LOCALHOST.into()],
            Err(_) => vec![Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()],
        }
    }
}

impl fmt::Display for Rendezvous {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.contains(':') {
            true => write!(f, "[{}]:{}", self.host, self.port),
            false => write!(f, "{}:{}", self.host, self.port),
        }
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Cli {
        #[command(flatten)]
        options: ClusterOptions,
    }

    /// As `number/machines address`, or `alone`, or the error.
    fn parse(arguments: &str, variables: &str) -> String {
        let cli = Cli::parse_from(["x"].into_iter().chain(arguments.split_whitespace()));
        let variables = format!("{variables} {SECRET_VARIABLE}=0123456789abcdef");
        let variable = |name: &str| {
            let mut pairs = variables.split_whitespace().filter_map(|pair| pair.split_once('='));
            pairs.find(|pair| pair.0 == name).map(|pair| pair.1.to_owned())
        };
        match cli.options.read(variable) {
            Ok(Some(it)) => format!("{}/{} {}", it.number, it.machines, it.rendezvous),
            Ok(None) => "alone".into(),
            Err(why) => why,
        }
    }

    const SRUN: &str = "SLURM_STEP_NUM_TASKS=3 SLURM_PROCID=2 SLURM_STEP_NODELIST=gpu[03-04,9]";
    const MPIRUN: &str = "OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_RANK=1";

    #[test]
    fn parent_launchers_give_the_config_and_options_override_it() {
        let torchrun = "TORCHELASTIC_RUN_ID=a WORLD_SIZE=4 RANK=3 MASTER_ADDR=fd00::1";
        let pod = "LWS_GROUP_SIZE=2 LWS_WORKER_INDEX=0 LWS_LEADER_ADDRESS=llm-0.llm.default";
        for (arguments, variables, wanted) in [
            ("", "", "alone"),
            ("", "SLURM_NTASKS=4 SLURM_PROCID=0 WORLD_SIZE=4 RANK=1", "alone"),
            ("", "OMPI_COMM_WORLD_SIZE=1 OMPI_COMM_WORLD_RANK=0", "alone"),
            ("--nnodes 1", SRUN, "alone"),
            ("", SRUN, "2/3 gpu03:29600"),
            ("--rendezvous :7", SRUN, "2/3 gpu03:7"),
            ("--rendezvous a", &format!("{SRUN} {MPIRUN}"), "1/2 a:29600"),
            ("", &format!("{SRUN} {torchrun}"), "3/4 [fd00::1]:29600"),
            ("", pod, "0/2 llm-0.llm.default:29600"),
            ("--nnodes 5 --node-rank 4 --rendezvous [::1]:9", SRUN, "4/5 [::1]:9"),
        ] {
            assert_eq!(parse(arguments, variables), wanted, "{arguments} {variables}");
        }
    }

    #[test]
    fn what_is_missing_or_wrong_is_named() {
        for (arguments, variables, wanted) in [
            ("", MPIRUN, "mpirun has started 2 launchers, but --rendezvous must name"),
            ("--rendezvous a", "", "need --nnodes"),
            ("--nnodes 2", "", "needs this machine's --node-rank"),
            ("--nnodes 2 --node-rank 2", "", "must be below"),
            ("--nnodes 0 --node-rank 0", "", "1 to 128 machines"),
            ("--rendezvous tcp://a:1", SRUN, "must be HOST or HOST:PORT"),
            ("--rendezvous a:99999", SRUN, "must be HOST or HOST:PORT"),
            ("", &format!("{SRUN} {SECRET_VARIABLE}=short"), "at least 16 characters"),
            ("--secret-file /no/such", SRUN, "cannot read the secret in /no/such"),
        ] {
            let error = parse(arguments, variables);
            assert!(error.contains(wanted), "{error}");
        }
    }

    #[test]
    fn slurms_first_host_keeps_its_zeros() {
        let lists = ["one", "a,b[1-2]", "gpu[007-010],x", "r[2,4]n[01-08]-ib,z"];
        assert_eq!(lists.map(first_host), ["one", "a", "gpu007", "r2n01-ib"]);
    }
}
