//! `node`: works for a Crynux node in place of its stock worker.

use anyhow::{Result, bail, ensure};

use super::exit::Failure;
use super::logging::{self, Level};
use super::options::SharedOptions;
use crate::crynux::node::{self, NodeOptions, ReplayOptions, Settings};
use crate::crynux::release::{V3_5, V3_8};
use crate::crynux::verify::RecordsOption;
use crate::web::http::AccessOptions;

#[derive(clap::Args)]
pub struct Args {
    /// The stock worker's command line, which gets every task that is not verified
    #[arg(long, env = "CRYNUX_LAUNCH_DELEGATE", value_name = "CMD")]
    delegate: Option<String>,

    /// Run without the stock worker. Bytes that differ from its own can cost the node's stake
    #[arg(long, conflicts_with = "delegate")]
    unverified: bool,

    /// With --unverified, the release of the stock worker to announce to the node
    #[arg(long, value_name = "V", default_value = V3_5.version, value_parser = [V3_5.version, V3_8.version], conflicts_with = "delegate")]
    stock_version: String,

    /// Offer a read-only status page, probes and metrics at this address or loopback port.
    /// Beyond loopback it needs --api-key
    #[arg(long, env = "CRYNUX_LAUNCH_LISTEN", value_name = "ADDR")]
    listen: Option<String>,

    #[command(flatten)]
    access: AccessOptions,

    #[command(flatten)]
    records: RecordsOption,

    #[command(flatten, next_help_heading = "Self-verification")]
    replay: ReplayOptions,

    #[command(flatten)]
    shared: SharedOptions,
}

/// Starts the log itself, since the node says where that goes.
pub fn main(args: Args, level: Option<Level>) -> Result<()> {
    let Args { delegate, unverified, stock_version, listen, access, records, replay, shared } =
        args;
    let delegate = delegate.filter(|command| !command.trim().is_empty());
    if delegate.is_none() && !unverified {
        bail!(
            "node needs --delegate CMD, the stock worker that takes whatever is not verified; \
             --unverified runs without it, at the risk of the node's stake"
        );
    }
    ensure!(
        shared.plan.numerics().matches_transformers(),
        "invariant numerics give different results from the stock worker's, so no node may use them"
    );
    let plan = shared.plan.for_tasks()?;
    let settings = Settings::from_environment();
    logging::start(level, settings.as_ref().ok().and_then(|settings| settings.log.as_ref()));
    // Ahead of the settings' errors, since the hook tries its options without a node's variables.
    let access = listen.as_deref().map(|listen| access.for_listener(listen)).transpose();
    let access = access.inspect_err(|error| logging::to_file_only(error)).map_err(Failure::from)?;
    let (access, settings) = (access.unwrap_or_default(), settings?);
    let SharedOptions { devices, engine, hub, .. } = shared;
    let options = NodeOptions {
        delegate,
        version: stock_version,
        records: records.path(),
        replay,
        listen,
        access,
        devices,
        plan,
        engine,
        hub,
    };
    let Err(error) = node::serve(&settings, options);
    logging::to_file_only(&error);
    Err(error.into())
}
