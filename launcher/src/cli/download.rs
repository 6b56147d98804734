//! `download`: fetches a model into the cache.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::options::print;
use crate::imagegen::{PipelineConfig, PipelineSpec};
use crate::models::hub::{self, Download, FetchScope, GgufFiles, HubOptions, Update};
use crate::text::llm::{self, Outline};

#[derive(clap::Args)]
pub struct Args {
    /// A hub id, with a tag such as :Q4_K_M for a GGUF model
    #[arg(value_name = "M")]
    model: String,
    /// Which of an image pipeline's weights to fetch, such as fp16
    #[arg(long, value_name = "V")]
    variant: Option<String>,
    /// Move a cached model to the hub's current commit of its branch
    #[arg(long)]
    update: bool,
    #[command(flatten)]
    hub: HubOptions,
}

/// Prints the model's folder, or its first GGUF file. All its files have been hashed by then.
pub fn main(args: &Args) -> Result<()> {
    let (model, options) = (&args.model, &args.hub.rehashing());
    options.check_revision(&[model])?;
    let folder = if args.update { update(args, options)? } else { fetch(args, options)? };
    print(&format!("{}\n", folder.display()))
}

fn update(args: &Args, options: &HubOptions) -> Result<PathBuf> {
    let model = &args.model;
    let Update { previous, current: Download { folder, commit } } =
        hub::update(model, options, |options| fetch(args, options))?;
    match previous {
        Some(old) if old == commit => tracing::info!("{model} is up to date, at commit {commit}"),
        Some(old) => tracing::info!("updated {model} from commit {old} to {commit}"),
        None => tracing::info!("downloaded {model} at commit {commit}"),
    }
    Ok(folder)
}

/// What cannot run is refused before its weights are fetched.
fn fetch(args: &Args, options: &HubOptions) -> Result<PathBuf> {
    if hub::is_pipeline(&args.model, options)? {
        let spec = PipelineSpec {
            variant: args.variant.clone(),
            ..PipelineSpec::new(&args.model, None, false)
        };
        let config = PipelineConfig::fetch(&spec, options)?.fetch_weights(options)?;
        config.warn_if_variant_is_missing();
        return Ok(config.sources.base);
    }
    ensure!(args.variant.is_none(), "--variant is only for image pipelines");
    if let Some(files) = GgufFiles::find(&args.model, options)? {
        return Ok(llm::fetch_gguf(files)?);
    }
    Outline::read(&args.model, FetchScope::Config, options)?;
    Ok(hub::fetch(&args.model, FetchScope::Model, options)?)
}
