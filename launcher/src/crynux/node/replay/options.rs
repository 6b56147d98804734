//! The command-line options of self-verification.

use std::num::NonZeroUsize;
use std::time::Duration;

use crate::util::units::parse_seconds;

#[derive(clap::Args, Clone, Debug)]
pub struct ReplayOptions {
    /// Keep and replay no tasks, so that only `verify` records passes
    #[arg(long)]
    pub no_self_verify: bool,

    /// How many generated tokens must agree with the stock worker's before a model runs natively.
    /// Each feature of a task needs a quarter as many
    #[arg(long, value_name = "N", default_value = "1000")]
    pub verify_tokens: NonZeroUsize,

    /// A replay never unloads a model that would take longer than this to load again. The relay's
    /// deadlines leave a task at least 30 s beyond its expected time
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = parse_seconds)]
    pub max_cold_start: Duration,
}
