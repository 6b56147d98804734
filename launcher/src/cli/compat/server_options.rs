//! The options of vLLM and llama.cpp that stand for one or more of `serve`'s own.
//!
//! None has an environment variable. Kubernetes sets `CRYNUX_LAUNCH_PORT` to a URL in every pod
//! beside a Service that is named `crynux-launch`.

use super::replica_options::{ReplicaOptions, sizes};
use super::speculation_options::SpeculationOptions;
use crate::cli::exit::Failure;
use crate::cli::options::SharedOptions;
use crate::devices::Replicas;
use crate::ranks::cluster::ClusterOptions;

#[derive(clap::Args)]
pub struct ServerOptions {
    /// The address to listen on, in place of the one in --listen
    #[arg(long, value_name = "HOST")]
    host: Option<String>,

    /// The port to listen on, in place of the one in --listen
    #[arg(long, value_name = "PORT")]
    port: Option<u16>,

    #[command(flatten)]
    replica: ReplicaOptions,

    /// Run N replicas, each on one rank unless -tp or -pp gives it more (also -dp)
    #[arg(long, value_name = "N", value_parser = sizes())]
    data_parallel_size: Option<usize>,

    #[command(flatten)]
    speculation: SpeculationOptions,
}

impl ServerOptions {
    /// `listen` with its host or its port replaced.
    pub fn address(&self, listen: String) -> String {
        if self.host.is_none() && self.port.is_none() {
            return listen;
        }
        // `listen` may be a bare port.
        let (host, port) = listen.rsplit_once(':').unwrap_or(("127.0.0.1", &listen));
        let host = self.host.as_deref().unwrap_or(host);
        let port = self.port.map_or(port.into(), |port| port.to_string());
        match host.contains(':') && !host.starts_with('[') {
            true => format!("[{host}]:{port}"),
            false => format!("{host}:{port}"),
        }
    }

    /// Sets the options that these stand for.
    pub fn apply(
        &self,
        shared: &mut SharedOptions,
        replicas: &mut Replicas,
        cluster: &ClusterOptions,
    ) -> Result<(), Failure> {
        self.speculation.apply(&mut shared.plan);
        self.replica.apply(shared, self.data_parallel_size, replicas, cluster)
    }
}
