//! Adds speculation to a plan: room to check drafts, and a drafter. Neither changes the fingerprint.

use std::sync::Arc;

use crynux_protocol::description::{DType, Description};
use crynux_protocol::draft::Speculation;
use crynux_protocol::links::LinkSpeed;
use crynux_protocol::plan::{Mode, Plan};
use crynux_protocol::step::PAGE_TOKENS;

use super::context::context_to_keep;
use super::options::PlanOptions;
use super::parallelism::Parallelism;
use super::plan::{PlanError, place_group, plan_group};
use super::precision::check_dtype;
use crate::devices::Machine;

/// A model, and the devices of one replica.
#[derive(Clone, Copy)]
pub struct PlanInputs<'a> {
    pub model: &'a Description,
    pub dtype: DType,
    pub machine: &'a Machine,
    pub links: Option<LinkSpeed>,
}

impl PlanInputs<'_> {
    /// Where there is a plan without speculation, only `--draft` can make this fail.
    pub fn plan_with_speculation(
        self,
        drafter: Option<&Description>,
        options: &PlanOptions,
    ) -> Result<Plan, PlanError> {
        let off = PlanOptions { speculate: Some(Speculation::Off), ..options.clone() };
        let plain = plan_group(self.model, self.dtype, self.machine, self.links, &off)?;
        if options.speculation() == Speculation::Off {
            return Ok(plain);
        }
        let options = PlanOptions { plain_context: plain.context, ..options.clone() };
        let plan = self.speculating(drafter, &plain, &options)?;
        let note = format!("--speculate off would leave a context of {} tokens", plain.context);
        Ok(if plan.context < plain.context { noted(plan, note) } else { plan })
    }

    fn speculating(
        self,
        drafter: Option<&Description>,
        plain: &Plan,
        options: &PlanOptions,
    ) -> Result<Plan, PlanError> {
        if let Some(drafter) = drafter.filter(|_| options.draft.is_some()) {
            return self.with_drafter(drafter, plain, options);
        }
        let look_up = |options: &PlanOptions| self.with_results_of(plain, options);
        let without = match if_affordable(self.model, options, look_up) {
            Ok(plan) => plan,
            Err(why) => return Ok(noted(plain.clone(), format!("speculation is off, as {why}"))),
        };
        let Some(drafter) = drafter else { return Ok(without) };
        let name = if drafter.is_prediction_head { "prediction head" } else { "draft model" };
        let with_drafter = |options: &PlanOptions| self.with_drafter(drafter, plain, options);
        Ok(match if_affordable(self.model, options, with_drafter) {
            Ok(plan) => plan,
            Err(why) => noted(without, format!("the {name} is left out, as {why}")),
        })
    }

    fn with_drafter(
        self,
        drafter: &Description,
        plain: &Plan,
        options: &PlanOptions,
    ) -> Result<Plan, PlanError> {
        check_dtype(drafter, self.dtype, self.machine)?;
        let options = PlanOptions { drafter: Some(Arc::new(drafter.clone())), ..options.clone() };
        let plan = self.with_results_of(plain, &options)?;
        let (context, learned) = (plan.context, drafter.max_positions);
        match drafter.has_learned_positions && context > learned {
            true => Err(PlanError::ContextPastDraftPositions { context, learned }),
            false => Ok(plan),
        }
    }

    /// Only `--draft` is worth another mode than `plain`'s, which was chosen for its speed. Cards of
    /// different models round differently, so each of those also keeps its layers.
    fn with_results_of(self, plain: &Plan, options: &PlanOptions) -> Result<Plan, PlanError> {
        let Self { model, dtype, machine, links } = self;
        let best = plan_group(model, dtype, machine, links, options)?;
        let is_fast = best.mode == plain.mode || options.draft.is_some();
        if is_fast && best.fingerprint == plain.fingerprint {
            return Ok(best);
        }
        let (parallelism, stages) = match plain.mode {
            Mode::TensorParallel => {
                (Parallelism::TensorParallel { world_size: plain.world_size() }, Vec::new())
            }
            Mode::DeviceMap => {
                let stages = plain.ranks.iter().map(|rank| (rank.slot, rank.layers.len()));
                (Parallelism::DeviceMap, stages.collect())
            }
        };
        // What follows its first clause is about memory.
        let reason = plain.reason.split("; ").next().unwrap_or_default();
        let options = PlanOptions { stages, ..options.clone() };
        place_group(model, dtype, machine, &options, (parallelism, reason.into()))
    }
}

/// What was not asked for may cost a third of the context at most. The error says why not.
fn if_affordable(
    model: &Description,
    options: &PlanOptions,
    plan: impl Fn(&PlanOptions) -> Result<Plan, PlanError>,
) -> Result<Plan, String> {
    let with_least = |least_context| plan(&PlanOptions { least_context, ..options.clone() });
    let whole = options.plain_context;
    let two_thirds = (2 * whole).div_ceil(3).next_multiple_of(PAGE_TOKENS).min(whole);
    with_least(context_to_keep(model, options, whole)).or_else(|_| with_least(two_thirds)).map_err(
        |error| match error {
            PlanError::DoesNotFit(it) => {
                format!("it does not fit beside a context of {} tokens", it.context)
            }
            error => error.to_string(),
        },
    )
}

pub fn noted(plan: Plan, note: String) -> Plan {
    Plan { reason: format!("{}; {note}", plan.reason), ..plan }
}
