//! The options of vLLM and llama.cpp that shape a replica, for `serve` and `chat`.

use clap::builder::RangedU64ValueParser;

use crate::cli::exit::Failure;
use crate::cli::options::SharedOptions;
use crate::devices::{MAX_RANKS, Replicas};
use crate::planner::ModeChoice;
use crate::ranks::cluster::ClusterOptions;

#[derive(clap::Args)]
pub struct ReplicaOptions {
    /// Split every layer of a replica over N ranks (also -tp)
    #[arg(long, value_name = "N", value_parser = sizes())]
    tensor_parallel_size: Option<usize>,

    /// Give each of a replica's N ranks a range of layers (also -pp)
    #[arg(long, value_name = "N", value_parser = sizes())]
    pipeline_parallel_size: Option<usize>,

    /// As --context, and also in the forms 32k (32,000), 32K (32,768) and auto (also -c)
    #[arg(long, value_name = "N", value_parser = parse_context, allow_negative_numbers = true)]
    max_model_len: Option<ContextChoice>,
}

/// `None` is `auto`.
#[derive(Clone, Copy)]
struct ContextChoice(Option<usize>);

pub fn sizes() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=1024)
}

fn parse_context(text: &str) -> Result<ContextChoice, &'static str> {
    // vLLM writes `auto` as -1, and llama.cpp as 0.
    if matches!(text, "auto" | "-1" | "0") {
        return Ok(ContextChoice(None));
    }
    let tokens = parse_tokens(text).ok_or("it must be a number such as 32768 or 32K, or auto")?;
    Ok(ContextChoice(Some(tokens)))
}

/// A count as vLLM writes it, such as `8192`, `8k` or `8K`.
pub fn parse_tokens(text: &str) -> Option<usize> {
    let units = [('k', 1e3), ('K', 1024.0), ('m', 1e6), ('M', 1024.0 * 1024.0)];
    let scaled = units.into_iter().find_map(|(suffix, unit)| {
        let tokens = text.strip_suffix(suffix)?.parse::<f64>().ok()? * unit;
        (tokens >= 1.0).then_some(tokens.round() as usize)
    });
    scaled.or(text.parse().ok())
}

impl ReplicaOptions {
    /// Sets the options that these stand for.
    pub fn apply(
        &self,
        shared: &mut SharedOptions,
        data_parallel_size: Option<usize>,
        replicas: &mut Replicas,
        cluster: &ClusterOptions,
    ) -> Result<(), Failure> {
        if let Some(ContextChoice(context)) = self.max_model_len {
            shared.plan.context = context;
        }
        let sizes = [self.tensor_parallel_size, self.pipeline_parallel_size, data_parallel_size];
        if sizes == [None; 3] {
            return Ok(());
        }
        let [tensor, pipeline, _] = sizes.map(|size| size.unwrap_or(1));
        shared.plan.mode = match (tensor, pipeline) {
            (1, 1) => shared.plan.mode,
            (_, 1) => ModeChoice::TensorParallel,
            (1, _) => ModeChoice::DeviceMap,
            _ => {
                return Err(Failure::usage(format!(
                    "a replica is split in only one way; use --tensor-parallel-size {0} or \
                     --pipeline-parallel-size {0}",
                    tensor * pipeline
                )));
            }
        };
        replicas.replicas = data_parallel_size.unwrap_or(replicas.replicas);

        // vLLM's sizes count the ranks of all machines, and `--ranks` those of one.
        let ranks = tensor * pipeline * replicas.replicas;
        let machines = cluster.config()?.map_or(1, |config| config.machines);
        let refuse = |problem| Err(Failure::usage(format!("the parallel sizes make {problem}")));
        if !ranks.is_multiple_of(machines) {
            return refuse(format!("{ranks} ranks, which {machines} machines cannot share evenly"));
        }
        if ranks / machines > MAX_RANKS {
            return refuse(format!("{ranks} ranks, and a machine runs at most {MAX_RANKS}"));
        }
        shared.devices.ranks = Some(ranks / machines);
        Ok(())
    }
}
