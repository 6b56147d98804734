//! `serve`: the HTTP server.

use anyhow::Result;

use super::compat::ServerOptions;
use super::exit::Failure;
use super::options::{DEFAULT_ADDRESS, DEFAULT_MODEL, DTypeChoice, SharedOptions};
use crate::devices::Replicas;
use crate::engine::{EngineError, TraceOption};
use crate::frontends::serve::{self, Limits, ServeOptions};
use crate::ranks::cluster::ClusterOptions;
use crate::web::http::AccessOptions;

const EXAMPLES: &str = "Examples:
  crynux-launch serve
  crynux-launch serve Qwen/Qwen3-8B --port 8080 -tp 2 --max-model-len 32768
  crynux-launch serve --model Qwen/Qwen3-8B --model ./my-model
  crynux-launch serve --model Qwen/Qwen3-8B --replicas 2
  crynux-launch serve --listen 0.0.0.0:8000 --api-key-file key.txt";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The model to serve, in place of --model
    #[arg(value_name = "MODEL")]
    model_argument: Option<String>,

    /// A language model or image pipeline (hub id or folder) that requests may name.
    /// Repeat it for more; the first is loaded first
    #[arg(
        long = "model",
        env = "CRYNUX_LAUNCH_MODEL",
        value_name = "M",
        value_delimiter = ',',
        default_value = DEFAULT_MODEL
    )]
    models: Vec<String>,

    /// What clients call each --model, in order, as in a,b. A single model may have several names
    #[arg(
        long = "served-model-name",
        env = "CRYNUX_LAUNCH_SERVED_MODEL_NAME",
        value_name = "NAME",
        value_delimiter = ','
    )]
    served_names: Vec<String>,

    /// float32, float16, bfloat16, or auto for each checkpoint's own
    #[arg(long, env = "CRYNUX_LAUNCH_DTYPE", value_name = "D", default_value = "auto")]
    dtype: DTypeChoice,

    /// Where to listen. 0.0.0.0:8000 lets other machines in, and needs --api-key
    #[arg(
        long,
        env = "CRYNUX_LAUNCH_LISTEN",
        value_name = "ADDR",
        default_value = DEFAULT_ADDRESS
    )]
    listen: String,

    #[command(flatten)]
    access: AccessOptions,

    #[command(flatten)]
    trace: TraceOption,

    #[command(flatten, next_help_heading = "Limits")]
    limits: Limits,

    #[command(flatten)]
    shared: SharedOptions,

    #[command(flatten, next_help_heading = "Devices")]
    replicas: Replicas,

    #[command(flatten, next_help_heading = "Several machines")]
    cluster: ClusterOptions,

    #[command(flatten, next_help_heading = "As in vLLM and llama.cpp")]
    compat: ServerOptions,
}

pub fn main(args: Args) -> Result<()> {
    let Args {
        model_argument,
        models,
        served_names,
        dtype: DTypeChoice(dtype),
        listen,
        access,
        trace,
        limits,
        mut shared,
        mut replicas,
        cluster,
        compat,
    } = args;
    let models = model_argument.map_or(models, |model| vec![model]);
    let listen = compat.address(listen);
    compat.apply(&mut shared, &mut replicas, &cluster)?;
    let Some(coordinator) = shared.lead_or_follow(&cluster, models.clone())? else { return Ok(()) };
    // Only the first machine listens, so only it needs the key.
    let access = access.for_listener(&listen).map_err(Failure::from)?;
    let SharedOptions { devices, plan, engine, hub } = shared;
    let options =
        ServeOptions { models, served_names, dtype, limits, devices, plan, engine, hub, trace };
    let halt = serve::serve(&listen, &access, options, || coordinator.discover_devices(replicas))?;
    Err(Failure::from(EngineError::Halted(halt)).into())
}
