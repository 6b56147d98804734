//! `download`: fetches a model into the cache.

use anyhow::{Result, ensure};

use super::options::print;
use crate::imagegen::{PipelineConfig, PipelineSpec};
use crate::models::hub::{self, FetchScope, HubOptions};
use crate::text::llm;

#[derive(clap::Args)]
pub struct Args {
    /// A hub id
    #[arg(value_name = "M")]
    model: String,
    /// Which of an image pipeline's weights to fetch, such as fp16
    #[arg(long, value_name = "V")]
    variant: Option<String>,
    #[command(flatten)]
    hub: HubOptions,
}

/// Prints the folder that holds the model, all of whose files have been hashed by then.
pub fn main(args: &Args) -> Result<()> {
    let options = &args.hub.rehashing();
    // What cannot run is refused before its weights are fetched.
    let folder = if hub::is_pipeline(&args.model, options)? {
        let spec = PipelineSpec {
            variant: args.variant.clone(),
            ..PipelineSpec::new(&args.model, None, false)
        };
        let config = PipelineConfig::fetch(&spec, options)?.fetch_weights(options)?;
        config.warn_if_variant_is_missing();
        config.sources.base
    } else {
        llm::describe(&args.model, FetchScope::Config, options)?;
        ensure!(args.variant.is_none(), "--variant is only for image pipelines");
        hub::fetch(&args.model, FetchScope::Model, options)?
    };
    print(&format!("{}\n", folder.display()))
}
