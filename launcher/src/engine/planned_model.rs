//! A planned text or image model, and how it is placed on a group's slots, or on those that remain
//! after a device is lost.

use std::ops::Range;
use std::sync::Arc;

use crynux_protocol::description::Description;
use crynux_protocol::draft::Speculation;
use crynux_protocol::plan::{Mode, Plan};

use crate::devices::Machine;
use crate::planner::{self, ModeChoice, PlanError, PlanOptions};
use crate::ranks::supervisor::{Deployment, ModelKind};

#[derive(Debug)]
pub struct PlannedModel {
    pub deployment: Arc<Deployment>,
    pub(super) options: PlanOptions,
}

impl PlannedModel {
    /// The same model, planned for other amounts of free memory on the same devices. `None` if it
    /// does not fit, or if its results would change.
    pub fn with_memory_of(&self, machine: &Machine) -> Option<Arc<Self>> {
        let deployment = self.deployment.with_plan(self.replan(machine).ok()?);
        let planned = Self { deployment: Arc::new(deployment), options: self.options.clone() };
        planned.has_results_of(self).then(|| Arc::new(planned))
    }

    pub fn has_results_of(&self, other: &Self) -> bool {
        let (one, other) = (&self.deployment, &other.deployment);
        one.plan.fingerprint == other.plan.fingerprint
            && one.plan.transformers == other.plan.transformers
            && (&one.kind, &one.weights) == (&other.kind, &other.weights)
    }

    /// The group's slots that the plan uses. The plan numbers them from the group's first.
    pub(super) fn slots(&self, group: &Range<usize>) -> impl Iterator<Item = usize> {
        self.deployment.plan.ranks.iter().map(|rank| group.start + rank.slot)
    }

    /// Places the model on the group's remaining slots. Fails if it does not fit there, or if its
    /// results would change.
    pub(super) fn place(
        &self,
        machine: &Machine,
        group: Range<usize>,
        is_lost: impl Fn(usize) -> bool,
    ) -> Result<Arc<Deployment>, String> {
        let has_lost_one = self.slots(&group).any(&is_lost);
        let (mut plan, remaining): (_, Vec<usize>) = match has_lost_one {
            false if group.start == 0 => return Ok(self.deployment.clone()),
            false => (self.deployment.plan.clone(), group.collect()),
            true => {
                let remaining: Vec<_> = group.filter(|&slot| !is_lost(slot)).collect();
                (self.plan_on_slots(machine, &remaining)?, remaining)
            }
        };
        plan.ranks.iter_mut().for_each(|rank| rank.slot = remaining[rank.slot]);
        Ok(Arc::new(self.deployment.with_plan(plan)))
    }

    fn plan_on_slots(&self, machine: &Machine, remaining: &[usize]) -> Result<Plan, String> {
        if remaining.is_empty() {
            return Err("no other device is left".into());
        }
        let slots = remaining.iter().map(|&slot| machine.slots[slot].clone()).collect();
        let plan = self
            .replan(&Machine { slots, replicas: 1, ..*machine })
            .map_err(|error| format!("the other devices cannot take over: {error}"))?;
        if plan.fingerprint != self.deployment.plan.fingerprint {
            return Err("a plan for the other devices would give different results".into());
        }
        Ok(plan)
    }

    fn replan(&self, machine: &Machine) -> Result<Plan, PlanError> {
        let Deployment { kind, plan: original, .. } = &*self.deployment;
        let mut options = self.options.clone();
        // Fewer cards may happen to divide the heads, and tensor parallel would change the results.
        if original.mode == Mode::DeviceMap {
            options.mode = ModeChoice::DeviceMap;
        } else if original.numerics.is_split_invariant() {
            options.mode = ModeChoice::Auto;
        }
        match kind {
            ModelKind::Decoder(model) => self.replan_decoder(model, machine, options),
            ModelKind::Pipeline(pipeline) => planner::plan_pipeline(
                pipeline,
                original.dtype,
                original.context,
                machine,
                &options,
            ),
            ModelKind::Nothing => Ok(planner::plan_links(machine, original.numerics)),
        }
    }

    /// Tasks may be counting on the whole context, so the drafter and then all speculation give way
    /// to it.
    fn replan_decoder(
        &self,
        model: &Description,
        machine: &Machine,
        options: PlanOptions,
    ) -> Result<Plan, PlanError> {
        let Deployment { plan: original, drafter, .. } = &*self.deployment;
        let drafter = drafter.as_ref().map(|drafter| &drafter.description);
        let options = PlanOptions { draft: None, numerics: Some(original.numerics), ..options };
        let plan = |drafter, speculation| {
            let options = PlanOptions { speculate: Some(speculation), ..options.clone() };
            planner::plan_with_drafter(model, drafter, original.dtype, machine, &options)
        };
        let plain = plan(None, Speculation::Off)?;
        let context = plain.context.min(original.context);
        let mut others = [drafter, None].into_iter().flat_map(|it| plan(it, original.speculation));
        Ok(others.find(|plan| plan.context >= context).unwrap_or(plain))
    }
}

#[cfg(test)]
mod tests {
    use crynux_protocol::description::DType;

    use super::*;
    use crate::engine::Model;
    use crate::planner::tests::fixtures::{cards, dense, invariant};

    #[test]
    fn a_draft_model_stays_after_a_loss_only_if_the_context_does_too() {
        let machine = cards(&[26; 4]);
        let (draft, context) = (Some("draft".into()), Some(32_768));
        let options = PlanOptions { draft, context, ..invariant() };
        let model = Model::random(dense(), Some(dense()), DType::BFloat16, &machine, &options);
        let planned = model.unwrap().planned().clone();
        for (lost, has_drafter) in [(2, true), (3, false)] {
            let placed = planned.place(&machine, 0..4, |slot| slot < lost).unwrap();
            assert_eq!(placed.plan.context, 32_768);
            assert_eq!(placed.plan.drafter_kind().is_some(), has_drafter);
            assert_eq!(placed.drafter.is_some(), has_drafter);
        }
    }
}
