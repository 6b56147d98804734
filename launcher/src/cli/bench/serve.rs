//! `bench serve`: puts a running server under load.

use std::time::Duration;

use anyhow::Result;

use crate::cli::exit::Failure;
use crate::cli::options::{DEFAULT_ADDRESS, OutputFormat};
use crate::frontends::bench::{self, ApiClient, ApiUrl, Load};
use crate::util::units::parse_seconds;
use crate::web::http::{AccessError, KeyOptions};

const KEY_HELP: &str = "The server's API key. The variable keeps it out of the process list";

#[derive(clap::Args)]
#[command(mut_arg("api_key", |it| it.help(KEY_HELP)))]
pub struct Args {
    /// The server: ours, or any other with OpenAI's chat API
    #[arg(long, value_name = "URL", default_value = DEFAULT_ADDRESS)]
    url: ApiUrl,
    /// The model's name on the server [default: the first that it lists]
    #[arg(long, value_name = "M")]
    model: Option<String>,
    #[command(flatten)]
    key: KeyOptions,
    /// How long one request may take, from sending it to its last token
    #[arg(long, value_name = "SECONDS", default_value = "600", value_parser = parse_seconds)]
    timeout: Duration,
    #[command(flatten)]
    format: OutputFormat,
    #[command(flatten, next_help_heading = "Load")]
    load: Load,
}

pub fn main(args: &Args) -> Result<()> {
    let key = args.key.read_text().map_err(|error| Failure::from(AccessError::from(error)))?;
    let client = ApiClient::new(args.url.clone(), key, args.timeout);
    let report = bench::serve(&client, args.model.clone(), args.load).map_err(Failure::from)?;
    args.format.print(&report)?;
    Ok(report.check().map_err(Failure::from)?)
}
