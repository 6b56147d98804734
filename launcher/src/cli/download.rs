use anyhow::Result;

use super::options::print;
use crate::hub::{self, HubOptions, Need};
use crate::llm;

#[derive(clap::Args)]
pub struct Args {
    /// A hub id
    #[arg(value_name = "M")]
    model: String,
    #[command(flatten)]
    hub: HubOptions,
}

/// Prints the folder that holds the model.
pub fn main(args: &Args) -> Result<()> {
    // What cannot run is refused before its weights are fetched.
    llm::describe(&args.model, Need::Config, &args.hub)?;
    print(&format!("{}\n", hub::fetch(&args.model, Need::Model, &args.hub)?.display()))
}
