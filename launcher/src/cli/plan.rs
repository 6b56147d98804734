use anyhow::Result;

use super::options::{Format, ModelChoice};
use crate::devices::{DeviceOptions, Machine, OtherMachine};
use crate::hub::HubOptions;
use crate::planner::{self, PlanOptions, PlanReport};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelChoice,
    #[command(flatten)]
    format: Format,
    #[command(flatten, next_help_heading = "Devices")]
    devices: DeviceOptions,
    #[command(flatten)]
    other: OtherMachine,
    #[command(flatten, next_help_heading = "Plan")]
    plan: PlanOptions,
    #[command(flatten, next_help_heading = "Models")]
    hub: HubOptions,
}

pub fn main(args: &Args) -> Result<()> {
    let machine = Machine::describe(&args.devices, &args.other)?;
    let (description, dtype) = args.model.describe(&args.hub)?;
    let plan = planner::plan(&description, dtype, &machine, &args.plan)?;
    args.format.print(&PlanReport::new(&plan, &description, &machine))
}
